import copy
import signal
import socket
from pathlib import Path

import keras
import keras_tuner
import numpy as np
import pytest
from keras_tuner.errors import FatalError

import kerasx
from kerasx import KerasxWarning, callbacks
from kerasx._storage._lock import Lock
from kerasx.tuning._progress import TrialProgress
from tests.drop_in.test_data import Reshuffling, tf_rows
from tests.events import all_steps, everything
from tests.support import (
    VALIDATION,
    X,
    Y,
    batches,
    crash,
    exit_code_of,
    in_process,
    names_in,
    same_on_every_backend,
    start_process,
)
from tests.tuning.searches import (
    Tally,
    build,
    epochs_begun,
    in_cluster,
    result_of,
    search,
    search_with_everything,
    tuner_in,
)

pytestmark = pytest.mark.filterwarnings("ignore:Skipping variable loading")


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.slow
def test_a_killed_search_ends_like_one_never_killed():
    whole = search_with_everything("whole")
    # In the first trial's second execution, and in the first epoch of the second trial.
    for _ in range(2):
        assert in_process(search_with_everything, "parts", (6, 8)) == -signal.SIGKILL
    parts = search_with_everything("parts")
    assert result_of(parts) == result_of(whole)
    assert (epochs_begun("whole"), epochs_begun("parts")) == (12, 14)
    for execution in ("0/execution0", "0/execution1", "1/execution0", "1/execution1"):
        assert everything(f"parts/logs/{execution}")[0] == everything(f"whole/logs/{execution}")[0]
        assert "_hparams_/session_start_info" in all_steps(f"parts/logs/{execution}")
        own = f"p[{{0}}]/trial_{execution}"
        assert Path(f"parts/{own}/log.csv").read_text() == Path(f"whole/{own}/log.csv").read_text()
        assert names_in(f"parts/own/{own}", "*.keras") == ["cp-1.keras", "cp-2.keras", "cp-3.keras"]
    assert not list(Path("parts").rglob("resume"))
    best = parts.get_best_models()[0].evaluate(*VALIDATION, verbose=0)
    assert best <= parts.oracle.get_best_trials()[0].score


class Formula(keras_tuner.HyperModel):
    """Scores without training, so that an oracle can be put through many trials."""

    def build(self, hp):
        hp.Float("a", 0, 1, step=0.5)
        with hp.conditional_scope("a", [0.5]):
            hp.Boolean("b")
        hp.Int("c", 1, 2)
        return keras.Sequential()

    def fit(self, hp, model, **arguments):
        return {"val_loss": (hp["a"] - 0.4) ** 2 + hp["c"]}


@pytest.mark.filterwarnings("ignore:Trial .* left no state", "ignore:.*lbfgs", "ignore:The optimal")
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("RandomSearch", {"max_trials": 4}),
        ("GridSearch", {"max_trials": None}),
        ("BayesianOptimization", {"max_trials": 4, "num_initial_points": 2}),
    ],
)
@same_on_every_backend
def test_an_interruption_at_any_write_leaves_the_trials_of_keras_tuner(
    kind, arguments, monkeypatch
):
    def trials(tuner):
        tuner.search(verbose=0)
        return [(n, t.hyperparameters.values, t.score) for n, t in tuner.oracle.trials.items()]

    expected = trials(tuner_in("stock", kind, Formula(), keras_tuner, **arguments))
    replace, written, interruptions = Path.replace, [], 0

    def failing_replace(staged, target):
        # Each start gets past one more write of its trial than the start before it.
        written.append(target)
        if len(written) > interruptions % 8:
            interrupt()
        return replace(staged, target)

    monkeypatch.setattr(Path, "replace", failing_replace)
    for interruptions in range(200):  # noqa: B007
        written.clear()
        try:
            found = trials(tuner_in("ours", kind, Formula(), **arguments))
            break
        except KeyboardInterrupt:
            continue
    assert interruptions > 8 and found == expected


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_promoted_trial_starts_as_in_keras_tuner_and_survives_a_kill():
    def seeded(hp):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adam(hp.Float("rate", 0.01, 0.1)), "mse")
        return model

    def run(folder, kill_at=(), **arguments):
        tuner = tuner_in(folder, "Hyperband", seeded, **arguments)
        fit = {"batch_size": 40, "validation_data": (X, Y), "shuffle": False, "verbose": 0}
        tuner.search(X, Y, callbacks=[Tally(folder, kill_at, interrupt)], **fit)
        assert "tuner/trial_id" in tuner.oracle.trials["0003"].hyperparameters
        return {name: (each.score, each.best_step) for name, each in tuner.oracle.trials.items()}

    with pytest.raises(KeyboardInterrupt):
        run("ours", [5])
    assert run("ours") == run("stock", library=keras_tuner)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_promoted_trial_that_carries_the_state_equals_one_long_run():
    kept = []

    class Watched(kerasx.tuning.Hyperband):
        def on_trial_begin(self, trial):
            kept.append(len(list(Path(self.project_dir).glob("*/resume/*/*/epoch-*"))))

    def run(kill_at):
        tuner = Watched(
            build, "val_loss", max_epochs=3, seed=1, directory="hyperband", carry_state=True
        )
        fit = {"batch_size": 40, "validation_data": (X, Y + 9), "verbose": 0}
        tuner.search(X, Y + 9, callbacks=[Tally("hyperband", kill_at, interrupt)], **fit)
        return tuner

    with pytest.raises(KeyboardInterrupt):
        run([5])
    tuner = run([])
    # Three trials of one epoch, one of which gets two more, and two of three epochs.
    assert epochs_begun("hyperband") == 3 + 2 + 6 + 1
    assert kept == [0, 1, 2, 3, 5, 0, 0]
    assert not list(Path("hyperband").rglob("resume"))
    promoted = tuner.oracle.trials["0003"]
    fixed = keras_tuner.HyperParameters()
    fixed.Fixed("rate", promoted.hyperparameters["rate"])
    long = tuner_in("long", hyperparameters=fixed)
    long.search(X, Y + 9, batch_size=40, epochs=3, validation_data=(X, Y + 9), verbose=0)
    [(*_, score, best_epoch)], weights = result_of(long)
    assert (promoted.score, promoted.best_step) == (score, best_epoch) and best_epoch > 0
    assert [each.tobytes() for each in tuner.load_model(promoted).get_weights()] == weights


