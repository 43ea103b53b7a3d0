"""`compiled_loss` and `compiled_metrics`, with the names and the sums of TensorFlow 2.15."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from kerasx import _keras
from kerasx.models._tf2.optimizers import unconverted


class _ByOutput:
    def __init__(self, output_names: Sequence[str] | None) -> None:
        self._given_names = output_names
        self.metrics: list[keras.Metric] = []
        self.built = False

    def reset_state(self) -> None:
        for metric in self.metrics:
            metric.reset_state()

    def _names(self, y_pred: Any) -> list[str]:
        paths = [path for path, _ in keras.tree.flatten_with_path(y_pred)]
        words = ([str(n + 1 if isinstance(n, int) else n) for n in each] for each in paths)
        made = ["_".join(each or ["1"]) for each in words]
        prefix = "" if isinstance(y_pred, Mapping) else "output_"
        return list(self._given_names or (prefix + each for each in made))

    def _for_each_output(self, what: str, given: Any, y_pred: Any) -> list[Any]:
        """`given` is one item for all, has the outputs' structure, or is a dict by their names."""
        names = self._names(y_pred)
        if not tf.nest.is_nested(given):
            return [given] * len(names)
        if not isinstance(given, Mapping):
            items = list(given) if len(given) == len(names) else tf.nest.flatten(given)
            return items + [None] * (len(names) - len(items))
        keys = sorted(y_pred) if isinstance(y_pred, Mapping) else names
        may_have_more = what in ("y_true", "sample_weight") and isinstance(y_pred, Mapping)
        if (unknown := given.keys() - {*keys}) and not may_have_more:
            raise ValueError(f"The keys of `{what}` must be among {keys}. Received: {unknown}")
        return [given.get(key) for key in keys]

    def _data(self, y_true: Any, y_pred: Any, sample_weight: Any) -> list[tuple[Any, Any, Any]]:
        labels = self._for_each_output("y_true", y_true, y_pred)
        weights = self._for_each_output("sample_weight", sample_weight, y_pred)
        outputs = tf.nest.flatten(y_pred)
        return list(zip(map(_as_column, labels, outputs), outputs, weights, strict=False))


class CompiledLoss(_ByOutput):
    """Returns this replica's share of the loss, and tracks the whole as `loss`."""

    def __init__(self, loss: Any, weights: Any, names: Any, tracker: keras.Metric) -> None:
        super().__init__(names)
        self._given, self._given_weights, self._total = loss, weights, tracker

    @unconverted
    def __call__(
        self, y_true: Any, y_pred: Any, sample_weight: Any = None, regularization_losses: Any = None
    ) -> Any:
        if not self.built:
            self._build(y_pred)
        terms, rows = [], None
        data = self._data(y_true, y_pred, sample_weight)
        for parts, (loss, weight, tracker) in zip(data, self._terms, strict=True):
            if loss is None or parts[0] is None:
                continue
            value, rows = loss(*parts), keras.ops.shape(parts[0])[0] if rows is None else rows
            if tracker:
                tracker.update_state(_keras.undivided(value), sample_weight=rows)
            terms.append(value if weight is None else value * tf.cast(weight, value.dtype))
        terms += [_keras.divided(tf.cast(n, "float32")) for n in regularization_losses or ()]
        if not terms:
            return None
        total = sum(terms[1:], terms[0])
        self._total.update_state(_keras.undivided(total), sample_weight=rows)
        return total

    def _build(self, y_pred: Any) -> None:
        names, self._terms, self.built = self._names(y_pred), [], True
        losses = self._for_each_output("loss", self._given, y_pred)
        weights = self._for_each_output("loss_weights", self._given_weights, y_pred)
        for name, loss, weight in zip(names, losses, weights, strict=False):
            is_tracked = len(names) > 1 and loss is not None
            with tf.init_scope():
                tracker = keras.metrics.Mean(f"{name}_loss") if is_tracked else None
            self._terms.append((None if loss is None else _keras.loss_from(loss), weight, tracker))
        self.metrics = [self._total, *(tracker for *_, tracker in self._terms if tracker)]


class CompiledMetrics(_ByOutput):
    def __init__(self, metrics: Any, weighted_metrics: Any, names: Any) -> None:
        super().__init__(names)
        self._given = {"metrics": metrics, "weighted_metrics": weighted_metrics}
        self._uses: list[tuple[keras.Metric, int, bool]] = []

    @unconverted
    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        data = self._data(y_true, y_pred, sample_weight)
        if not self.built:
            with tf.init_scope():
                self._build(data, y_pred)
        for metric, output, is_weighted in self._uses:
            labels, predictions, weights = data[output]
            if labels is not None:
                weights = weights if is_weighted else None
                metric.update_state(labels, predictions, sample_weight=weights)

    def _build(self, data: list[tuple[Any, Any, Any]], y_pred: Any) -> None:
        names, self.built = self._names(y_pred), True
        listed = {what: self._lists(what, y_pred) for what in self._given}
        for output, (labels, predictions, _) in enumerate(data):
            prefix = f"{names[output]}_" if len(names) > 1 else ""
            for what, lists in listed.items():
                for given in filter(None, tf.nest.flatten(lists[output])):
                    if prefix and isinstance(given, keras.Metric):
                        given = given.from_config(given.get_config())
                    metric = _keras.metric_from(given, labels, predictions)
                    is_taken = any(each.name == prefix + metric.name for each in self.metrics)
                    metric.name = prefix + "weighted_" * is_taken + metric.name
                    self.metrics.append(metric)
                    self._uses.append((metric, output, what == "weighted_metrics"))

    def _lists(self, what: str, y_pred: Any) -> list[Any]:
        given = self._given[what]
        if isinstance(given, list | tuple) and not any(map(tf.nest.is_nested, given)):
            return [given] * len(self._names(y_pred))
        return self._for_each_output(what, given, y_pred)


def settle_mode(callback: Any, metrics: Sequence[keras.Metric]) -> None:
    """Keras 3 looks for a monitor's direction only among metrics that it has compiled itself."""
    monitor = getattr(callback, "monitor", None)
    if isinstance(monitor, str) and getattr(callback, "mode", None) == "auto":
        name = monitor.removeprefix("val_")
        known = [_keras.is_higher_better(each) for each in metrics if each.name == name]
        by_name = "acc" in name or name.endswith("auc")  # This was TensorFlow 2's rule.
        callback.mode = "max" if (by_name if set(known) <= {None} else known[0]) else "min"


def _as_column(labels: Any, predictions: Any) -> Any:
    is_flat = labels is not None and len(labels.shape) == 1 and len(predictions.shape) == 2
    return labels[:, None] if is_flat else labels
