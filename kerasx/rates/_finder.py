"""The learning rate range test."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasx import _keras
from kerasx._fit import _executions
from kerasx._fit._callback import FitCallback
from kerasx._fit._clock import clock_of
from kerasx._fit._hooks import Logs
from kerasx._messages import check_int, check_positive, warn
from kerasx._model import _arrays, _generators, _optimizers, _places
from kerasx._model._named_optimizers import leaves
from kerasx.data._feed import Feed
from kerasx.rates._sweep import RateSweep

_DIVERGED = 4  # The smoothed loss has diverged at this many times its lowest.
_SETTLED = 10  # Before this many steps, a rise in the loss may be only the noise of single batches.
# Under loss scaling, a batch that overflows makes no update. This many in a row end the sweep.
_MOST_OVERFLOWS = 32
_SET_BY_FIT = ("history", "stop_training", "train_function", "test_function", "predict_function")
_IS_TRACED = keras.backend.backend() != "torch"


def find_learning_rate(
    model: keras.Model,
    x: Any,
    y: Any = None,
    batch_size: int | None = None,
    *,
    min_rate: float = 1e-7,
    max_rate: float = 10.0,
    steps: int = 100,
    verbose: int = 1,
    **fit_arguments: Any,
) -> RateSweep:
    """Trains at an exponentially rising rate until the loss diverges, and then undoes it all.

    This is the range test of Smith (2017). Afterwards, also after an error, the weights, the
    optimizer, the random generators, the `History` and the run's step are as before.

    Examples:
        >>> network = keras.Sequential([keras.layers.Dense(1)])
        >>> network.compile("sgd", "mse")
        >>> sweep = kerasx.find_learning_rate(network, x, y, batch_size=128, verbose=0)
        >>> 0.01 < sweep.suggestion < 1
        True

    Args:
        model: A compiled model. Its optimizer is used, with any factors of `scale_rates`.
        x: As in `fit`. Unless it is a generator, it is read again if it ends before the sweep.
        y: As in `fit`.
        batch_size: As in `fit`. The best rate depends on it.
        min_rate: The first rate.
        max_rate: The last.
        steps: How many updates lead from one to the other.
        verbose: 0 for no progress bar.
        **fit_arguments: `sample_weight`, `class_weight` or `shuffle`.

    Returns:
        The rates and losses, with a `suggestion` and a `plot()`.
    """
    if getattr(model, "optimizer", None) is None:
        raise ValueError(f"`model` must be a compiled Keras model. Received: model={model!r}")
    if check_positive("min_rate", min_rate) >= check_positive("max_rate", max_rate):
        raise ValueError(f"`min_rate` must be below `max_rate`. Received: {min_rate=}, {max_rate=}")
    if others := fit_arguments.keys() - {"sample_weight", "class_weight", "shuffle"}:
        raise TypeError(f"`find_learning_rate` takes no {sorted(others)}.")
    rates = np.geomspace(min_rate, max_rate, check_int("steps", steps, minimum=2))
    with contextlib.ExitStack() as undo:
        sweeper = _Sweeper(rates, verbose, undo)
        undo.callback(_undo_for_outside(model, x))
        undo.callback(_keras.keep_loss_unbuilt(model))
        epochs = 2**31 - 1
        model.fit(x, y, batch_size, epochs, verbose=0, callbacks=[sweeper], **fit_arguments)
    sweep = sweeper.sweep
    if verbose:
        _keras.print_message(f"\n{sweep}" if len(sweep.rates) < steps else str(sweep))
    if sweep.suggestion is None:
        warn(f"The loss did not fall in this sweep, so no rate is suggested. It had {sweep}.")
    return sweep


class _Rising(keras.optimizers.schedules.LearningRateSchedule):
    """The sweep's schedule. It follows the optimizer's count, so it rises only with updates."""

    def __init__(self, optimizer: keras.Optimizer, rates: np.ndarray) -> None:
        self._rates, self._first = rates.astype("float32"), _updates_of(optimizer)
        self._batches_per_update = optimizer.gradient_accumulation_steps or 1

    def __call__(self, batches: Any) -> Any:
        index = ops.cast(batches, "int32") // self._batches_per_update - self._first
        return ops.take(
            ops.convert_to_tensor(self._rates), ops.minimum(index, len(self._rates) - 1)
        )


class _Sweeper(FitCallback):
    def __init__(self, rates: np.ndarray, verbose: int, undo: contextlib.ExitStack) -> None:
        super().__init__()
        self.sweep = RateSweep([], [])
        self._rates, self._undo = rates, undo
        self._bar = keras.utils.Progbar(
            len(rates), verbose=verbose, stateful_metrics=["rate", "loss"]
        )
        self._updates, self._is_first_pass = 0, True
        self._losses: list[float] = []

    def _kerasx_prepare(self) -> None:
        model, running = self._fit.model, self._fit.running
        if running and keras.backend.backend() == "tensorflow" and not _keras.is_fully_built(model):
            _executions.build_on_tensorflow(model, running.training)
        _optimizers.separate_averages(model)
        self._undo.callback(_undo_for_variables(model))
        for each in leaves(model.optimizer):
            self._undo.callback(_keras.with_schedule(each, _Rising(each, self._rates)))
        self._optimizer = leaves(model.optimizer)[0]
        self._first = _updates_of(self._optimizer)
        if _IS_TRACED:
            _optimizers.retrace(model)

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self.model.reset_metrics()  # Without a reset, the logs would have the epoch's mean.

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        model, loss, sweep = self.model, float((logs or {})["loss"]), self.sweep
        before, self._updates = self._updates, _updates_of(self._optimizer) - self._first
        self._losses.append(loss)
        patience = _MOST_OVERFLOWS * (self._optimizer.gradient_accumulation_steps or 1)
        if not math.isfinite(loss) or len(self._losses) > patience:
            model.stop_training = True
        elif self._updates > before:
            done = min(self._updates, len(self._rates))
            sweep.rates.append(float(self._rates[done - 1]))
            sweep.losses.append(float(np.mean(self._losses)))
            self._losses = []
            self._bar.update(done, [("rate", sweep.rates[-1]), ("loss", sweep.losses[-1])])
            model.stop_training = done == len(self._rates) or _has_diverged(sweep.smoothed)

    def _kerasx_batches_end(self) -> None:
        running = self._fit.running
        if self._is_first_pass and self.sweep.rates:
            self._is_first_pass = False
            self.sweep = dataclasses.replace(self.sweep, pass_length=len(self.sweep.rates))
        # Once a generator is used up, Keras would serve its first batches again and again.
        if not self._fit.clock.batch or (running and running.training.is_generator):
            self._fit.model.stop_training = True


def _has_diverged(smoothed: list[float]) -> bool:
    lowest, last = min(smoothed[_SETTLED // 2 :], default=math.inf), smoothed[-1]
    is_far_up = last - lowest > (_DIVERGED - 1) * abs(lowest) and last > smoothed[0]
    return len(smoothed) > _SETTLED and is_far_up


def _updates_of(optimizer: keras.Optimizer) -> int:
    return int(ops.convert_to_numpy(optimizer.iterations))


def _undo_for_variables(model: keras.Model) -> Callable[[], None]:
    layers = _places.layer_places(model)
    slots = (v for each in _places.optimizer_places(layers).values() for v in each.variables)
    variables = [*_places.variable_places(layers).values(), *slots, *model.metrics_variables]
    copies = [(each, np.array(_arrays.view(each))) for each in variables]

    def undo() -> None:
        _keras.sync_state(model)
        for variable, values in copies:
            variable.assign(values)

    return undo


def _undo_for_outside(model: keras.Model, x: Any) -> Callable[[], None]:
    """Returns the undo for what `fit` changes before its callbacks begin, or outside variables."""
    generators, clock = _generators.capture(), dataclasses.replace(clock_of(model))
    attributes = {name: getattr(model, name, None) for name in _SET_BY_FIT}
    optimizers = _places.optimizer_places(_places.layer_places(model)).values()
    unbuilt = [each for each in optimizers if not each.built]
    position = x.position if isinstance(x, Feed) else None

    def undo() -> None:
        for each in (each for each in unbuilt if each.built):
            _keras.unbuild_optimizer(each)
        model.train_function = None
        if _IS_TRACED:
            _optimizers.retrace(model)
        for name, value in attributes.items():
            setattr(model, name, value)
        clock_of(model).move_to(clock)
        _generators.restore(generators)
        if position:
            x.go_to(*position)

    return undo
