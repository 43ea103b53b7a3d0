"""Hands the oracle's trials to the workers, and replaces a worker that dies or has grown."""

import contextlib
import dataclasses
import multiprocessing.connection
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import keras_tuner
from keras_tuner.engine.trial import Trial, TrialStatus

from kerasx._resume._signals import HeldSignals
from kerasx._storage._remote import _scratch
from kerasx._worker_process import Share, WorkerProcess
from kerasx.tuning import _tuner_compat
from kerasx.tuning._parallel import _parcel, _shares, _worker
from kerasx.tuning._parallel._status import StatusLine
from kerasx.tuning._parallel._turns import Job, Turns
from kerasx.tuning._project import OUTPUT

# A trial fails once its worker has died so often without getting further.
_DEATHS = 3
# A worker is replaced once it has grown by this factor, if it has worked for so many times as long
# as it took to start.
_GROWTH, _STARTS = 1.15, 5


@dataclasses.dataclass
class _Seat:
    """A place for a worker, which outlasts the processes that take it."""

    name: str
    share: Share
    log: Path
    process: WorkerProcess | None = None
    job: Job | None = None
    started_at: float = 0
    ready_at: float | None = None
    first_memory: int = 0
    failed_starts: int = 0


def search(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """This is the loop of keras-tuner's `search`, with each `run_trial` in a worker."""
    oracle, signals = tuner.oracle, HeldSignals()
    oracle.verbose = kwargs.get("verbose", oracle.verbose)
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, oracle, "verbose", oracle.verbose)
        status, oracle.verbose = StatusLine(oracle, bool(oracle.verbose)), 0
        tuner.on_search_begin()
        folder = tempfile.TemporaryDirectory(dir=_scratch.folder("searches"))
        pool = _Pool(tuner, Path(stack.enter_context(folder)), status)
        _parcel.write(pool.folder / _parcel.NAME, (tuner, args, kwargs), oracle)
        stack.callback(signals.uninstall)
        stack.callback(status.leave)
        stack.callback(pool.close, is_patient=False)
        signals.install()
        pool.run(signals)
        pool.close(is_patient=True)
        if signals.received:
            signals.deliver(signals.received, stack.close)
    tuner.on_search_end()


