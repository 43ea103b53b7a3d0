"""A run is one run in MLflow or W&B, with the curves of stock Keras."""

import functools
import random
import signal
import warnings

import keras
import numpy as np
import pytest

from kerasx import KerasxWarning
from kerasx.callbacks import EvaluateEvery, MLflowLogger, ModelCheckpoint, StopAt, WandbLogger
from kerasx.callbacks._trackers import logger, sender
from tests.cloud.servers import free_port
from tests.support import (
    TERMINATED,
    VALIDATION,
    At,
    Crash,
    X,
    Y,
    in_process,
    kill,
    linear,
    names_in,
    restart,
    same_on_every_backend,
)
from tests.trackers.trackers import MLflow, MLflowServer, Wandb
from tests.tuning import searches


@pytest.fixture(scope="session")
def database(tmp_path_factory):
    path = tmp_path_factory.mktemp("mlflow") / "empty.db"
    MLflow(f"sqlite:///{path}").runs()
    return path


@pytest.fixture(params=["mlflow", "wandb"])
def tracker(request):
    is_mlflow = request.param == "mlflow"
    yield MLflow.like(request.getfixturevalue("database")) if is_mlflow else Wandb()
    logger._close(list(logger._connections))


def fit(model, *callbacks, epochs=3, **arguments):
    arguments |= {"callbacks": list(callbacks), "validation_data": VALIDATION}
    return model.fit(X, Y, 8, epochs, 0, **arguments)


def script(tracker, *others, rate=0.05, **arguments):
    """It stands for a process of its own."""
    restart()
    logger._close(list(logger._connections))
    model = linear(optimizer=keras.optimizers.SGD(rate))
    save = ModelCheckpoint("run", metadata={"data [v2]": "größe"})
    return fit(model, tracker.logger(update_freq=2), save, *others, **arguments)


def stock_curves(rate=0.05, epochs=3):
    losses = []
    note = keras.callbacks.Callback()
    note.on_train_batch_end = lambda batch, logs: losses.append(logs["loss"])
    history = fit(linear(optimizer=keras.optimizers.SGD(rate)), note, epochs=epochs).history
    curves = {name: list(enumerate(each)) for name, each in history.items()}
    return curves | {"batch_loss": list(enumerate(losses, 1))[1::2]}


def assert_curves(run, expected):
    for name, curve in expected.items():
        np.testing.assert_allclose(run.curves[name], curve, rtol=1e-6, err_msg=name)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_curves_the_settings_and_the_status(tracker):
    expected, generator = stock_curves(), random.getstate()
    script(tracker)
    [run] = tracker.runs()
    assert random.getstate() == generator
    assert_curves(run, expected | {"learning_rate": [(n, 0.05) for n in range(3)]})
    assert (run.name, run.status) == ("run", "FINISHED")
    settings = {"learning_rate": "0.05", "batch_size": "8", "epochs": "3", "optimizer": "SGD"}
    assert settings.items() <= run.parameters.items()
    assert "größe" in run.parameters.values()

    before = names_in("wandb")
    script(tracker)
    assert (tracker.runs(), names_in("wandb")) == ([run], before), "a finished script adds nothing"


def stopped_script(tracker, number, batch):
    def stop():
        for each in logger._connections.values():
            each.sender.wait()  # The tracker gets steps that no state has.
        kill(number)

    script(tracker, At(stop, batch=batch))


@same_on_every_backend
def test_kills_leave_one_unbroken_curve(tracker):
    assert in_process(stopped_script, tracker, signal.SIGKILL, 4) == -signal.SIGKILL
    assert in_process(stopped_script, tracker, signal.SIGKILL, 9) == -signal.SIGKILL
    assert in_process(stopped_script, tracker, signal.SIGTERM, 2) == TERMINATED
    assert [each.status for each in tracker.runs()] == ["KILLED"]
    with pytest.raises(Crash):
        script(tracker, At(batch=4))
    assert [each.status for each in tracker.runs()] == ["FAILED"]
    script(tracker, epochs=4)
    [run] = tracker.runs()
    assert_curves(run, stock_curves(epochs=4))
    assert run.status == "FINISHED"
    assert (run.parameters["epochs"], run.parameters["epochs from epoch 2"]) == ("3", "4")


