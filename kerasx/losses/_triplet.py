"""What the triplet losses share: their input, their reduction and their configs."""

import math
import numbers
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasx import _keras
from kerasx._messages import warn
from kerasx._model._arrays import widened
from kerasx.losses import _distances, _replicas


def serializable(item: Any) -> Any:
    """Registers it, also under the name that files written with tensorflow-addons have."""
    keras.saving.get_custom_objects()[f"Addons>{item.__name__}"] = item
    return keras.saving.register_keras_serializable("kerasx")(item)


class TripletLoss(keras.Loss):
    """The mean of some terms for each anchor. A subclass says which."""

    def __init__(
        self,
        margin: Any,
        distance_metric: _distances.Metric,
        name: str,
        reduction: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        if reduction not in (None, "none", "auto", "mean", "sum_over_batch_size"):
            warn(
                f"A triplet loss is always a mean, as in addons. Received: reduction={reduction!r}"
            )
        is_number = isinstance(margin, numbers.Real) and math.isfinite(margin)
        if not (is_number or getattr(margin, "shape", None) == ()):
            raise ValueError(f"`margin` must be a finite number. Received: margin={margin!r}")
        if not (callable(distance_metric) or distance_metric in _distances.NAMES):
            raise ValueError(
                f"`distance_metric` must be one of {_distances.NAMES}, or a function that gives a "
                f"matrix of distances. Received: distance_metric={distance_metric!r}"
            )
        self.margin = float(margin) if is_number else margin
        self.distance_metric = distance_metric

    def anchor_terms(self, labels: Any, embeddings: Any, margin: Any) -> tuple[Any, Any]:
        """For each anchor, the sum of its terms and their number."""
        raise NotImplementedError

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        # Keras's `__call__` would cast the labels to floats, in which large ones merge.
        return _keras.divided(self.call(y_true, y_pred, sample_weight))

    def call(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        labels, embeddings = _checked(y_true, y_pred)
        margin = self.margin
        if not isinstance(margin, float):
            margin = ops.cast(margin, embeddings.dtype)
        all_labels, all_embeddings = _replicas.whole_batch(labels, embeddings)
        sums, counts = self.anchor_terms(all_labels, all_embeddings, margin)
        if sample_weight is not None:
            weights = ops.reshape(ops.cast(ops.convert_to_tensor(sample_weight), sums.dtype), (-1,))
            own = ops.broadcast_to(weights, ops.shape(labels))
            sums = sums * _replicas.whole_batch(own)[0]
        return ops.sum(sums) / ops.cast(ops.maximum(ops.sum(counts), 1), sums.dtype)

    def get_config(self) -> dict[str, Any]:
        metric = keras.saving.serialize_keras_object(self.distance_metric)
        margin = (
            self.margin if isinstance(self.margin, float) else ops.convert_to_numpy(self.margin)
        )
        return {"name": self.name, "margin": float(margin), "distance_metric": metric}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TripletLoss":
        config = keras.saving.deserialize_keras_object(dict(config))
        metric = config.get("distance_metric")
        if isinstance(metric, str):  # Keras 2 wrote a function as its name.
            config["distance_metric"] = keras.saving.get_registered_object(metric) or metric
        return cls(**config)


def _checked(y_true: Any, y_pred: Any) -> tuple[Any, Any]:
    if not (ops.is_tensor(y_true) or isinstance(y_true, keras.Variable)):
        # A backend may have only 32 bits for a label.
        given = np.asarray(y_true)
        y_true = np.unique(given, return_inverse=True)[1].reshape(given.shape).astype("int32")
    labels, embeddings = ops.convert_to_tensor(y_true), widened(y_pred)
    shape, rows = tuple(labels.shape), tuple(embeddings.shape)
    if len(rows) != 2:
        raise ValueError(f"`y_pred` must be embeddings of shape (batch, width). Received: {rows}")
    if len(shape) != 1 and shape[1:] not in ((1,), (None,)):
        raise ValueError(
            "`y_true` must have one class number for each row, not one-hot labels: take their "
            f"`argmax`. Received: shape {shape}"
        )
    if keras.backend.standardize_dtype(labels.dtype) == "string":
        raise ValueError("`y_true` must be class numbers. Received: strings")
    if None not in (shape[0], rows[0]) and shape[0] != rows[0]:
        raise ValueError(f"`y_true` has {shape[0]} labels, and `y_pred` {rows[0]} embeddings.")
    if keras.backend.standardize_dtype(labels.dtype) in ("bool", "uint8", "int8", "uint16"):
        labels = ops.cast(labels, "int32")
    return ops.reshape(labels, (ops.shape(embeddings)[0],)), embeddings
