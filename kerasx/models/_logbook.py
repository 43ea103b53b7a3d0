"""Turns what steps return into logs for the epoch."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import keras
from keras import ops

from kerasx import _keras
from kerasx._messages import warn
from kerasx._model._named_optimizers import members_of
from kerasx.models import _backend
from kerasx.models._step import Reading, Step, add_up, log_name, regularizers, scalar

_STEPS = "steps_in_epoch"


class Readings(keras.Metric):
    """Logs that come in one vector. A metric for each would slow PyTorch down."""

    def __init__(self, names: list[str], name: str) -> None:
        super().__init__(name=name)
        self.names = tuple(names)
        self.totals = self.add_variable((len(names),), "zeros", name="totals")
        self.count = self.add_variable((), "zeros", name="count")

    def update_state(self, reading: Reading) -> None:
        if reading.is_latest:
            self.totals.assign(reading.values)
            self.count.assign(1.0)
        elif reading.values is not None:
            self.totals.assign_add(reading.values * reading.weight)
            self.count.assign_add(reading.weight)

    def result(self) -> dict[str, Any]:
        means = self.totals.value / ops.maximum(self.count.value, 1.0)
        return dict(zip(self.names, ops.unstack(means), strict=True))


class Logbook:
    """The logs of training, or of testing. Each has its own means, so that JAX's state is fixed."""

    def __init__(self) -> None:
        self.trackers: dict[str, keras.Metric] = {}
        self.directions = _keras.LowerIsBetter([])
        self.names: list[str] = []
        self.term_names: set[str] = set()
        self.has_compiled_metrics = False
        self._means: list[str] = []
        self._hidden: list[str] = []  # These trackers aren't logged under their own names.
        # Each warning goes by the name of the tracker that counts its cause.
        self._warnings: dict[str, str] = {}

    def plan(self, step: Step, logs: Mapping[str, Any], metric_names: Collection[str]) -> None:
        """Makes the trackers that a rehearsal has shown a need for."""
        results = step.metric_results or {}
        self.has_compiled_metrics = step.metric_results is not None
        self.term_names = step.term_names
        self._means = sorted(set(logs) - set(results) - set(metric_names) - {"loss"})
        wanted: dict[str, Any] = dict.fromkeys(self._means, keras.metrics.Mean)
        for update in step.updates:
            wanted[log_name(update.optimizer, "gradient_norm")] = keras.metrics.Mean
            optimizer = members_of(step.model.optimizer)[update.optimizer]
            if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
                wanted[log_name(update.optimizer, "skipped_steps")] = keras.metrics.Sum
                wanted[log_name(update.optimizer, "loss_scale")] = keras.metrics.Mean
        self._warnings = {f"warning_{n}": message for n, message in enumerate(step.warnings)}
        wanted.update(dict.fromkeys(self._warnings, keras.metrics.Sum))
        readings = {_key(each): each.names for each in step.readings}
        wanted.update({key: functools.partial(Readings, names) for key, names in readings.items()})
        if step.training and step.options.diagnostics_every > 1:
            wanted[_STEPS] = keras.metrics.Sum
        self._hidden = [*self._warnings, *readings, _STEPS]
        self.trackers = {n: self.trackers.get(n) or kind(name=n) for n, kind in wanted.items()}
        losses = [n for n in self._means if n in step.term_names or n.endswith("_loss")]
        self.directions = _keras.LowerIsBetter([self.trackers[name] for name in losses])
        self.names = [*results, *logs, *(n for n in wanted if n not in self._hidden)]
        self.names += [name for names in readings.values() for name in names]

    def is_turn_of(self, every: int) -> Any:
        """Whether the next step is the epoch's first, or a multiple of `every` steps after that."""
        steps = ops.copy(self.trackers[_STEPS].result())
        if _backend.replicas() > 1:
            steps = _backend.sum_over_replicas([steps])[0] / _backend.replicas()
        return ops.cast(steps, "int32") % every == 0

    def record(
        self, step: Step, logs: Mapping[str, Any], loss_tracker: keras.Metric, batch_size: Any
    ) -> dict[str, Any]:
        if unplanned := set(logs) - set(self.names):
            raise ValueError(f"A step must always return the same names, but {unplanned} are new.")
        if _backend.replicas() > 1:  # A replica that got no rows has means that are NaN.
            logs = {name: ops.where(batch_size > 0, value, 0) for name, value in logs.items()}
        results = {**(step.metric_results or {}), **logs}
        if "loss" in logs:
            loss_tracker.update_state(logs["loss"], batch_size)
            results["loss"] = loss_tracker.result()
        for name in self._means:
            self.trackers[name].update_state(logs[name], batch_size)
        for update in step.updates:
            norm = ops.where(update.is_finite, update.norm, 0)
            is_finite = ops.cast(update.is_finite, "float32")
            self.trackers[log_name(update.optimizer, "gradient_norm")].update_state(norm, is_finite)
            if skipped := self.trackers.get(log_name(update.optimizer, "skipped_steps")):
                skipped.update_state((1 - is_finite) / _backend.replicas())
                scale = self.trackers[log_name(update.optimizer, "loss_scale")]
                scale.reset_state()  # The log is the scale's last value, and not its mean.
                scale.update_state(
                    members_of(step.model.optimizer)[update.optimizer].scale_loss(1.0)
                )
        for name, message in self._warnings.items():
            self.trackers[name].update_state(ops.cast(step.warnings.get(message, 0), "float32"))
        if _STEPS in self.trackers:
            self.trackers[_STEPS].update_state(1.0)
        for reading in step.readings:
            self.trackers[_key(reading)].update_state(reading)
            results.update(self.trackers[_key(reading)].result())
        logged = (name for name in self.trackers if name not in self._hidden)
        return {**results, **{name: self.trackers[name].result() for name in logged}}

    def warn_of(self, results: Mapping[str, Any]) -> None:
        """Gives the warnings that the batches have called for, as a compiled step can't."""
        for name, message in self._warnings.items():
            if results.get(name):
                warn(message)


def logs_of(step: Step, returned: Any, training_terms: Collection[str]) -> dict[str, Any]:
    """Checks what a step has returned, and settles its `loss`."""
    if not isinstance(returned, Mapping):
        returned = {} if returned is None else {"loss": returned}
    method = "train_step" if step.training else "test_step"
    results = step.metric_results or {}
    logs = {
        name: ops.stop_gradient(scalar(f"`{method}` must return scalars, but {name!r}", value))
        for name, value in returned.items()
        if value is not results.get(name)
    }
    if step.losses or (step.applied_losses and "loss" not in logs):
        logs["loss"] = ops.stop_gradient(add_up([*step.losses, *step.applied_losses]))
    elif "loss" not in logs and training_terms and set(training_terms) <= set(logs):
        terms = [logs[name] for name in sorted(training_terms)]
        logs["loss"] = add_up(terms + regularizers(step.model.trainable_variables))
    return logs


def _key(reading: Reading) -> str:
    return "_and_".join(reading.names).replace("/", "_")