@pytest.mark.slow
@pytest.mark.later_cases()
@pytest.mark.filterwarnings("ignore:`shuffle=True`")
@pytest.mark.parametrize("kind", ["tf.data", "PyDataset"])
def test_trials_that_share_a_dataset_which_reshuffles_itself(kind, capsys):
    def run(folder, kill_at=()):
        keras.utils.set_random_seed(0)
        data = tf_rows().shuffle(37).batch(20) if kind == "tf.data" else Reshuffling()
        tuner, listed = tuner_in(folder), [Tally(folder, kill_at, interrupt)]
        tuner.search(data, epochs=2, validation_data=VALIDATION, callbacks=listed, verbose=0)
        return result_of(tuner)

    for _ in range(2):  # Both come in the second trial: before its first save, and after it.
        with pytest.raises(KeyboardInterrupt):
            run("parts", [3, 5])
    assert run("parts") == run("whole")
    assert "Not restored" not in capsys.readouterr().out


class TwoPhases(keras_tuner.HyperModel):
    """Makes its own data and callbacks, fits twice, and returns a number."""

    def build(self, hp):
        return build(hp)

    def fit(self, hp, model, callbacks, verbose):
        own = [keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=10)]
        own += [kerasx.callbacks.ModelCheckpoint(f"{self.name}/own")]
        model.fit(X, Y, 20, 2, verbose, callbacks, validation_split=0.2)

        def make_data(cycle):
            return X[cycle:], Y[cycle:]

        kerasx.fit_cycles(model, make_data, 3, callbacks=[*callbacks, *own], verbose=verbose)
        return model.evaluate(*VALIDATION, verbose=0)


@same_on_every_backend
def test_a_hypermodel_with_its_own_fits():
    def run(folder, kill_at=(), **arguments):
        tuner = tuner_in(folder, hypermodel=TwoPhases(folder), max_trials=1, **arguments)
        tuner.search(callbacks=[Tally(folder, kill_at, interrupt)], verbose=0)
        return result_of(tuner)

    with pytest.raises(KeyboardInterrupt):
        run("parts", [5])
    assert run("parts") == (expected := run("whole"))
    assert epochs_begun("parts") == 6
    assert run("parts", overwrite=True) == expected
    assert epochs_begun("parts") == 11


