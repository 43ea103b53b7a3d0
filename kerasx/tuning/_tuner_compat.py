"""Every private name of keras-tuner that kerasx relies on.

`tests/tuning/test_tuner_compat.py` holds keras-tuner to each of them.
"""

import functools
import inspect
import json
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras_tuner
from keras_tuner.engine.trial import Trial, TrialStatus
from keras_tuner.oracles import BayesianOptimizationOracle, GridSearchOracle, HyperbandOracle
from keras_tuner.src.distribute import utils as cluster
from keras_tuner.src.engine import tuner_utils
from keras_tuner.src.engine.tuner_utils import SaveBestEpoch

from kerasx._storage import _codec

PARENT = "tuner/trial_id"


def is_distributed() -> bool:
    return cluster.has_chief_oracle()


def is_worker() -> bool:
    return cluster.has_chief_oracle() and not cluster.is_chief_oracle()


def seed_of(oracle: Any) -> int:
    return getattr(oracle, "_oracle", oracle).seed  # A worker has a proxy.


def _own_fits(tuner: keras_tuner.Tuner) -> list[Callable[..., Any]]:
    methods = [tuner.run_trial, *([tuner.hypermodel.fit] if tuner.hypermodel else [])]
    return [each for each in methods if not each.__module__.startswith("keras_tuner.")]


def has_own_fit(tuner: keras_tuner.Tuner, with_argument: str | None = None) -> bool:
    """Whether the user has written `HyperModel.fit` or `run_trial`."""
    signatures = map(inspect.signature, _own_fits(tuner))
    return any(with_argument in (None, *each.parameters) for each in signatures)


def summary_of(results: Any, objective: keras_tuner.Objective) -> tuple[dict[str, Any], int]:
    """The metrics and the best epoch that keras-tuner makes of what `run_trial` returns."""
    tuner_utils.validate_trial_results(results, objective, "Tuner.run_trial()")
    metrics = tuner_utils.convert_to_metrics_dict(results, objective)
    return metrics, tuner_utils.get_best_step(results, objective)


class Seams(keras_tuner.Tuner):
    """Gives names of kerasx's own to the points at which it steps into a tuner."""

    def score_trial(self, trial: Trial, *args: Any, **kwargs: Any) -> None:
        """Runs a trial, and gives the oracle its metrics."""
        super()._run_and_update_trial(trial, *args, **kwargs)

    def try_trial(self, trial: Trial, *args: Any, **kwargs: Any) -> None:
        """Scores a trial, and gives it a status, and the message of any error."""
        self._try_run_and_update_trial(trial, *args, **kwargs)

    def place_of_weights(self, usual: Path) -> Path:
        raise NotImplementedError

    def begin_execution(self, trial: Trial, callbacks: list[Any]) -> None:
        raise NotImplementedError

    def run_execution(self, trial: Trial, *args: Any, **kwargs: Any) -> Any:
        return super()._build_and_fit_model(trial, *args, **kwargs)

    def build_model(self, hp: keras_tuner.HyperParameters) -> Any:
        return super()._build_hypermodel(hp)

    def tidy_up(self) -> None:
        """After a trial's end is on the disk, in the process that has the oracle."""
        raise NotImplementedError

    def histories_of(self, trial_id: str) -> list[Any]:
        """The epochs and the logs of each execution that has returned a `History`."""
        raise NotImplementedError

    def weights_file(self, trial_id: str) -> Path:
        return Path(self._get_checkpoint_fname(trial_id))

    def write_json(self, path: Path, content: Any) -> None:
        """Writes a record whole, or not at all."""
        raise NotImplementedError

    def log_folder(self, log_dir: str, trial_id: str, execution: int) -> str:
        return self._get_tensorboard_dir(log_dir, trial_id, execution)

    def save(self) -> None:
        if not is_worker():
            self.oracle.save()
        self.write_json(Path(self._get_tuner_fname()), self.get_state())

    def reload(self) -> None:
        if not is_worker():
            try:
                _load_oracle(self.oracle)
            except KeyError as error:
                raise RuntimeError(
                    f"{self.project_dir} holds a search that this tuner can't go on with, such as "
                    "another kind of tuner's. Change `project_name`, or pass `overwrite=True`."
                ) from error
            _make_durable(self)
        if (path := Path(self._get_tuner_fname())).exists():
            self.set_state(json.loads(path.read_bytes()))

    def _populate_initial_space(self) -> None:
        # keras-tuner reloads only once a trial has ended, and only under the default `tuner_id`.
        if not is_worker() and Path(self.oracle._get_oracle_fname()).exists():
            return self.reload()
        super()._populate_initial_space()
        _make_durable(self)

    def _run_and_update_trial(self, trial: Trial, *fit_args: Any, **fit_kwargs: Any) -> None:
        self.score_trial(trial, *fit_args, **fit_kwargs)

    def _get_checkpoint_fname(self, trial_id: str) -> str:
        return str(self.place_of_weights(Path(super()._get_checkpoint_fname(trial_id))))

    def _deepcopy_callbacks(self, callbacks: Any) -> list[Any]:
        return super()._deepcopy_callbacks(list(callbacks or []))

    def _configure_tensorboard_dir(self, callbacks: Any, trial: Trial, execution: int = 0) -> None:
        self.begin_execution(trial, callbacks)

    def _build_and_fit_model(self, trial: Trial, *args: Any, **kwargs: Any) -> Any:
        callbacks = kwargs.pop("callbacks", [])
        others = [each for each in callbacks if not isinstance(each, SaveBestEpoch)]
        return self.run_execution(trial, *args, callbacks=others, **kwargs)

    def _build_hypermodel(self, hp: keras_tuner.HyperParameters) -> Any:
        return self.build_model(hp)