@same_on_every_backend
def test_an_edit_and_a_rewind_get_runs_of_their_own(tracker, command):
    script(tracker, StopAt(steps=7))
    script(tracker, rate=0.01)
    script(tracker)
    runs = {each.name: each for each in tracker.runs()}
    assert runs.keys() == {"run", "run (run 2)"}
    assert_curves(runs["run"], stock_curves())
    assert_curves(runs["run (run 2)"], stock_curves(rate=0.01))
    command("rewind", "run", "--epoch", 2)
    script(tracker)
    assert_curves(next(n for n in tracker.runs() if n.name == "run (run 3)"), stock_curves())


@same_on_every_backend
@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_phases_lie_end_to_end(tracker, has_checkpoint):
    def phases(make_callbacks):
        restart()
        model, losses = linear(), []
        for rate, first, last in [(0.05, 0, 2), (0.01, 0, 2), (0.01, 4, 5)]:
            model.optimizer.learning_rate = rate
            history = fit(model, *make_callbacks(), epochs=last, initial_epoch=first)
            losses += history.history["loss"]
        return losses

    def callbacks(*others):
        return tracker.logger(update_freq=5), *[ModelCheckpoint("run")] * has_checkpoint, *others

    if has_checkpoint:
        crash = At(batch=17)
        with pytest.raises(Crash):
            phases(lambda: callbacks(crash))
    phases(callbacks)
    [run] = tracker.runs()
    expected = phases(tuple)
    steps = [(5 * number, each) for number, each in enumerate(expected, 1)]
    assert_curves(run, {"loss": list(enumerate(expected)), "batch_loss": steps})
    assert run.parameters["learning_rate from epoch 2"] == "0.01"


@same_on_every_backend
def test_the_script_s_own_run_is_used_and_left_open(tracker):
    with tracker.own_run():
        losses = [
            *script(tracker).history["loss"],
            *fit(linear(1), tracker.logger()).history["loss"],
        ]
        if isinstance(tracker, MLflow):
            assert [each.status for each in tracker.runs()] == ["RUNNING"]
    [run] = tracker.runs()
    assert (run.name, run.status) == ("own", "FINISHED")
    assert_curves(run, {"loss": list(enumerate(losses))})
    assert all(name.startswith(("kerasx", "_wandb")) for name in run.parameters)


@same_on_every_backend
def test_a_stop_within_an_epoch_has_its_results(tracker):
    history = script(tracker, StopAt(steps=3)).history
    [run] = tracker.runs()
    assert_curves(run, {f"stopped_{name}": [(3, each[0])] for name, each in history.items()})
    assert run.status == "FINISHED" and "loss" not in run.curves


@same_on_every_backend
def test_a_restart_after_nan_has_a_finite_curve(tracker):
    spoil = At(lambda: spoil.model.weights[1].assign([np.nan]), batch=7)
    with pytest.warns(KerasxWarning, match="no longer finite"):
        script(tracker, spoil)
    script(tracker)
    [run] = tracker.runs()
    assert_curves(run, stock_curves())
    assert run.parameters["kerasx/loss not finite at"] == "step 8"


@same_on_every_backend
def test_a_chosen_id_holds_an_edit_s_curve_too_and_the_script_s_next_run_is_its_own():
    tracker = Wandb()
    tracker.logger = functools.partial(tracker.logger, id="mine")
    losses = [*script(tracker).history["loss"], *script(tracker, rate=0.01).history["loss"]]
    with tracker.own_run() as own:
        assert own.id != "mine"
    [run] = (each for each in tracker.runs() if each.name != "own")
    assert_curves(run, {"loss": list(enumerate(losses))})