@same_on_every_backend
def test_it_goes_on_with_a_search_that_keras_tuner_began(capsys):
    stock = tuner_in("search", "Hyperband", library=keras_tuner)
    fit = {"validation_data": VALIDATION, "verbose": 0}
    with pytest.raises(KeyboardInterrupt):
        stock.search(X, Y, callbacks=[Tally("search", [3], interrupt)], **fit)
    tuner = tuner_in("search", "Hyperband", project_name="p", carry_state=True)
    tuner.oracle.max_trials = 4
    tuner.oracle.trials["0000"].score = 0.0
    with pytest.warns(KerasxWarning, match="Trial 0000 left no state"):
        tuner.search(X, Y, callbacks=[Tally("search")], **fit)
    assert epochs_begun("search") == 3 + 1 + 2
    assert tuner.oracle.trials["0001"].score == stock.oracle.trials["0001"].score
    tuner_in("search", "Hyperband", library=keras_tuner).results_summary()
    assert capsys.readouterr().out.count("Score: ") == 4


@same_on_every_backend
def test_a_retry_starts_over_with_other_numbers():
    draws = []

    class Flaky(Formula):
        def fit(self, hp, model, **arguments):
            draws.append(np.random.rand())
            return float("nan") if len(draws) == 1 else 1.0

    tuner = tuner_in("search", hypermodel=Flaky(), max_trials=1, max_retries_per_trial=1)
    tuner.search(verbose=0)
    assert len(set(draws)) == 2


def test_callbacks_survive_a_deep_copy_after_use():
    import tensorflow as tf

    data, model = batches(), build(keras_tuner.HyperParameters())
    combined = kerasx.losses.Combined(["mse"])
    model.compile("sgd", combined)
    used = [
        combined.callback(),
        callbacks.EvaluateEvery(tf.data.Dataset.from_tensors(VALIDATION), 9),
        callbacks.FreezeSchedule({0: []}),
        callbacks.RetrievalScores(X, Y),
        callbacks.StopAt(seconds=600),
        callbacks.TensorBoard("logs", update_freq=1),
        callbacks.ModelCheckpoint("run", track=[data]),
    ]
    model.fit(data, callbacks=used, verbose=0)
    copies = copy.deepcopy(used)
    assert copies[-1].track == [data]
    assert model.fit(data, epochs=2, callbacks=copies, verbose=0).epoch == [0, 1]


@same_on_every_backend
def test_a_stock_tuner_is_refused_before_it_trains():
    listed = [Tally("search"), callbacks.ModelCheckpoint("run")]
    with pytest.raises(FatalError, match=r"Use a tuner from `kerasx\.tuning`"):
        tuner_in("search", library=keras_tuner).search(X, Y, callbacks=listed, verbose=0)
    assert not Path("search.tally").exists()


def test_bad_input():
    with pytest.raises(TypeError, match="must come before"):
        type("Wrong", (keras_tuner.RandomSearch, kerasx.tuning.Resumable), {})
    with pytest.raises(ValueError, match="directory='memory://bucket//x'"):
        tuner_in("memory://bucket//x")
    with pytest.raises(FatalError, match="Leave BackupAndRestore out"):
        tuner_in("search").search(X, Y, callbacks=[keras.callbacks.BackupAndRestore("backup")])
    with pytest.raises(RuntimeError, match="pass `overwrite=True`"):
        tuner_in("search", "Hyperband")


@same_on_every_backend
def test_a_chief_and_two_workers_of_which_one_is_killed():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    chief = start_process(in_cluster, "chief", port, "parallel")
    try:
        assert in_process(in_cluster, "tuner0", port, "parallel", [2]) == -signal.SIGKILL
        workers = [start_process(in_cluster, f"tuner{n}", port, "parallel") for n in (1, 0)]
        assert list(map(exit_code_of, workers)) == [0, 0]
    finally:
        chief.kill()  # It would take up to 20 seconds to notice the end.
    tuner = tuner_in("parallel", max_trials=3)
    assert [trial.status for trial in tuner.oracle.trials.values()] == ["COMPLETED"] * 3
    assert sum(len(path.read_text()) for path in Path().glob("*.tally")) == 3 * 2 + 1
    (trials, weights), (alone, alone_weights) = map(
        result_of, (tuner, search("alone", max_trials=3))
    )
    assert trials == alone and weights == alone_weights


@same_on_every_backend
def test_each_fold_of_a_trial_is_trained():
    class Folds(kerasx.tuning.RandomSearch):
        def run_trial(self, trial, **arguments):
            run = super().run_trial
            losses.extend(run(trial, X, y, **arguments)[0].history["loss"] for y in (Y, -Y))
            return float(np.mean(losses))

    losses = []
    Folds(build, "loss", max_trials=1).search(callbacks=[Tally("folds")], verbose=0)
    assert epochs_begun("folds") == 2 and losses[0] != losses[1]


