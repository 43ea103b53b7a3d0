"""A model that trains a network together with a `CRF` layer on top of it."""

from typing import Any

import keras
from keras import ops

from kerasx._model import _places
from kerasx.addons.text.crf import crf_log_likelihood
from kerasx.losses._triplet import serializable
from kerasx.models import StepModel


@serializable
class CRFModelWrapper(StepModel):
    """Predicts the best tags, and `fit` maximizes the likelihood of the given ones.

    `compile` needs no loss. `crf_loss` is logged beside `loss`, which has the regularizers too.

    Examples:
        >>> tagger = tfa.text.CRFModelWrapper(keras.layers.Embedding(9, 4), units=3)
        >>> tagger.compile("adam")
        >>> sorted(tagger.fit(np.array([[4, 8]]), np.array([[0, 2]]), verbose=0).history)
        ['crf_loss', 'loss']

    Args:
        base_model: It gives features of shape `(batch, steps, width)`.
        units: The number of tags.
        *args: The further arguments of `CRF`.
        **kwargs: The further arguments of `CRF`, and the model's `name`.
    """

    def __init__(self, base_model: keras.Layer, units: int, *args: Any, **kwargs: Any) -> None:
        # The import is late because that module needs this package's functions.
        from kerasx.addons.layers import CRF

        super().__init__(name=kwargs.pop("name", None), autocast=False)
        self.crf_layer = CRF(units, *args, name="crf", **kwargs)
        self.base_model = base_model
        # Keras 3.16 drops the mask after an RNN, and the field would be trained on the padding.
        for layer in _places.layer_places(base_model).values():
            if isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional):
                layer.supports_masking = True

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """`"accuracy"` is the share of right tags. Keras would take the tags for one-hot rows."""

        def by_tag(metric: Any) -> Any:
            return keras.metrics.Accuracy(metric) if metric in ("accuracy", "acc") else metric

        metrics = keras.tree.map_structure(by_tag, metrics)
        super().compile(optimizer, loss, loss_weights, metrics, *args, **kwargs)

    def call(
        self, inputs: Any, training: bool | None = None, return_crf_internal: bool = False
    ) -> Any:
        tags, *internal = self.crf_layer(self.base_model(inputs, training=training))
        return (tuple(internal), tags) if return_crf_internal else tags

    def train_step(self, data: Any) -> Any:
        return self._logs(data, *self.minimize(lambda: self._loss(data, True), has_aux=True))

    def test_step(self, data: Any) -> Any:
        return self._logs(data, *self.evaluate_loss(lambda: self._loss(data, False), has_aux=True))

    def _loss(self, data: Any, training: bool) -> tuple[Any, Any]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        (potentials, lengths, chain), tags = self.call(x, training, return_crf_internal=True)
        losses = -crf_log_likelihood(potentials, y, lengths, chain)[0]
        if sample_weight is not None:
            if tuple(sample_weight.shape[1:]) not in ((), (1,)):
                raise ValueError(
                    "`sample_weight` must have one weight for each sequence. "
                    f"Received: shape {tuple(sample_weight.shape)}"
                )
            losses = losses * ops.reshape(ops.cast(sample_weight, losses.dtype), (-1,))
        return ops.mean(losses), tags

    def _logs(self, data: Any, loss: Any, tags: Any) -> dict[str, Any]:
        x, y, _ = keras.utils.unpack_x_y_sample_weight(data)
        return {"crf_loss": loss, **self.compute_metrics(x, y, tags)}

    def get_config(self) -> dict[str, Any]:
        base_model = keras.saving.serialize_keras_object(self.base_model)
        return {**self.crf_layer.get_config(), "name": self.name, "base_model": base_model}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "CRFModelWrapper":
        base_model = keras.saving.deserialize_keras_object(config["base_model"], custom_objects)
        return cls(**{**config, "base_model": base_model})