class _Pool:
    def __init__(self, tuner: Any, folder: Path, status: StatusLine) -> None:
        self._tuner, self.folder, self._status = tuner, folder, status
        self._oracle: keras_tuner.Oracle = tuner.oracle
        self._turns = Turns(self._oracle, _tuner_compat.has_own_fit(tuner))
        self._warned: dict[Any, Any] = {}
        self._is_stopping = False
        count, remaining = tuner.workers, self._oracle.remaining_trials()
        if remaining is not None:
            count = min(count, max(remaining + len(_tuner_compat.waiting_trials(self._oracle)), 1))
        self._seats = [
            _Seat(f"{tuner.tuner_id}-worker{index}", share, folder / f"worker{index}.txt")
            for index, share in enumerate(_shares.shares_for(count))
        ]

    def run(self, signals: HeldSignals) -> None:
        while True:
            if signals.received and not self._is_stopping:
                self._is_stopping = True
                for seat in self._seats:
                    if seat.process:
                        seat.process.terminate()  # A `fit` takes that as it does in the script.
            if not self._is_stopping:
                self._hand_out()
            self._status.update(running=len(self._jobs))
            if not self._jobs and (self._is_stopping or self._turns.is_over):
                return
            self._listen()

    def close(self, is_patient: bool) -> None:
        for seat in self._seats:
            if seat.process:
                seat.process.channel.connection.close()
        for seat in self._seats:
            self._vacate(seat, is_patient)

    @property
    def _jobs(self) -> list[Job]:
        return [seat.job for seat in self._seats if seat.job]

    def _hand_out(self) -> None:
        for seat in sorted(self._seats, key=lambda each: each.ready_at is None):
            # The others would have to wait for a trial whose worker is still starting.
            is_free = not seat.job and (seat.ready_at is not None or not self._jobs)
            if not (is_free and self._turns.may_ask(self._jobs)):
                continue
            self._tuner.pre_create_trial()
            trial = self._oracle.create_trial(seat.name)
            self._turns.note_answer(trial.status)
            if trial.status == TrialStatus.RUNNING:
                self._tuner.on_trial_begin(trial)
                seat.job = self._turns.begin(trial)
                self._send_job(seat)
        for seat in self._seats:
            if not seat.process and (seat.job or (self._jobs and not self._turns.is_over)):
                seat.started_at, seat.first_memory = time.monotonic(), 0
                self.folder.mkdir(parents=True, exist_ok=True)
                seat.process = WorkerProcess(_worker.__name__, seat.share, self.folder, seat.log)

    def _send_job(self, seat: _Seat) -> None:
        if seat.job and seat.process and seat.ready_at is not None:
            seat.process.tell(seat.job.trial, self._output_of(seat.job))

    def _output_of(self, job: Job) -> Path:
        return self._tuner.local_trial_folder(job.trial.trial_id) / OUTPUT

    def _listen(self) -> None:
        taken = [(seat, seat.process) for seat in self._seats if seat.process]
        multiprocessing.connection.wait([each.channel.connection for _, each in taken], 0.2)
        for seat, process in taken:
            try:
                is_alive, has_spoken = process.is_alive(), process.channel.connection.poll()
                message = process.channel.receive() if has_spoken else None
            except (EOFError, ConnectionError):
                is_alive, message = False, None
            if message:
                getattr(self, f"_on_{message[0]}")(seat, *message[1:])
            elif not is_alive:
                self._on_death(seat)

    def _vacate(self, seat: _Seat, is_patient: bool = True) -> str:
        ending = seat.process.end(is_patient) if seat.process else ""
        seat.process = seat.ready_at = None
        return ending

    # What a worker may say

    def _on_ready(self, seat: _Seat) -> None:
        seat.ready_at, seat.failed_starts = time.monotonic(), 0
        self._send_job(seat)

    def _on_training(self, seat: _Seat, *report: Any) -> None:
        assert seat.job
        self._turns.note_training(seat.job, *report)

    def _on_get(self, seat: _Seat, name: str) -> None:
        def look_up() -> tuple[bool, Any]:
            value = getattr(self._oracle, name)
            return (True, None) if callable(value) else (False, value)

        _answer(seat, look_up)

    def _on_call(self, seat: _Seat, name: str, args: Any, kwargs: Any) -> None:
        _answer(seat, lambda: getattr(self._oracle, name)(*args, **kwargs))

    def _on_warning(self, seat: _Seat, text: str, category: Any, file: str, line: int) -> None:
        if (text, category, line) not in self._warned:
            self._status.leave()
        warnings.warn_explicit(text, category, file, line, registry=self._warned)

    def _on_error(self, seat: _Seat, error: Exception) -> None:
        raise error

    def _on_done(self, seat: _Seat, trial: Trial) -> None:
        assert seat.process and seat.ready_at
        memory, worked = seat.process.memory(), time.monotonic() - seat.ready_at
        seat.first_memory = seat.first_memory or memory
        is_worth_it = worked > _STARTS * (seat.ready_at - seat.started_at)
        self._end_trial(seat, trial)
        if memory > seat.first_memory * (_GROWTH if is_worth_it else 2):
            self._vacate(seat)

    def _on_death(self, seat: _Seat) -> None:
        was_ready, job = seat.ready_at is not None, seat.job
        ending = self._vacate(seat)
        if self._is_stopping:
            seat.job = None
        elif not was_ready:
            seat.failed_starts += 1
            if seat.failed_starts == _DEATHS:
                raise RuntimeError(f"A worker can't start ({ending}).\n{_last_lines(seat.log)}")
        elif job:
            job.deaths += 1
            if job.deaths < _DEATHS:
                self._say(f"The worker of trial {job.trial.trial_id} died ({ending}). It goes on.")
                return
            trial = self._oracle.get_trial(job.trial.trial_id)
            trial.status = TrialStatus.FAILED
            trial.message = (
                f"Its worker died {_DEATHS} times at the same epoch, last with {ending}. A system "
                f"sends SIGKILL when its memory runs out.\n{_last_lines(self._output_of(job))}"
            )
            self._end_trial(seat, trial)

    def _end_trial(self, seat: _Seat, trial: Trial) -> None:
        assert seat.job
        job, seat.job = seat.job, None
        if trial.status != TrialStatus.COMPLETED:
            self._say(f"Trial {trial.trial_id} has failed. {trial.message}".rstrip())
        self._tuner.take_back(trial.trial_id)
        self._turns.end(job, trial)
        # As with one worker, `on_trial_end` gets the oracle's own trial, which has the metrics.
        own = self._oracle.get_trial(trial.trial_id)
        own.status, own.message = trial.status, trial.message
        own.hyperparameters = trial.hyperparameters
        self._tuner.on_trial_end(own)

    def _say(self, text: str) -> None:
        self._status.leave()
        print(text, file=sys.stderr, flush=True)


def _answer(seat: _Seat, find: Any) -> None:
    assert seat.process
    try:
        seat.process.tell(find(), None)
    except Exception as error:
        seat.process.tell(None, error)


def _last_lines(log: Path) -> str:
    lines = log.read_text("utf-8", "replace").splitlines() if log.exists() else []
    return "\n".join(lines[-10:])
