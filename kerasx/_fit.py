"""One call of `model.fit`, as kerasx's callbacks in it share it."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Protocol, Self

import keras

from kerasx import _executions
from kerasx import _keras_compat as compat
from kerasx._clock import clock_of
from kerasx._executions import Arguments, Function
from kerasx.data._feed import Feed

Logs = dict[str, Any]


class Hooks:
    """What happens in a `fit`, told after the clock has moved."""

    def _prepare(self) -> None:
        """Before any of kerasx's callbacks begins."""

    def _train_begin(self) -> None: ...

    def _ready(self) -> None:
        """After all of kerasx's callbacks have begun, and the run is restored."""

    def _epoch_begin(self, epoch: int) -> None: ...

    def _batch_begin(self) -> None: ...

    def _stepped(self) -> None:
        """As soon as the clock has moved. On JAX, the variables can't be read yet."""

    def _measure(self, logs: Logs) -> None:
        """Adds to a batch's logs, before any `_batch_end` reads them."""

    def _batch_end(self, logs: Logs) -> None: ...

    def _batches_end(self) -> None:
        """Before validation."""

    def _pause(self) -> None:
        """Training was stopped within an epoch. Keras will still validate and end that epoch."""

    def _summarize(self, logs: Logs) -> None:
        """Adds to an epoch's logs, before the clock moves and any `_epoch_end` reads them."""

    def _epoch_end(self, logs: Logs) -> None: ...

    def _train_end(self) -> None: ...

    def _close(self) -> None:
        """At the end, or at an error of kerasx's; after another error, when the next fit starts."""


class TrialFolders(Protocol):
    """Where the checkpoints of a `fit` go, when that is part of a tuner's trial."""

    @property
    def is_first_start(self) -> bool: ...

    def place(self, checkpoint: Any) -> str: ...


class Fit:
    """Keeps the clock, and passes Keras's hooks on to the callbacks and then to the `closer`."""

    _by_params: ClassVar[weakref.WeakValueDictionary[int, "Fit"]] = weakref.WeakValueDictionary()
    _by_model: ClassVar[weakref.WeakValueDictionary[int, "Fit"]] = weakref.WeakValueDictionary()

    def __init__(self, model: keras.Model, params: dict[str, Any]) -> None:
        self.model = model
        self.params = params
        self.clock = clock_of(model)
        self.members: list[FitCallback] = []
        # Acts after all the members, wherever they are listed: the checkpoints' joint work.
        self.closer: Hooks | None = None
        self.feed: Feed | None = None  # The training data, if it is tracked.
        self.epochs_per_cycle: int | None = None  # Set by `fit_cycles`.
        self.trial: TrialFolders | None = None
        self.has_freeze_schedule = False
        self.starts_new_run = False  # Whether the checkpoints' folders hold no run to go on with.
        self.evaluators: list[Any] = []  # The `EvaluateEvery` callbacks.
        self.measured: Logs = {}  # What they have added to the last batch's logs.
        self.wrap_train_function: Callable[[Function], Function] | None = None
        self.executed = 1  # Batches in the last execution.
        self.is_paused = False  # Whether training was stopped within the epoch.
        # A run that resumes within an epoch, on untracked data, first consumes what it has had.
        self.to_skip = 0
        self.skipped_logs: Logs = {}
        self.after_skipping: Callable[[], None] | None = None
        self.before_execution: Callable[[Arguments], None] | None = None
        self._history = getattr(model, "history", None)
        self._in_batches = self._is_counted = False
        self._is_prepared = False
        self._undo: list[Callable[[], None]] = []
        if judge := compat.judge_of(params.get("steps")):
            params["steps"] = judge.length

    @classmethod
    def of(cls, model: keras.Model, params: dict[str, Any]) -> "Fit":
        """The callbacks of one `fit` get the very same `params`."""
        fit = cls._by_params.get(id(params)) or cls(model, params)
        cls._by_params[id(params)] = fit
        return fit

    @property
    def is_current(self) -> bool:
        """False once another `fit` has begun. Keras doesn't say when this one has raised."""
        return getattr(self.model, "history", None) is self._history

    @property
    def is_epoch_complete(self) -> bool:
        """False, too, if it can't be known."""
        reading = self.feed.reading if self.feed else None
        if reading and reading.one_pass:
            return not reading.available(1)
        return self.clock.batch >= (self.params["steps"] or float("inf"))

    def shadow(self, owner: object, name: str, value: object) -> None:
        """Replaces an attribute for the length of this `fit`."""
        self._undo.append(compat.shadow(owner, name, value))

    def prepare(self) -> None:
        if self._is_prepared:
            return
        self._is_prepared = True
        if unfinished := self._by_model.get(id(self.model)):
            unfinished.close()
        self._by_model[id(self.model)] = self
        self._undo.append(compat.after_batches(self.model, self._after_batches))
        self.clock.batch = 0
        for member in self.members:
            self.tell(member, "_prepare")

    def close(self) -> None:
        if self._by_model.get(id(self.model)) is self:
            del self._by_model[id(self.model)]
            while self._undo:
                self._undo.pop()()
            for listener in self._listeners():
                listener._close()

    def guarded(self, action: Callable[..., object], *arguments: Any) -> None:
        try:
            action(*arguments)
        except BaseException:
            self.close()
            raise

    def tell(self, member: "FitCallback", hook: str, *arguments: Any) -> None:
        self.guarded(getattr(member, hook), *arguments)
        if self.closer and member is self.members[-1]:
            self.guarded(getattr(self.closer, hook), *arguments)

    def tell_all(self, hook: str, *arguments: Any) -> None:
        for listener in self._listeners():
            self.guarded(getattr(listener, hook), *arguments)

    @contextlib.contextmanager
    def interlude(self) -> Iterator[None]:
        """For an `evaluate` within an epoch, whose loop must not be taken for the epoch's."""
        in_batches, self._in_batches = self._in_batches, False
        yield
        self._in_batches = in_batches

    # The clock

    def begin_epoch(self, epoch: int) -> None:
        if epoch != self.clock.epoch or self.is_paused:
            self.clock.batch = 0
        self.clock.epoch, self.is_paused = epoch, False

    def begin_execution(self) -> None:
        """Wraps the next call of the train function, if its batches must be counted or skipped."""
        most = self.model.steps_per_execution
        self.executed, self._in_batches, self._is_counted = 1, True, False
        if most == 1 and not (self.to_skip or self.before_execution or self.wrap_train_function):
            return
        function = _executions.countable_function(self.model)
        # Now: within the call, JAX's loop has taken the variables' values away.
        call = self.wrap_train_function(function) if self.wrap_train_function else function

        def execute(*arguments: Any) -> Any:
            undo()
            hook, self.before_execution = self.before_execution, None
            if hook:
                self.guarded(hook, arguments)
            if self.to_skip:
                result, self.executed = _executions.skip(arguments, most, self.skipped_logs)
                return result
            limit = most
            if self.feed and (reading := self.feed.reading) and reading.length is None:
                limit, reading.trimmed = reading.available(most), True
            result, self.executed = _executions.train(function, arguments, most, limit, call)
            self.count_execution()  # Now, for the summaries of callbacks that are listed first.
            return result

        undo = compat.shadow(self.model, "train_function", execute)

    def count_execution(self) -> None:
        if self._is_counted:
            return
        self._is_counted, self.measured = True, {}
        self.clock.step += self.executed
        self.clock.batch += self.executed
        if self.feed and self.feed.reading:
            self.feed.reading.taken += self.executed
        self.tell_all("_stepped")

    def count_skipped(self, count: int) -> None:
        self.to_skip = max(self.to_skip - count, 0)
        if not self.to_skip and self.after_skipping:
            self.guarded(self.after_skipping)

    def end_epoch(self) -> None:
        if not self.is_paused:
            self.clock.epoch, self.clock.batch = self.clock.epoch + 1, 0

    def _after_batches(self) -> None:
        if not (self._in_batches and self.is_current):
            return
        self._in_batches = False
        if self.to_skip:  # The data ended first, or a callback stopped the run.
            self.count_skipped(self.to_skip)
        self.tell_all("_batches_end")
        if self.model.stop_training and not self.is_epoch_complete:
            self.is_paused = True
            self.tell_all("_pause")
        elif self.model.stop_training and self.feed:
            self.feed.on_epoch_end()  # Keras has left its loop before it would say so.

    def _listeners(self) -> list[Hooks]:
        return [*self.members, *filter(None, [self.closer])]