@same_on_every_backend
def test_a_model_that_the_hypermodel_builds_anew_gives_the_best_weights():
    class Rebuilding(TwoPhases):
        def fit(self, hp, model, *data, **arguments):
            return self.build(hp).fit(*data, **arguments)

    tuner = tuner_in("search", hypermodel=Rebuilding(), max_trials=1)
    tuner.search(X, Y, validation_data=VALIDATION, verbose=0)
    loss = tuner.get_best_models()[0].evaluate(*VALIDATION, verbose=0)
    assert loss == tuner.oracle.get_best_trials()[0].score


@pytest.mark.parametrize(
    "has_own_checkpoint", [False, pytest.param(True, marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize("steps", [1, 3])
@same_on_every_backend
def test_an_interruption_while_a_spent_budget_is_scored(steps, has_own_checkpoint):
    def run(folder, *last):
        tuner = tuner_in(folder, max_trials=1)
        own = [callbacks.ModelCheckpoint(f"{folder}/own")] * has_own_checkpoint
        listed = [callbacks.StopAt(steps=steps), *own, *last]
        tuner.search(X, Y, epochs=3, validation_data=VALIDATION, callbacks=listed, verbose=0)
        return result_of(tuner)

    last = keras.callbacks.LambdaCallback(on_epoch_end=lambda n, _: n == steps // 2 and interrupt())
    with pytest.raises(KeyboardInterrupt):
        run("parts", last)
    assert run("parts") == run("whole")


@pytest.mark.parametrize("is_own_loop", [False, True])
@pytest.mark.filterwarnings("ignore:This ModelCheckpoint isn't called")
@same_on_every_backend
def test_a_failed_trial_holds_no_lock_when_its_folder_is_removed(is_own_loop, monkeypatch):
    class Failing(TwoPhases):
        def fit(self, hp, model, callbacks, verbose):
            fail = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: crash())
            if not is_own_loop:
                model.fit(X, Y, callbacks=[*callbacks, fail], verbose=0)
            listed = keras.callbacks.CallbackList([*callbacks], model=model)
            listed.on_train_begin()
            crash()

    held, delete = [], TrialProgress.delete
    monkeypatch.setattr(
        TrialProgress, "delete", lambda path: (held.extend(Lock._held), delete(path))
    )
    tuner = tuner_in("search", hypermodel=Failing(), max_trials=1)
    tuner.search(callbacks=[callbacks.ModelCheckpoint("own")], verbose=0)
    assert tuner.oracle.trials["0"].status == "FAILED"
    assert {path.parent for path in held if path.is_relative_to(Path.cwd())} == {
        Path(tuner.project_dir).resolve()
    }


@same_on_every_backend
def test_an_epoch_without_validation_does_not_replace_the_best_weights():
    class Sparse(TwoPhases):
        def fit(self, hp, model, **arguments):
            return min(model.fit(X, Y, **arguments).history["val_loss"])

    tuner = tuner_in("search", hypermodel=Sparse(), max_trials=1)
    tuner.search(epochs=3, validation_data=VALIDATION, validation_freq=2, verbose=0)
    loss = tuner.get_best_models()[0].evaluate(*VALIDATION, verbose=0)
    assert loss == tuner.oracle.get_best_trials()[0].score


@pytest.mark.parametrize("parts", [[], [".a", ".b"]])
@same_on_every_backend
def test_a_model_that_saves_its_weights_in_its_own_way(parts):
    class Own(keras.Sequential):
        def save_weights(self, filepath):
            for part in parts:
                Path(filepath + part).write_text(part)

    def build_own(hp):
        model = Own([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    tuner = tuner_in("search", hypermodel=build_own, max_trials=1)
    tuner.search(X, Y, validation_data=VALIDATION, verbose=0)
    assert tuner.oracle.trials["0"].status == "COMPLETED"
    expected = [f"checkpoint.weights.h5{part}" for part in parts]
    assert names_in(tuner.get_trial_dir("0"), "checkpoint*") == expected


@same_on_every_backend
def test_outside_an_execution_a_promoted_model_is_built_with_its_parents_weights():
    tuner = tuner_in("search", hypermodel=build, kind="Hyperband", max_epochs=2, factor=2)
    tuner.oracle.max_trials = 3
    tuner.search(X, Y, validation_data=VALIDATION, verbose=0)
    hp = tuner.oracle.trials["2"].hyperparameters
    parent = tuner.load_model(tuner.oracle.trials[hp["tuner/trial_id"]])
    np.testing.assert_equal(tuner._try_build(hp).get_weights(), parent.get_weights())
