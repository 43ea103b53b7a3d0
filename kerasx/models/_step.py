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
from kerasx.models import _backend, _conflicts, _term_gradients
from kerasx.models._term_gradients import GradientOptions, gradient_from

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
class Reading:
    """Several logs in one vector. A rehearsal may give only their names."""

    names: list[str]
    values: Any = None
    weight: Any = 1.0  # The values count with this weight in their means over the epoch.
    is_latest: bool = False  # If this is set, the last values are logged in place of their means.


@dataclasses.dataclass
class Step:
    model: keras.Model
    added_losses: AddedLosses
    training: bool = True
    # A rehearsal takes no gradients and applies none. It shows which variables and logs there are.
    is_rehearsal: bool = False
    options: GradientOptions = dataclasses.field(default_factory=GradientOptions)
    # With `diagnostics_every`, this says whether the terms are measured in this step.
    is_diagnosed: Any = None
    # With several replicas, this is the share of the batch's rows that this one has.
    share: Any = None

    losses: list[Any] = dataclasses.field(default_factory=list)
    # These losses gave gradients that the step applied itself. A `loss` that the step returns is
    # logged in their place.
    applied_losses: list[Any] = dataclasses.field(default_factory=list)
    term_names: set[str] = dataclasses.field(default_factory=set)
    targets: dict[OptimizerName, list[keras.Variable]] = dataclasses.field(default_factory=dict)
    updates: list[Update] = dataclasses.field(default_factory=list)
    readings: list[Reading] = dataclasses.field(default_factory=list)
    has_several_terms: bool = False
    metric_results: dict[str, Any] | None = None
    has_stale_results: bool = False
    # Each warning that depends on the data has a flag that says whether this batch calls for it.
    warnings: dict[str, Any] = dataclasses.field(default_factory=dict)
    # For each optimizer's last gradients, these hold their loss until they are applied, and whether
    # they are finite.
    _unapplied: dict[OptimizerName, Any] = dataclasses.field(default_factory=dict)
    _is_finite: dict[OptimizerName, Any] = dataclasses.field(default_factory=dict)
    # The next values of float8's scales, by their `id`. They come as gradients, but are none.
    _next_scales: dict[int, Any] = dataclasses.field(default_factory=dict)

    def evaluate(self, loss_fn: LossFn, variables: Variables, has_aux: bool) -> tuple[Any, Any]:
        """Returns the total, with regularizers and `add_loss` terms, and `loss_fn`'s result."""
        terms, others, result = self._parts(loss_fn, variables, has_aux)
        return add_up([*terms.values(), *others]), result

    def _parts(
        self, loss_fn: LossFn, variables: Variables, has_aux: bool
    ) -> tuple[dict[str, Any], list[Any], Any]:
        """Returns the named terms, the other parts of the total, and `loss_fn`'s result."""
        results = self.metric_results
        with self.added_losses.collecting(self.model) as added:
            result = loss_fn()
        # On JAX, metrics that `loss_fn` has read belong to the trace of the gradient.
        self.has_stale_results |= self.metric_results is not results
        if has_aux and not (isinstance(result, tuple) and len(result) == 2):
            raise ValueError(
                "With `has_aux=True`, `loss_fn` must return `(loss, aux)`. "
                f"Received: {type(result).__name__}"
            )
        terms = result[0] if has_aux else result
        is_named = isinstance(terms, Mapping)
        given = terms if is_named else {"its result": terms}
        named = {n: scalar(f"`loss_fn` must return scalars, but {n}", t) for n, t in given.items()}
        others = [ops.sum(widened(each)) for each in added] + regularizers(variables)
        if not (named or others):
            raise ValueError(
                "There is no loss: `loss_fn` returned no terms, and no layer added any."
            )
        if not is_named:
            return {}, [*named.values(), *others], result
        self.term_names.update(named)
        self.has_several_terms |= len(named) > 1
        return named, others, result

    def scaled_gradients(
        self,
        loss_fn: LossFn,
        variables: Variables,
        name: OptimizerName,
        optimizer: keras.Optimizer,
        has_aux: bool,
    ) -> tuple[Any, Any, list[Any]]:
        """Returns the total, `loss_fn`'s result, and this replica's share of scaled gradients."""
        names: list[str] = []
        has_scales = any(map(_is_scale, variables))

        def scaled(loss: Any) -> Any:
            share = loss if self.share is None else loss * ops.cast(self.share, loss.dtype)
            return optimizer.scale_loss(share)

        def objective() -> tuple[Any, Any]:
            total, result = self.evaluate(loss_fn, variables, has_aux)
            return scaled(total), (total, result)

        def objectives() -> tuple[list[Any], Any]:
            """The terms, what is differentiated as a whole, and the total for float8's scales."""
            terms, others, result = self._parts(loss_fn, variables, has_aux)
            names[:], total = terms, add_up([*terms.values(), *others])
            is_aggregated = self.options.aggregation != "sum" and len(terms) > 1
            whole = ([add_up(others)] if others else []) if is_aggregated else [total]
            for_scales = [total] if has_scales else []
            return list(map(scaled, [*terms.values(), *whole, *for_scales])), (total, result)

        if self.is_rehearsal or not variables:
            _, (total, result) = objectives()
            self._log_terms(name, names)
            return total, result, [None] * len(variables)
        if self.options.needs_terms:
            stacks_of, count, (total, result) = _backend.linearize(objectives, variables)
            if has_scales:
                count -= 1
                rows = stacks_of(range(count, count + 1))
                self._set_scales_aside(list(map(gradient_from, rows, variables)), variables)
            gradients = self._by_term(stacks_of, names, count, variables, name, optimizer)
        else:
            gradients, (total, result) = _backend.differentiate(objective, variables)
            self._set_scales_aside(gradients, variables)
        gradients = _without_scales(gradients, variables)
        if all(gradient is None for gradient in gradients):
            raise ValueError(
                "The loss depends on none of `variables`. The model must run inside `loss_fn`."
            )
        return total, result, gradients

    def _set_scales_aside(self, gradients: list[Any], variables: Variables) -> None:
        pairs = zip(gradients, variables, strict=True)
        self._next_scales |= {id(n): each for each, n in pairs if _is_scale(n) and each is not None}

    def _by_term(
        self,
        stacks_of: Callable[[range], list[Any]],
        terms: list[str],
        count: int,
        variables: Variables,
        name: OptimizerName,
        optimizer: keras.Optimizer,
    ) -> list[Any]:
        """Logs the terms' gradients and aggregates them. `stacks_of` differentiates objectives."""
        own, scale = range(len(terms)), _scale(optimizer)
        gradients = [None] * len(variables)

        def own_stacks() -> list[Any]:
            return _without_scales(stacks_of(own), variables)

        if count > len(terms):
            rows = stacks_of(range(len(terms), count))
            gradients = list(map(gradient_from, rows, variables))
        if not terms:
            return gradients
        if self.options.aggregation == "sum" or len(terms) == 1:
            if self.options.logs_terms:
                self._diagnose(name, terms, own_stacks, scale)
            return gradients
        stacks = _term_gradients.over_replicas(own_stacks())
        gram = _term_gradients.gram_matrix(stacks, len(terms), scale)
        norms, cosines = _conflicts.norms_and_cosines(gram)
        self._log_terms(name, terms, gram)
        step = getattr(optimizer, "inner_optimizer", optimizer).iterations
        factors = _conflicts.term_factors(self.options.aggregation, norms, cosines, step)
        # The replicas' gradients are summed later.
        factors = factors[None, :] / _backend.replicas()
        for index, (stack, variable) in enumerate(zip(stacks, variables, strict=True)):
            if stack is not None:
                found = gradient_from(factors @ stack, variable)
                gradients[index] = found if gradients[index] is None else gradients[index] + found
        return gradients

    def _diagnose(
        self, name: OptimizerName, terms: list[str], stacks: Callable[[], list[Any]], scale: Any
    ) -> None:
        count = len(terms)

        def gram() -> Any:
            return _term_gradients.gram_matrix(
                _term_gradients.over_replicas(stacks()), count, scale
            )

        if self.is_diagnosed is None or not _backend.can_branch():
            return self._log_terms(name, terms, gram())
        found = ops.cond(self.is_diagnosed, gram, lambda: ops.zeros((count, count), "float32"))
        self._log_terms(name, terms, found)

    def _log_terms(self, name: OptimizerName, terms: list[str], gram: Any = None) -> None:
        if not (self.options.logs_terms and terms):
            return
        reading = Reading([log_name(name, each) for each in _term_gradients.log_names(terms)])
        if gram is not None:
            reading.values = _term_gradients.log_values(*_conflicts.norms_and_cosines(gram))
            counts = ops.all(ops.isfinite(gram))
            counts = counts if self.is_diagnosed is None else counts & self.is_diagnosed
            reading.weight = ops.cast(counts, "float32")
        self.readings.append(reading)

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
            # Zeros keep a two-pass method from carrying NaN into its second pass's batch
            # statistics.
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
        scales = list(filter(_is_scale, variables))
        gradients = [n for n, each in zip(gradients, variables, strict=True) if not _is_scale(each)]
        variables = [each for each in variables if not _is_scale(each)]
        if is_scaled or self.options.diagnostics:
            is_finite = _all_finite(gradients, is_finite)
        if self.options.diagnostics:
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
        self.apply_scaled([*gradients, *[None] * len(scales)], variables + scales, name, optimizer)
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
            pairs = zip(gradients, variables, strict=True)
            given = [self._next_scales.pop(id(n), n.value) if _is_scale(n) else g for g, n in pairs]
            _backend.apply(optimizer, given, variables)


