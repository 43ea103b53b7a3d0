"""A weighted sum of losses."""

import contextlib
import dataclasses
import math
import numbers
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from kerasx import _keras
from kerasx._fit._callback import FitCallback
from kerasx._messages import check_choice
from kerasx.losses import _balancing, _terms
from kerasx.losses._live import Live

Weight: TypeAlias = float | LearningRateSchedule


@dataclasses.dataclass
class Call:
    """The terms of one call by name, and a vector of them as they enter the sum."""

    terms: dict[str, Any]
    weighted: Any


@dataclasses.dataclass
class Drive:
    """What a model lends to a `Combined` for a while, and the calls meanwhile."""

    step: Any = None
    is_supervised: bool = False
    log_variances: Any = None
    balance: Any = None  # This variable holds the state that `_balancing` works on.
    # This function takes a training batch's terms, and returns their factors.
    rebalance: Callable[[Any], Any] | None = None
    calls: list[Call] = dataclasses.field(default_factory=list)


@keras.saving.register_keras_serializable("kerasx")
class Combined(keras.Loss):
    """The weighted sum of several losses, in float32, with weights that can change during `fit`.

    In a plain model it is a loss for one output. In `Supervised`, each term gets the whole
    structure of labels and predictions.

    Examples:
        >>> combined = kerasx.losses.Combined(["mse", "mae"], weights=[1.0, 0.5])
        >>> float(combined(np.zeros((1, 1)), np.full((1, 1), 2.0)))
        5.0
        >>> combined.set_weights({"mae": 0.0})
        >>> combined.get_weights()
        {'mse': 1.0, 'mae': 0.0}

    Args:
        losses: A list of `Loss` objects, functions and names, or a dict of them by name.
        weights: A list with a weight for each, or a dict by name; 1 by default. A weight is a
            number, or a Keras schedule of the step. A schedule needs `Supervised`, or this loss's
            `callback()` in `fit`.
        weighting: A factor on each weight that changes by itself. It needs `Supervised`.
            `"uncertainty"` learns a log variance `s` for each term, which then counts as
            `weight * (exp(-s) * term + s)` (Kendall et al. 2018). `"normalized"` divides each term
            by its running mean. `"dwa"` favours the terms that fell least in the last epoch (Liu
            et al. 2019). These two apply to training only, so that `val_loss` stays comparable.
        name: The loss's name.
    """

    def __init__(
        self,
        losses: Sequence[Any] | Mapping[str, Any],
        weights: Sequence[Weight] | Mapping[str, Weight] | None = None,
        weighting: str | None = None,
        *,
        name: str = "combined",
    ) -> None:
        super().__init__(name=name)
        check_choice("weighting", weighting, (None, "uncertainty", *_balancing.METHODS))
        self.weighting = weighting
        self.losses = _name_losses(losses)
        self.names = list(self.losses)
        given = {
            **dict.fromkeys(self.names, 1.0),
            **self._by_name({} if weights is None else weights, schedules=True),
        }
        self._schedules = {n: w for n, w in given.items() if isinstance(w, LearningRateSchedule)}
        # NaN stands for "as scheduled", so that a number can replace a schedule with no new trace.
        self._first = {n: math.nan if n in self._schedules else w for n, w in given.items()}
        self._fixed = Live(np.array(list(self._first.values()), "float32"))
        self._step = Live(np.zeros((), "int32"))
        self._has_callback = False
        # Drives go by thread, as TensorFlow's replicas take turns within a loss that spans them.
        self._drives: dict[int, Drive] = {}

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        drive = self._drive
        if self.weighting and not drive.is_supervised:
            raise ValueError(
                f"`weighting={self.weighting!r}` keeps variables in the model, so the "
                "`Combined` must be in the `loss` of a `kerasx.models.Supervised`."
            )
        divided = self.terms(y_true, y_pred, sample_weight)
        terms = {name: _keras.undivided(value) for name, value in divided.items()}
        weighted = self._weighted(list(terms.values()), drive.log_variances, drive.rebalance)
        drive.calls.append(Call(terms, weighted))
        return _keras.divided(ops.sum(weighted))

    def terms(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> dict[str, Any]:
        """Each term's value by name, before its weight. `sample_weight` may be a dict by name."""
        if not (isinstance(sample_weight, Mapping) and set(sample_weight) == set(self.names)):
            sample_weight = dict.fromkeys(self.names, sample_weight)
        return {
            name: _terms.evaluate(name, loss, y_true, y_pred, sample_weight[name])
            for name, loss in self.losses.items()
        }

    def total(self, terms: Sequence[Any], log_variances: Any = None) -> Any:
        """The weighted sum of the values that `terms` gave."""
        return ops.sum(self._weighted(terms, log_variances))

    def _weighted(
        self,
        terms: Sequence[Any],
        log_variances: Any,
        rebalance: Callable[[Any], Any] | None = None,
    ) -> Any:
        is_driven = self._has_callback or self._drive.step is not None
        if self.has_schedules and not (is_driven or _keras.is_inferring_shapes()):
            raise ValueError(
                f"The weights of {list(self._schedules)} are schedules, which need the step: pass "
                "`combined.callback()` to `fit` or `evaluate`, or use `kerasx.models.Supervised`."
            )
        values = ops.stack(list(terms))
        if log_variances is not None:
            values = ops.exp(-log_variances) * values + log_variances
        if rebalance:
            values = values * ops.cast(rebalance(values), values.dtype)
        return values * ops.cast(self._weights(), values.dtype)

    def driven_weights(self) -> Any:
        """Within `driven_by`: a vector of the weights, times the factors of `weighting`."""
        weights, drive = self._weights(), self._drive
        if drive.log_variances is not None:
            return weights * ops.exp(-drive.log_variances)
        return weights if drive.balance is None else weights * drive.balance.value[0]

    def metrics(self) -> list[keras.Metric]:
        """For a plain model's `compile`: they log each term, before its weight, as `<name>_loss`.

        Pass them as `metrics`, or as `weighted_metrics` if there are sample weights.
        """
        return [_terms.TermMean(loss, name=f"{name}_loss") for name, loss in self.losses.items()]

    def callback(self) -> keras.callbacks.Callback:
        """For a plain model's `fit`: it tells scheduled weights the step."""
        return _StepTeller(self)

    def get_weights(self) -> dict[str, float]:
        """Each term's weight now. Under `Supervised`, its `term_weights` knows the step."""
        return dict(zip(self.names, ops.convert_to_numpy(self._weights()).tolist(), strict=True))

    def set_weights(self, weights: Sequence[float] | Mapping[str, float]) -> None:
        """Sets some or all weights, from the next batch on. A number replaces a schedule."""
        changed = {**self._numbers(), **self._by_name(weights, schedules=False)}
        self._fixed.write(np.array(list(changed.values()), "float32"))

    def _kerasx_settings(self) -> dict[str, Any]:
        weights = {
            n: self._schedules[n] if math.isnan(w) else w for n, w in self._numbers().items()
        }
        return {"losses": self.losses, "weights": weights, "weighting": self.weighting}

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self._numbers(), "first": self._first, "step": int(self._step.value)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A weight that the script has edited stays the script's. NaN is equal only as text.
        unedited = (n for n, w in state["first"].items() if str(w) == str(self._first.get(n)))
        saved = {name: state["weights"][name] for name in unedited}
        merged = [saved.get(name, weight) for name, weight in self._numbers().items()]
        self._fixed.write(np.array(merged, "float32"))
        self._step.write(np.array(state["step"], "int32"))

    @property
    def has_schedules(self) -> bool:
        return bool(self._schedules)

    def at_step(self, step: Any) -> contextlib.AbstractContextManager[None]:
        """Has the schedules read this tensor or variable for a while."""
        return self.driven_by(Drive(step))

    @contextlib.contextmanager
    def driven_by(self, drive: Drive) -> Iterator[None]:
        """For a model that keeps the step and the learned weights, and logs the terms."""
        self._drives[threading.get_ident()] = drive
        try:
            yield
        finally:
            self._drives.pop(threading.get_ident(), None)

    def get_config(self) -> dict[str, Any]:
        # The config has lists, as Keras doesn't keep the order of a dict.
        weights = [self._schedules[n] if math.isnan(w) else w for n, w in self._numbers().items()]
        parts = {"losses": list(self.losses.values()), "weights": weights}
        own: dict[str, Any] = {"name": self.name, "names": self.names, "weighting": self.weighting}
        own["step"] = int(self._step.value)
        return {**keras.saving.serialize_keras_object(parts), **own}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Combined":
        config = keras.saving.deserialize_keras_object(config)
        losses = dict(zip(config.pop("names"), config.pop("losses"), strict=True))
        step = config.pop("step")
        combined = cls(losses, **config)
        combined._step.write(np.array(step, "int32"))
        return combined

    @property
    def _drive(self) -> Drive:
        return self._drives.get(threading.get_ident()) or Drive()

    def _numbers(self) -> dict[str, float]:
        return dict(zip(self.names, self._fixed.value.tolist(), strict=True))

    def _weights(self) -> Any:
        fixed = self._fixed.read()
        if not self._schedules:
            return fixed
        step = self._step.read() if self._drive.step is None else self._drive.step
        step = ops.convert_to_tensor(step)
        values = [self._schedules[n](step) if n in self._schedules else 0.0 for n in self.names]
        scheduled = ops.stack([ops.cast(ops.convert_to_tensor(v), "float32") for v in values])
        return ops.where(ops.isnan(fixed), scheduled, fixed)

    def _by_name(self, weights: Any, schedules: bool) -> dict[str, Any]:
        if not isinstance(weights, Mapping):
            if not isinstance(weights, list | tuple | np.ndarray) or len(weights) != len(
                self.names
            ):
                raise ValueError(
                    f"`weights` must have one entry for each of the {len(self.names)} losses "
                    f"{self.names}, or be a dict. Received: weights={weights!r}"
                )
            weights = dict(zip(self.names, weights, strict=True))
        checked = {}
        for name, weight in weights.items():
            if name not in self.losses:
                raise ValueError(f"`weights` has the unknown name {name!r}. Known: {self.names}")
            if getattr(weight, "shape", None) == ():
                weight = float(ops.convert_to_numpy(weight))
            is_number = isinstance(weight, numbers.Real) and math.isfinite(weight)
            if not (is_number or (schedules and isinstance(weight, LearningRateSchedule))):
                kinds = "a finite number or a Keras schedule" if schedules else "a finite number"
                raise ValueError(f"A weight must be {kinds}. Received: {name}={weight!r}")
            checked[name] = float(weight) if is_number else weight
        return checked


class _StepTeller(FitCallback):
    def __init__(self, combined: Combined) -> None:
        super().__init__()
        self._combined = combined

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self._combined._has_callback = True

    def _kerasx_shared(self) -> list[Any]:
        return [self._combined]

    def _kerasx_batch_begin(self) -> None:
        self._combined._step.write(np.array(self._fit.clock.step, "int32"))

    # Validation then has the weights of the next step, as it has in `Supervised`.
    def _kerasx_stepped(self) -> None:
        self._kerasx_batch_begin()


def _name_losses(losses: Any) -> dict[str, keras.Loss]:
    if not isinstance(losses, Mapping | list | tuple) or not losses:
        raise ValueError(
            f"`losses` must be a list or a dict of losses. Received: losses={losses!r}"
        )
    if isinstance(losses, Mapping):
        if not all(name and isinstance(name, str) for name in losses):
            raise ValueError(f"The keys of `losses` must be names. Received: {list(losses)}")
        return {name: _terms.as_loss(loss) for name, loss in losses.items()}
    objects = list(map(_terms.as_loss, losses))
    names = list(map(_terms.name_of, objects))
    if len(set(names)) < len(names):
        raise ValueError(
            "Each of `losses` needs a name of its own: give them `name=`, or pass a dict. "
            f"Received: {names}"
        )
    return dict(zip(names, objects, strict=True))
