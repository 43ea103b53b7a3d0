"""When the oracle may choose the next trial, so that it chooses as it would for one worker.

keras-tuner learns of a hyperparameter when a trial first asks for it, and the next trial is drawn
from that larger space. So the next trial waits until the others have begun to train.
"""

import copy
import dataclasses
from collections.abc import Collection

import keras_tuner
from keras_tuner.engine.trial import Trial, TrialStatus

from kerasx._messages import warn
from kerasx.tuning import _tuner_compat


@dataclasses.dataclass
class Job:
    """A trial that is under way.

    Attributes:
        trial: As it was handed out, which is how it is handed out again after a death.
        place: The furthest fold, execution, fit and epoch that it has begun.
        deaths: How often its worker has died since it came there.
    """

    trial: Trial
    place: tuple[int, ...] | None = None
    deaths: int = 0


class Turns:
    def __init__(self, oracle: keras_tuner.Oracle, has_own_fit: bool) -> None:
        self._oracle, self._has_own_fit = oracle, has_own_fit
        self._trials_train, self._has_warned = True, False
        self._is_idle = self.is_over = False

    def may_ask(self, jobs: Collection[Job]) -> bool:
        oracle = self._oracle
        if _tuner_compat.waiting_trials(oracle):
            return True
        if self.is_over or not jobs:
            return not self.is_over
        if self._is_idle or not self._waits:
            return not self._is_idle
        # A `fit` of the user's own may ask for more after it has trained, so one runs to its end.
        statuses = (each.status for each in oracle.trials.values())
        if self._has_own_fit and TrialStatus.COMPLETED not in statuses:
            return False
        return all(each.place is not None for each in jobs)

    def note_answer(self, status: str) -> None:
        self._is_idle = status == TrialStatus.IDLE
        self.is_over |= status == TrialStatus.STOPPED

    def begin(self, trial: Trial) -> Job:
        job = Job(copy.deepcopy(trial))
        if not self._waits:
            _tuner_compat.note_space(self._oracle, trial.trial_id, trial.hyperparameters)
        return job

    def note_training(
        self, job: Job, place: tuple[int, ...], hyperparameters: keras_tuner.HyperParameters
    ) -> None:
        if job.place is None:
            _tuner_compat.note_space(self._oracle, job.trial.trial_id, hyperparameters)
            self._is_idle = False
        if job.place is None or place > job.place:
            job.place, job.deaths = place, 0

    def end(self, job: Job, trial: Trial) -> None:
        oracle, self._is_idle = self._oracle, False
        if trial.status == TrialStatus.COMPLETED:
            self._trials_train = job.place is not None
        known = {each.name for each in oracle.get_space().space}
        late = sorted({each.name for each in trial.hyperparameters.space} - known)
        is_overtaken = oracle.start_order[-1] != trial.trial_id
        if late and is_overtaken and oracle.tune_new_entries and not self._has_warned:
            self._has_warned = True
            warn(
                f"Trial {trial.trial_id} asked for {', '.join(late)} after later trials had been "
                "chosen, so one worker would try other values. Ask for every hyperparameter "
                "before training begins, as in `HyperModel.declare_hyperparameters`."
            )

    @property
    def _waits(self) -> bool:
        return self._trials_train and self._oracle.tune_new_entries