class FitCallback(Hooks, keras.callbacks.Callback):
    """The base of kerasx's callbacks. A subclass implements `Hooks`, not Keras's own."""

    _fit: Fit

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        # On JAX, each read of `self.model` syncs all the variables.
        self._plain_model = self.model

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)
        self._fit = Fit.of(self._plain_model, params)
        if self in self._fit.members:
            raise ValueError(f"A {type(self).__name__} is listed twice in `callbacks`.")
        self._fit.members.append(self)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._fit.prepare()
        self._fit.tell(self, "_train_begin")
        if self is self._fit.members[-1]:
            self._fit.tell_all("_ready")

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        if self is self._fit.members[0]:
            self._fit.begin_epoch(epoch)
        self._fit.tell(self, "_epoch_begin", epoch)

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        fit = self._fit
        if not fit.to_skip:
            fit.tell(self, "_batch_begin")
        if self is fit.members[-1]:
            fit.begin_execution()

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        fit = self._fit
        if fit.to_skip:
            if self is fit.members[-1]:
                fit.count_skipped(fit.executed)
            return
        logs = {} if logs is None else logs
        if self is fit.members[0]:
            fit.count_execution()
            fit.tell_all("_measure", logs)
        fit.tell(self, "_batch_end", logs)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        logs = {} if logs is None else logs
        if self is self._fit.members[0]:
            self._fit.tell_all("_summarize", logs)
            self._fit.end_epoch()
        self._fit.tell(self, "_epoch_end", logs)

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._fit.tell(self, "_train_end")
        if self is self._fit.members[-1]:
            self._fit.close()

    def _shared(self) -> list[Any]:
        """What a deep copy, such as a tuner makes for each trial, has in common with this one."""
        return []

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        for each in self._shared():
            memo.setdefault(id(each), each)
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no model yet."""
        state = {**vars(self), "params": None}
        for name, value in vars(self).items():
            if isinstance(value, Fit | keras.Model) and name.startswith("_"):
                state[name] = None
        return state
