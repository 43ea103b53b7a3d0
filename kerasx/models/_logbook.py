"""Turns what steps return into logs for the epoch."""

from collections.abc import Collection, Mapping
from typing import Any

import keras
from keras import ops

from kerasx import _keras
from kerasx._messages import warn
from kerasx._model._named_optimizers import members_of
from kerasx.models import _backend
from kerasx.models._step import OptimizerName, Step, add_up, regularizers, scalar


class Logbook:
    """The logs of training, or of testing. Each has its own means, so that JAX's state is fixed."""

    def __init__(self) -> None:
        self.trackers: dict[str, keras.Metric] = {}
        self.directions = _keras.LowerIsBetter([])
        self.names: list[str] = []
        self.term_names: set[str] = set()
        self.has_compiled_metrics = False
        self._means: list[str] = []
        self._warnings: dict[str, str] = {}  # By the name of the tracker that counts their cause.

    def plan(self, step: Step, logs: Mapping[str, Any], metric_names: Collection[str]) -> None:
        """Makes the trackers that a rehearsal has shown a need for."""
        results = step.metric_results or {}
        self.has_compiled_metrics = step.metric_results is not None
        self.term_names = step.term_names
        self._means = sorted(set(logs) - set(results) - set(metric_names) - {"loss"})
        wanted: dict[str, Any] = dict.fromkeys(self._means, keras.metrics.Mean)
        for update in step.updates:
            wanted[_named(update.optimizer, "gradient_norm")] = keras.metrics.Mean
            optimizer = members_of(step.model.optimizer)[update.optimizer]
            if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
                wanted[_named(update.optimizer, "skipped_steps")] = keras.metrics.Sum
                wanted[_named(update.optimizer, "loss_scale")] = keras.metrics.Mean
        self._warnings = {f"warning_{n}": message for n, message in enumerate(step.warnings)}
        wanted.update(dict.fromkeys(self._warnings, keras.metrics.Sum))
        self.trackers = {n: self.trackers.get(n) or kind(name=n) for n, kind in wanted.items()}
        losses = [n for n in self._means if n in step.term_names or n.endswith("_loss")]
        self.directions = _keras.LowerIsBetter([self.trackers[name] for name in losses])
        self.names = [*results, *logs, *(n for n in wanted if n not in self._warnings)]

    def record(
        self, step: Step, logs: Mapping[str, Any], loss_tracker: keras.Metric, batch_size: Any
    ) -> dict[str, Any]:
        if unplanned := set(logs) - set(self.names):
            raise ValueError(f"A step must always return the same names, but {unplanned} are new.")
        if _backend.replicas() > 1:  # One that got no rows has means that are NaN.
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
            self.trackers[_named(update.optimizer, "gradient_norm")].update_state(norm, is_finite)
            if skipped := self.trackers.get(_named(update.optimizer, "skipped_steps")):
                skipped.update_state((1 - is_finite) / _backend.replicas())
                scale = self.trackers[_named(update.optimizer, "loss_scale")]
                scale.reset_state()  # Its last value is wanted, not its mean.
                scale.update_state(
                    members_of(step.model.optimizer)[update.optimizer].scale_loss(1.0)
                )
        for name, message in self._warnings.items():
            self.trackers[name].update_state(ops.cast(step.warnings.get(message, 0), "float32"))
        logged = (name for name in self.trackers if name not in self._warnings)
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


def _named(optimizer: OptimizerName, log: str) -> str:
    return f"{optimizer}_{log}" if optimizer else log