def may_be_continued(oracle: keras_tuner.Oracle) -> set[str]:
    """The trials that are unfinished, their parents, and those that Hyperband may yet promote."""
    unfinished = set(oracle.trials) - set(oracle.end_order)
    needed = unfinished | {oracle.trials[n].hyperparameters.values.get(PARENT) for n in unfinished}
    for bracket in oracle._brackets if isinstance(oracle, HyperbandOracle) else ():
        rounds = bracket["rounds"]
        for number, promoted in enumerate(rounds[1:], 1):
            if len(promoted) < oracle._get_size(bracket["bracket_num"], number):
                waiting = {each["id"] for each in rounds[number - 1]}
                needed |= waiting - {each["past_id"] for each in promoted}
    return needed


def waiting_trials(oracle: keras_tuner.Oracle) -> list[str]:
    """The trials that were stopped or have failed, which come before any new one."""
    return oracle._retry_queue


def requeue_ongoing(oracle: keras_tuner.Oracle) -> None:
    """An interrupted `search` has left these with workers that this one may not have."""
    for trial_id in (each.trial_id for each in oracle.ongoing_trials.values()):
        if trial_id not in (*oracle.end_order, *oracle._retry_queue):
            oracle.trials[trial_id] = _load_trial(oracle, trial_id, has_ended=False)
            oracle._retry_queue.append(trial_id)
    oracle.ongoing_trials = {}


def note_space(oracle: keras_tuner.Oracle, trial_id: str, found: Any) -> None:
    """Does for a running trial what the oracle does at its end with its hyperparameters."""
    oracle.trials[trial_id].hyperparameters = found
    if oracle.allow_new_entries:  # Or else the trial's end raises.
        oracle.update_space(found)
    oracle._record_values(oracle.trials[trial_id])
    if isinstance(oracle, GridSearchOracle):
        oracle._populate_next.append(trial_id)


def _complete_grid(oracle: GridSearchOracle) -> None:
    """The oracle raises if it goes on from a trial that is older than a hyperparameter."""
    space = oracle.get_space()
    for trial_id in list(oracle._populate_next):
        space.values = values = oracle.trials[trial_id].hyperparameters.values
        for each in (n for n in space.space if n.name not in values and space.is_active(n)):
            if oracle._ordered_ids.next(trial_id) is not None:
                oracle._populate_next.remove(trial_id)
                break
            values[each.name] = each.default