def scalar(complaint: str, value: Any) -> Any:
    """Checks that a value is a scalar, and returns it with at least 32 bits."""
    is_number = isinstance(value, int | float) or hasattr(value, "shape")
    if not is_number or tuple(getattr(value, "shape", ())) != ():
        found = f"has shape {tuple(value.shape)}" if is_number else f"is a {type(value).__name__}"
        raise ValueError(f"{complaint} {found}. Take a mean, as `ops.mean` or `mean_loss` does.")
    return widened(value)


def log_name(optimizer: OptimizerName, log: str) -> str:
    return f"{optimizer}_{log}" if optimizer else log


def rows_of(data: Any) -> Any:
    return ops.shape(next(leaf for leaf in keras.tree.flatten(data) if leaf is not None))[0]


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


def _is_scale(variable: keras.Variable) -> bool:
    return getattr(variable, "overwrite_with_gradient", False)


def _without_scales(gradients: Sequence[Any], variables: Variables) -> list[Any]:
    return [None if _is_scale(n) else each for each, n in zip(gradients, variables, strict=True)]


def _scale(optimizer: keras.Optimizer) -> Any:
    is_dynamic = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.scale_loss(1.0) if is_dynamic or optimizer.loss_scale_factor else None


def _all_finite(gradients: Sequence[Any], earlier: Any) -> Any:
    flags = [ops.all(ops.isfinite(each)) for each in gradients if each is not None]
    return ops.all(ops.stack([*flags, ops.convert_to_tensor(True) if earlier is None else earlier]))


def _each(function: Callable[[Any], Any], gradients: Sequence[Any]) -> list[Any]:
    return [None if each is None else function(each) for each in gradients]
