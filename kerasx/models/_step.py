"""One training or test step: what it minimizes, and the arithmetic of loss scaling."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
from keras import ops

from kerasx._keras._added_losses import AddedLosses
from kerasx._model._arrays import widened
from kerasx.models import _backend

LossFn = Callable[[], Any]
Variables = Sequence[keras.Variable]
OptimizerName = str | None


@dataclasses.dataclass
class Update:
    """What the diagnostics say of one application of gradients."""

    optimizer: OptimizerName
    is_finite: Any
    norm: Any


@dataclasses.dataclass
class Step:
    model: keras.Model
    added_losses: AddedLosses
    training: bool = True
    # A rehearsal takes no gradients and applies none. It shows which variables and logs there are.
    is_rehearsal: bool = False
    wants_diagnostics: bool = False
    share: Any = None  # This replica's part of the batch's rows, if there are several replicas.

    losses: list[Any] = dataclasses.field(default_factory=list)
    # The losses behind gradients that the step applied itself. Its own `loss` log outranks them.
    applied_losses: list[Any] = dataclasses.field(default_factory=list)
    term_names: set[str] = dataclasses.field(default_factory=set)
    targets: dict[OptimizerName, list[keras.Variable]] = dataclasses.field(default_factory=dict)
    updates: list[Update] = dataclasses.field(default_factory=list)
    metric_results: dict[str, Any] | None = None
    has_stale_results: bool = False
    # Warnings that depend on the data, each with whether this batch calls for it.
    warnings: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Of each optimizer's last gradients: their loss until they are applied, and their soundness.
    _unapplied: dict[OptimizerName, Any] = dataclasses.field(default_factory=dict)
    _is_finite: dict[OptimizerName, Any] = dataclasses.field(default_factory=dict)

    def evaluate(self, loss_fn: LossFn, variables: Variables, has_aux: bool) -> tuple[Any, Any]:
        """Returns the total, with regularizers and `add_loss` terms, and `loss_fn`'s result."""
        results = self.metric_results
        with self.added_losses.collecting(self.model) as added:
            result = loss_fn()
        # On JAX, what was read in there belongs to the trace of the gradient.
        self.has_stale_results |= self.metric_results is not results
        if has_aux and not (isinstance(result, tuple) and len(result) == 2):
            raise ValueError(
                "With `has_aux=True`, `loss_fn` must return `(loss, aux)`. "
                f"Received: {type(result).__name__}"
            )
        terms = result[0] if has_aux else result
        if isinstance(terms, Mapping):
            self.term_names.update(terms)
        named = terms if isinstance(terms, Mapping) else {"its result": terms}
        parts = [scalar(f"`loss_fn` must return scalars, but {n}", t) for n, t in named.items()]
        parts += [ops.sum(widened(each)) for each in added] + regularizers(variables)
        if not parts:
            raise ValueError(
                "There is no loss: `loss_fn` returned no terms, and no layer added any."
            )
        return add_up(parts), result

    def scaled_gradients(
        self, loss_fn: LossFn, variables: Variables, optimizer: keras.Optimizer, has_aux: bool
    ) -> tuple[Any, Any, list[Any]]:
        """Returns the total, `loss_fn`'s result, and this replica's share of scaled gradients."""
        if self.is_rehearsal or not variables:
            total, result = self.evaluate(loss_fn, variables, has_aux)
            return total, result, [None] * len(variables)

        def objective() -> tuple[Any, Any]:
            total, result = self.evaluate(loss_fn, variables, has_aux)
            share = total if self.share is None else total * ops.cast(self.share, total.dtype)
            return optimizer.scale_loss(share), (total, result)

        gradients, (total, result) = _backend.differentiate(objective, variables)
        if all(gradient is None for gradient in gradients):
            raise ValueError(
                "The loss depends on none of `variables`. The model must run inside `loss_fn`."
            )
        return total, result, gradients

    def unscale(
        self, total: Any, gradients: list[Any], name: OptimizerName, optimizer: keras.Optimizer
    ) -> list[Any]:
        """The true gradients. After an overflow they are zero, and applying them is skipped."""
        gradients = _each(_backend.dense, gradients)
        if _backend.replicas() > 1 and not self.is_rehearsal:
            gradients = _backend.sum_over_replicas(gradients)
        is_finite = None
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            earlier = self._is_finite[name] if name in self._unapplied else None
            is_finite = _all_finite(gradients, earlier)
            # Or a two-pass method would carry NaN into its second pass's batch statistics.
            gradients = _each(lambda each: ops.where(is_finite, each, 0), gradients)
        self._unapplied[name], self._is_finite[name] = total, is_finite
        scale = _scale(optimizer)
        return (
            gradients if scale is None else _each(lambda g: g / ops.cast(scale, g.dtype), gradients)
        )

    def apply(
        self,
        gradients: list[Any],
        variables: Variables,
        name: OptimizerName,
        optimizer: keras.Optimizer,
        transform: Callable[[list[Any], list[keras.Variable]], Sequence[Any]] | None,
    ) -> Any:
        """Applies true gradients. Returns the loss that they came from, if that is known."""
        total, is_finite = self._unapplied.pop(name, None), self._is_finite.get(name)
        is_scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        if is_scaled or self.wants_diagnostics:
            is_finite = _all_finite(gradients, is_finite)
        if self.wants_diagnostics:
            squares = [ops.sum(ops.square(widened(each))) for each in gradients if each is not None]
            self.updates.append(Update(name, is_finite, ops.sqrt(add_up(squares or [0.0]))))
        if transform and variables:
            gradients = transform(zero_filled(gradients, variables), list(variables))  # type: ignore[assignment]
            check_count("`transform_gradients` must return", gradients, variables)
        if (scale := _scale(optimizer)) is not None:
            gradients = _each(lambda each: each * ops.cast(scale, each.dtype), gradients)
        if is_scaled:
            # The optimizer skips the update and lowers its scale when it sees NaN.
            gradients = _each(lambda each: ops.where(is_finite, each, float("nan")), gradients)
        self.apply_scaled(gradients, variables, name, optimizer)
        return total

    def apply_scaled(
        self,
        gradients: Sequence[Any],
        variables: Variables,
        name: OptimizerName,
        optimizer: keras.Optimizer,
    ) -> None:
        if self.is_rehearsal:
            self.targets.setdefault(name, []).extend(variables)
        elif variables:
            _backend.apply(optimizer, gradients, variables)