def _make_durable(tuner: Seams) -> None:
    """Makes `oracle.json` the one commit point: written whole, with all that the oracle knows."""
    oracle, write_json = tuner.oracle, tuner.write_json
    end_trial = functools.partial(type(oracle).end_trial, oracle)

    def save() -> None:
        state = {**oracle.get_state(), "kerasx": _codec.encode(_unsaved_state(oracle), "oracle")}
        write_json(Path(oracle._get_oracle_fname()), state)

    def save_trial(trial: Trial) -> None:
        state, objective = trial.get_state(), oracle.objective
        if trial.status == TrialStatus.COMPLETED and objective:
            own = {"objective": objective.name, "direction": objective.direction}
            histories = tuner.histories_of(trial.trial_id)
            state["kerasx"] = _codec.encode({**own, "histories": histories}, "the trial's results")
        write_json(Path(oracle._get_trial_dir(trial.trial_id), "trial.json"), state)

    def end_and_save(trial: Trial) -> None:
        if trial.trial_id in oracle._retry_queue:  # The trial's worker has outlived a chief.
            oracle._retry_queue.remove(trial.trial_id)
        oracle.save = lambda: None  # keras-tuner saves halfway through.
        try:
            end_trial(trial)
        finally:
            oracle.save = save
        save()
        tuner.tidy_up()

    def check_failures() -> None:
        # Beside a slow trial, failures end in a row that didn't start in one.
        view = types.SimpleNamespace(**{**vars(oracle), "end_order": oracle.start_order})
        type(oracle)._check_consecutive_failures(view)

    def populate_grid(trial_id: str) -> Any:
        _complete_grid(oracle)
        return type(oracle).populate_space(oracle, trial_id)

    oracle.save, oracle._save_trial, oracle.end_trial = save, save_trial, end_and_save
    oracle._check_consecutive_failures = check_failures
    if isinstance(oracle, GridSearchOracle):
        oracle.populate_space = populate_grid


def _unsaved_state(oracle: keras_tuner.Oracle) -> dict[str, Any]:
    if isinstance(oracle, BayesianOptimizationOracle):
        return {"random_state": oracle._random_state.get_state()}
    if isinstance(oracle, GridSearchOracle):
        return {"to_extend": oracle._populate_next}
    return {}


def _load_trial(oracle: keras_tuner.Oracle, trial_id: str, has_ended: bool) -> Trial:
    """An unfinished trial will report its results again."""
    trial = Trial.load(str(Path(oracle._get_trial_dir(trial_id), "trial.json")))
    return trial if has_ended else Trial(trial.hyperparameters, trial_id, TrialStatus.RUNNING)


def _load_oracle(oracle: keras_tuner.Oracle) -> None:
    """Takes the trials that the oracle has committed, in their order, whatever else is there."""
    state = json.loads(Path(oracle._get_oracle_fname()).read_bytes())
    ended = set(state["end_order"])
    oracle.trials = {n: _load_trial(oracle, n, has_ended=n in ended) for n in state["start_order"]}
    oracle.set_state(state)
    waiting = [*oracle._retry_queue, *state["ongoing_trials"].values()]
    oracle._retry_queue = [each for each in dict.fromkeys(waiting) if each not in oracle.end_order]
    oracle.ongoing_trials = {}
    own = _codec.decode(state.get("kerasx", {}))
    if "random_state" in own:
        oracle._random_state.set_state(own["random_state"])
    if isinstance(oracle, GridSearchOracle):
        values = {name: trial.hyperparameters.values for name, trial in oracle.trials.items()}
        in_grid_order = functools.cmp_to_key(lambda a, b: oracle._compare(values[a], values[b]))
        oracle._ordered_ids = type(oracle._ordered_ids)()
        for trial_id in sorted(values, key=in_grid_order):
            oracle._ordered_ids.insert(trial_id)
        oracle._populate_next = own.get("to_extend", list(oracle.start_order))