@same_on_every_backend
def test_trials_go_below_the_script_s_run(database):
    import mlflow

    with (tracker := MLflow.like(database)).own_run():
        tuner, parent = searches.tuner_in("search"), mlflow.active_run().info
        tuner.search(X, Y, validation_data=VALIDATION, callbacks=[MLflowLogger()], verbose=0)
    runs = mlflow.MlflowClient(tracker.uri).search_runs([parent.experiment_id])
    assert [each.data.tags.get("mlflow.parentRunId") for each in runs].count(parent.run_id) == 2


@same_on_every_backend
def test_evaluations_by_steps_are_logged(tracker):
    fit(linear(), evaluate := EvaluateEvery(VALIDATION, 4), tracker.logger())
    expected = [(step, logs["val_loss"]) for step, logs in evaluate.results]
    assert_curves(tracker.runs()[0], {"batch_val_loss": expected})


@same_on_every_backend
def test_each_trial_has_a_run(tracker):
    tuner = searches.tuner_in("search")
    tuner.search(
        X, Y, epochs=2, validation_data=VALIDATION, callbacks=[tracker.logger()], verbose=0
    )
    runs, trials = tracker.runs(), tuner.oracle.trials.values()
    found = {n.parameters["rate"]: min(value for _, value in n.curves["val_loss"]) for n in runs}
    assert found == {str(n.hyperparameters["rate"]): pytest.approx(n.score) for n in trials}
    assert [each.status for each in runs] == ["FINISHED"] * 2


@same_on_every_backend
def test_a_killed_run_is_ended_by_the_edit_after_it(database):
    tracker = MLflow.like(database)
    assert in_process(stopped_script, tracker, signal.SIGKILL, 9) == -signal.SIGKILL
    script(tracker, rate=0.01)
    assert [each.status for each in tracker.runs()] == ["KILLED", "FINISHED"]


def with_tracker_down(tracker, epochs):
    sender.PATIENCE, sender._RETRY_SECONDS = 1, 0.1
    warnings.simplefilter("error", KerasxWarning)
    expected, generator = stock_curves(epochs=epochs), random.getstate()
    with pytest.warns(KerasxWarning, match="can't be reached") as caught:
        history = script(tracker, epochs=epochs).history
    assert len([each for each in caught if each.category is KerasxWarning]) == 1
    assert list(enumerate(history["loss"])) == expected["loss"]
    assert random.getstate() == generator
    fit(linear(), tracker.logger())  # Another run warns no more.


@same_on_every_backend
def test_a_server_that_is_down_gets_all_once_it_is_back(database):
    server = MLflowServer(database)
    assert in_process(with_tracker_down, server, 2) == 0
    with server.running():
        script(server, epochs=2)
        assert_curves(server.runs()[0], stock_curves(epochs=2))
        script(server)
        [run] = server.runs()
    assert_curves(run, stock_curves())
    assert run.status == "FINISHED"


class WandbOnClosedPort(Wandb):
    def logger(self, **arguments):
        address = {"base_url": f"http://127.0.0.1:{free_port()}", "api_key": "d" * 40}
        return super().logger(mode="online", settings=address, **arguments)


@same_on_every_backend
def test_wandb_that_is_down_costs_a_warning():
    assert in_process(with_tracker_down, WandbOnClosedPort(), 1) == 0


@same_on_every_backend
def test_offline_logs_are_read_across_blocks():
    tracker, wide = Wandb(), {"text": "x" * 100_000}
    fit(linear(), tracker.logger(update_freq="batch", config=wide), epochs=40)
    [run] = tracker.runs()
    assert [step for step, _ in run.curves["batch_loss"]] == list(range(1, 201))
    assert wide.items() <= run.parameters.items()


@same_on_every_backend
def test_bad_arguments():
    for make, message in [
        (lambda: MLflowLogger(update_freq=0), "update_freq=0"),
        (lambda: MLflowLogger(3), "experiment=3"),
        (lambda: MLflowLogger(tracking_uri=5000), "tracking_uri=5000"),
        (lambda: WandbLogger(3), "project=3"),
        (lambda: WandbLogger(entiy="me"), "entiy='me'"),
        (lambda: WandbLogger(resume="must"), "resume='must'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            make()
