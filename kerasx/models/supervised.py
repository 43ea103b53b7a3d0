"""Trains any Keras model on a sum of losses that each see everything."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from kerasx import _keras
from kerasx._keras._output_losses import output_losses, record_output_losses, recorded_values
from kerasx._messages import check_choice
from kerasx._model import _optimizers
from kerasx.losses import _terms
from kerasx.losses.combined import Combined, Drive
from kerasx.models import _sample_weights
from kerasx.models._loss_state import LossState, TrainingBatch
from kerasx.models._step import Reading, rows_of
from kerasx.models.step_model import StepModel, _step


@keras.saving.register_keras_serializable("kerasx")
class Supervised(StepModel):
    """Wraps a model so that a list of losses is summed, and each term is logged.

    In `compile`, a list as `loss` is a `Combined`, whose terms each get the whole structure of
    labels and of predictions. A dict gives a loss for each output, as in Keras, and so does a list
    of Keras's own losses for several outputs. Loss scaling is that of `StepModel`.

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

    # This name lets a checkpoint of this model be restored into the plain network.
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
        if isinstance(loss, list | tuple) and not _is_by_output(loss, self.network):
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
        self._check_weights(inspect.signature(super().fit).bind(*args, **kwargs).arguments)
        return super().fit(*args, **kwargs)

    @functools.wraps(StepModel.evaluate)
    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._check_weights(inspect.signature(super().evaluate).bind(*args, **kwargs).arguments)
        return super().evaluate(*args, **kwargs)

    @functools.wraps(StepModel.train_on_batch)
    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        losses = keras.tree.flatten(getattr(self, "loss", None))
        if any(isinstance(each, Combined) and each.weighting == "dwa" for each in losses):
            raise ValueError('`weighting="dwa"` compares epochs, so it needs `fit`.')
        return super().train_on_batch(*args, **kwargs)

    def train_step(self, data: Any) -> Any:
        _, (terms, y, y_pred) = self.minimize(lambda: self._forward(data, True), has_aux=True)
        if self.loss_state.balances:
            for names, weights in self._current_weights():
                logged = [f"{name}_weight" for name in names]
                _step(self).readings.append(Reading(logged, weights, is_latest=True))
        if self.loss_state.step is not None:
            self.loss_state.step.assign_add(1)
        return self._logs(data, terms, y, y_pred)

    def test_step(self, data: Any) -> Any:
        _, (terms, y, y_pred) = self.evaluate_loss(lambda: self._forward(data, False), has_aux=True)
        return self._logs(data, terms, y, y_pred)

    def term_weights(self) -> dict[str, float]:
        """The weight that each term of a list or `Combined` has now, scheduled and learned too.

        The terms of one output's `Combined` are named `<output>_<term>`.
        """
        _keras.sync_state(self)
        return {
            name: weight
            for names, weights in list(self._current_weights())
            for name, weight in zip(names, ops.convert_to_numpy(weights).tolist(), strict=True)
        }

    def get_config(self) -> dict[str, Any]:
        network = keras.saving.serialize_keras_object(self.network)
        base = keras.Layer.get_config(self)
        return {**base, "network": network, "inputs_as_targets": self.inputs_as_targets}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Supervised":
        network = keras.saving.deserialize_keras_object(config["network"], custom_objects)
        return cls(**{**config, "network": network})

    def _current_weights(self) -> Iterator[tuple[list[str], Any]]:
        with self.loss_state.driving(self.loss):
            for path, loss in keras.tree.flatten_with_path(self.loss):
                if isinstance(loss, Combined):
                    prefix = f"{self._output_at(path)}_" if path else ""
                    yield [prefix + name for name in loss.names], loss.driven_weights()

    def _forward(self, data: Any, training: bool) -> tuple[Any, tuple[dict[str, Any], Any, Any]]:
        """Returns the loss, by term if their gradients are needed, and what is to be logged."""
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        y_pred = self.network(x, training=training)
        if self.loss is None:
            return {}, ({}, y, y_pred)  # The network's `add_loss` terms are all there is.
        if y is None:
            y = self._targets(x, y_pred)
        by_term, batch = training and self._kerasx.options.needs_terms, None
        if training and self.loss_state.balances and not _step(self).is_rehearsal:
            rows = ops.cast(rows_of(data), "float32")
            batch = TrainingBatch(rows, _keras.loss_tracker(self).count.value)
        with self.loss_state.driving(self.loss, batch) as drives:
            if isinstance(self.loss, Combined):
                weights = self._weights_by_term(self.loss.names, sample_weight)
                total = _keras.undivided(self.loss(y, y_pred, weights))
                [call] = drives[id(self.loss)].calls
                terms = call.terms
                if by_term:
                    total = dict(zip(terms, ops.unstack(call.weighted), strict=True))
            elif not keras.tree.is_nested(self.loss) and _count(y) != _count(y_pred):
                if self._has_loss_weights:
                    raise ValueError("For `loss_weights` with these labels, pass `loss` as a list.")
                loss = _terms.as_loss(self.loss)
                [weights] = self._weights_by_term([loss.name], sample_weight).values()
                total = _keras.undivided(_terms.evaluate(loss.name, loss, y, y_pred, weights))
                terms = {}
            else:
                total, terms = self._by_output(
                    (x, y, y_pred, sample_weight, training), drives, by_term
                )
        return total, ({f"{name}_loss": value for name, value in terms.items()}, y, y_pred)

    def _by_output(
        self, arguments: tuple[Any, ...], drives: dict[int, Drive], by_term: bool
    ) -> tuple[Any, dict[str, Any]]:
        """Has Keras pair losses with outputs. Returns the loss, and the terms of any `Combined`."""
        if by_term:
            if not _keras.compiled_loss(self).built:  # type: ignore[union-attr]
                self._by_output(arguments, drives, by_term=False)
            record_output_losses(self)
        total = self.compute_loss(*arguments)
        terms: dict[str, Any] = {}
        weighted: dict[str, Any] = {}
        outputs = output_losses(self) if drives or by_term else []
        values = recorded_values(self) if by_term else [None] * len(outputs)
        for (output, loss, weight), value in zip(outputs, values, strict=True):
            weight = 1.0 if weight is None else weight
            if isinstance(loss, Combined):
                call = drives[id(loss)].calls.pop(0)
                names = [f"{output}_{name}" for name in call.terms]
                terms.update(zip(names, call.terms.values(), strict=True))
                if by_term:
                    weighted.update(zip(names, ops.unstack(call.weighted * weight), strict=True))
            elif by_term:
                weighted[output] = _keras.undivided(value) * weight
        return weighted if by_term else total, terms

    def _weights_by_term(self, terms: list[str], sample_weight: Any) -> dict[str, Any]:
        pairing = _sample_weights.pair(terms, sample_weight, getattr(self, "output_names", ()))
        if pairing.doubt and (step := self._kerasx.step):
            step.warnings[pairing.doubt] = _sample_weights.differ(sample_weight)
        return pairing.by_term

    def _check_weights(self, arguments: dict[str, Any]) -> None:
        if isinstance(self.loss, Combined):
            weights, outputs = arguments.get("sample_weight"), getattr(self, "output_names", ())
            pairing = _sample_weights.pair(self.loss.names, weights, outputs)
            if not pairing.is_complete:
                raise ValueError(pairing.doubt)

    def _output_at(self, path: tuple[Any, ...]) -> str:
        names = getattr(self, "output_names", ())
        is_position = len(path) == 1 and path[0] in range(len(names))
        return names[path[0]] if is_position else "/".join(map(str, path))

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


def _is_by_output(losses: Any, network: keras.Layer) -> bool:
    """Whether a list has a loss for each output, as some of them can't take all outputs at once."""
    if any(each is None or keras.tree.is_nested(each) for each in losses):
        return True
    has_several = len(getattr(network, "output_names", ())) > 1
    return has_several and any(_terms.is_from_keras(_terms.as_loss(each)) for each in losses)


def _count(structure: Any) -> int:
    return len(keras.tree.flatten(structure))