def scalar(complaint: str, value: Any) -> Any:
    """As a tensor of at least 32 bits."""
    is_number = isinstance(value, int | float) or hasattr(value, "shape")
    if not is_number or tuple(getattr(value, "shape", ())) != ():
        found = f"has shape {tuple(value.shape)}" if is_number else f"is a {type(value).__name__}"
        raise ValueError(f"{complaint} {found}. Take a mean, as `ops.mean` or `mean_loss` does.")
    return widened(value)


def regularizers(variables: Variables) -> list[Any]:
    regularized = (each for each in variables if each.regularizer is not None)
    return [ops.sum(widened(each.regularizer(each))) for each in regularized]


def add_up(parts: Sequence[Any]) -> Any:
    return functools.reduce(operator.add, parts)


def zero_filled(gradients: Sequence[Any], variables: Variables) -> list[Any]:
    """JAX gives zeros for a variable that the loss doesn't depend on, and the others None."""
    pairs = zip(gradients, variables, strict=True)
    return [ops.zeros(v.shape, v.dtype) if each is None else each for each, v in pairs]


def check_count(complaint: str, gradients: Any, variables: Variables) -> None:
    if not isinstance(gradients, list | tuple) or len(gradients) != len(variables):
        found = len(gradients) if isinstance(gradients, list | tuple) else type(gradients).__name__
        raise ValueError(
            f"{complaint} a list with a gradient for each of the {len(variables)} variables. "
            f"Received: {found}"
        )


def _scale(optimizer: keras.Optimizer) -> Any:
    is_dynamic = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.scale_loss(1.0) if is_dynamic or optimizer.loss_scale_factor else None


def _all_finite(gradients: Sequence[Any], earlier: Any) -> Any:
    flags = [ops.all(ops.isfinite(each)) for each in gradients if each is not None]
    return ops.all(ops.stack([*flags, ops.convert_to_tensor(True) if earlier is None else earlier]))


def _each(function: Callable[[Any], Any], gradients: Sequence[Any]) -> list[Any]:
    return [None if each is None else function(each) for each in gradients]
