"""Trains any Keras model on a sum of losses that each see everything."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from kerasx import _keras
from kerasx._messages import check_choice
from kerasx._model import _optimizers
from kerasx.losses import _terms
from kerasx.losses.combined import Combined
from kerasx.models.step_model import StepModel


@keras.saving.register_keras_serializable("kerasx")
class Supervised(StepModel):
    """Wraps a model so that a list of losses is summed, and each term is logged.

    In `compile`, a list as `loss` is a `Combined`, whose terms each get the whole structure of
    labels and of predictions. A dict gives a loss for each output, as in Keras. Loss scaling is
    that of `StepModel`.

    Examples:
        >>> network = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        >>> trainer = kerasx.models.Supervised(network)
        >>> trainer.compile("adam", loss=["mse", "mae"], loss_weights=[1.0, 0.5])
        >>> sorted(trainer.fit(x, y, verbose=0).history)
        ['loss', 'mae_loss', 'mse_loss']

    Args:
        network: The model to train. It stays a plain model, as `.network`, for export.
        inputs_as_targets: Whether data without labels has its inputs as the target. By default it
            does if the network's outputs have the shapes of its inputs.
        **kwargs: Those of `keras.Model`, such as `name`.
    """

    # Lets a checkpoint of this model be restored into the plain network.
    wrapped_place = "network"

    def __init__(
        self, network: keras.Layer, *, inputs_as_targets: bool | None = None, **kwargs: Any
    ) -> None:
        if not isinstance(network, keras.Layer):
            raise TypeError(f"`network` must be a Keras model. Received: network={network!r}")
        check_choice("inputs_as_targets", inputs_as_targets, (None, True, False))
        super().__init__(**{"autocast": False, **kwargs})
        self.network = network
        self.inputs_as_targets = inputs_as_targets
        self.loss_state = LossState()
        if names := getattr(network, "output_names", None):
            self.output_names = names
        self.built = True  # All that can be unbuilt is the network.

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self.network(inputs, training=training)

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Any = None,
        loss_weights: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """As `StepModel.compile`. With a list as `loss`, `loss_weights` are those of `Combined`."""
        if isinstance(loss, list | tuple):
            loss, loss_weights = Combined(loss, loss_weights), None
        elif isinstance(loss, Combined) and loss_weights is not None:
            raise ValueError(
                f"A `Combined` has its own `weights`. Received: loss_weights={loss_weights!r}"
            )
        self._has_loss_weights = loss_weights is not None
        with _optimizers.strategy_scope(self):
            self.loss_state.reset(loss)
        super().compile(optimizer, loss, loss_weights, *args, **kwargs)

    @functools.wraps(StepModel.fit)
    def fit(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.loss, Combined):
            _terms.check_sample_weight(self.loss.names[0], kwargs.get("sample_weight"))
        return super().fit(*args, **kwargs)

    def train_step(self, data: Any) -> Any:
        _, (terms, y, y_pred) = self.minimize(lambda: self._forward(data, True), has_aux=True)
        if self.loss_state.step is not None:
            self.loss_state.step.assign_add(1)
        return self._logs(data, terms, y, y_pred)

    def test_step(self, data: Any) -> Any:
        _, (terms, y, y_pred) = self.evaluate_loss(lambda: self._forward(data, False), has_aux=True)
        return self._logs(data, terms, y, y_pred)

    def term_weights(self) -> dict[str, float]:
        """The weight that each term of a list or `Combined` has now, scheduled and learned too."""
        if not isinstance(self.loss, Combined):
            return {}
        _keras.sync_state(self)
        with self.loss_state.driving(self.loss):
            weights = self.loss.get_weights()
        if (learned := self.loss_state.log_variances) is not None:
            factors = ops.convert_to_numpy(ops.exp(-learned)).tolist()
            return {name: w * f for (name, w), f in zip(weights.items(), factors, strict=True)}
        return weights

    def get_config(self) -> dict[str, Any]:
        network = keras.saving.serialize_keras_object(self.network)
        base = keras.Layer.get_config(self)
        return {**base, "network": network, "inputs_as_targets": self.inputs_as_targets}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Supervised":
        network = keras.saving.deserialize_keras_object(config["network"], custom_objects)
        return cls(**{**config, "network": network})

    def _forward(self, data: Any, training: bool) -> tuple[Any, tuple[dict[str, Any], Any, Any]]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        y_pred = self.network(x, training=training)
        if self.loss is None:
            return {}, ({}, y, y_pred)  # The network's `add_loss` terms are all there is.
        if y is None:
            y = self._targets(x, y_pred)
        terms = {}
        # Keras repeats one array of weights for each of the labels.
        row_weights = keras.tree.flatten(sample_weight)[0]
        with self.loss_state.driving(self.loss):
            if isinstance(self.loss, Combined):
                values = self.loss.terms(y, y_pred, row_weights)
                terms = {f"{name}_loss": _keras.undivided(v) for name, v in values.items()}
                total = self.loss.total(list(terms.values()), self.loss_state.log_variances)
            elif not isinstance(self.loss, dict) and _count(y) != _count(y_pred):
                if self._has_loss_weights:
                    raise ValueError("For `loss_weights` with these labels, pass `loss` as a list.")
                loss = _terms.as_loss(self.loss)
                total = _keras.undivided(_terms.evaluate(loss.name, loss, y, y_pred, row_weights))
            else:
                total = self.compute_loss(x, y, y_pred, sample_weight, training)
        return total, (terms, y, y_pred)

    def _logs(self, data: Any, terms: dict[str, Any], y: Any, y_pred: Any) -> dict[str, Any]:
        x, _, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        return {**terms, **self.compute_metrics(x, y, y_pred, sample_weight)}

    def _targets(self, x: Any, y_pred: Any) -> Any:
        inputs, outputs = ([tuple(t.shape[1:]) for t in keras.tree.flatten(s)] for s in (x, y_pred))
        if self.inputs_as_targets or (self.inputs_as_targets is None and inputs == outputs):
            return x
        raise ValueError(
            "The data has no labels. Give it as `(x, y)`, or pass `inputs_as_targets=True` to "
            f"`Supervised`. The inputs' rows have shapes {inputs}, and the outputs' {outputs}."
        )


class LossState(keras.Layer):
    """What a `Combined` needs in the model's own state. It has no variable that isn't needed."""

    def __init__(self) -> None:
        super().__init__(name="loss_state", dtype="float32")
        self.step: keras.Variable | None = None
        self.log_variances: keras.Variable | None = None
        self.built = True

    def reset(self, loss: Any) -> None:
        for name in ("step", "log_variances"):
            if getattr(self, name) is not None:
                delattr(self, name)
                setattr(self, name, None)
        if any(each.has_schedules for each in _combined_in(loss)):
            self.step = self.add_weight(
                (), "zeros", "int32", trainable=False, aggregation="only_first_replica", name="step"
            )
        if isinstance(loss, Combined) and loss.weighting:
            self.log_variances = self.add_weight((len(loss.names),), "zeros", name="log_variances")

    @contextlib.contextmanager
    def driving(self, loss: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for combined in _combined_in(loss) if self.step is not None else ():
                stack.enter_context(combined.at_step(self.step))
            yield


def _combined_in(loss: Any) -> list[Combined]:
    return [each for each in keras.tree.flatten(loss) if isinstance(each, Combined)]


def _count(structure: Any) -> int:
    return len(keras.tree.flatten(structure))
