"""A model whose `train_step` is written once, for every backend, and can't forget loss scaling."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
from keras import ops

from kerasx import _keras
from kerasx.losses._terms import as_loss
from kerasx.models import _backend, _compiling
from kerasx.models._input_gradients import input_gradients
from kerasx.models._step import LossFn, Step, check_count, zero_filled
from kerasx.models._trainer import PortableTrainer

Variables: TypeAlias = keras.Layer | Sequence[keras.Variable | keras.Layer] | None


class StepModel(PortableTrainer):
    """Subclass it and write `train_step(self, data)` in `keras.ops`, as ordinary stateful code.

    The step runs in TensorFlow's graphs, under XLA, under JAX's jit and on PyTorch. It sees only
    unscaled losses and gradients. The scalars that it returns are logged as means over the epoch,
    and `loss` is the sum of all that it minimized. `call` and `test_step` are optional.

    Examples:
        >>> class Autoencoder(kerasx.models.StepModel):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.encoder, self.decoder = keras.layers.Dense(2), keras.layers.Dense(4)
        ...
        ...     def train_step(self, data):
        ...         def loss():
        ...             code = self.encoder(data, training=True)
        ...             error = keras.ops.mean(keras.ops.square(self.decoder(code) - data))
        ...             return {"error": error, "size": 0.1 * keras.ops.mean(keras.ops.abs(code))}
        ...
        ...         return self.minimize(loss)
        >>> autoencoder = Autoencoder()
        >>> autoencoder.compile("adam")
        >>> sorted(autoencoder.fit(x, verbose=0).history)
        ['error', 'loss', 'size']
    """

    def train_step(self, data: Any) -> Any:
        """Trains on a batch: `x`, `(x, y)` or `(x, y, sample_weight)`. Returns scalars by name."""
        raise NotImplementedError

    def test_step(self, data: Any) -> Any:
        """Evaluates a batch. Returns scalars by name."""
        raise NotImplementedError

    train_step.is_missing = test_step.is_missing = True  # type: ignore[attr-defined]

    def minimize(
        self,
        loss_fn: LossFn,
        variables: Variables = None,
        optimizer: Any = None,
        has_aux: bool = False,
    ) -> Any:
        """Takes an optimizer one step down a loss. On an overflow, lowers the loss scale instead.

        Args:
            loss_fn: A function of no arguments that runs the forward pass, and returns a scalar or
                a dict of scalars, which are summed. Each is a mean over the batch that it sees.
                The variables' regularizers and the pass's `add_loss` terms are added.
            variables: A list of variables, or a layer for its trainable ones. By default, all of
                the model's.
            optimizer: The name of one of the compiled optimizers, if there are several.
            has_aux: Whether `loss_fn` returns `(loss, aux)`, with any tensors as `aux`.

        Returns:
            What `loss_fn` returned.
        """
        step, targets = _step(self, "minimize"), _trainable(_resolve(self, variables))
        name, chosen = _compiling.pick(self, optimizer)
        total, result, gradients = step.scaled_gradients(loss_fn, targets, name, chosen, has_aux)
        step.losses.append(total)
        if _transform(self) or step.options.diagnostics or _backend.replicas() > 1:
            gradients = step.unscale(total, gradients, name, chosen)
            step.apply(gradients, targets, name, chosen, _transform(self))
        else:
            # Nothing looks at the gradients, so they needn't be unscaled and scaled again.
            step.apply_scaled(gradients, targets, name, chosen)
        return result

    def gradients(
        self,
        loss_fn: LossFn,
        variables: Variables = None,
        optimizer: Any = None,
        has_aux: bool = False,
    ) -> tuple[Any, list[Any]]:
        """The first half of `minimize`, with the same arguments.

        Returns:
            What `loss_fn` returned, and an unscaled, dense gradient for each variable, averaged
            over the replicas. After an overflow they are zero, and `apply_gradients` skips them.
        """
        step, listed = _step(self, "gradients"), _resolve(self, variables)
        targets = _trainable(listed)
        name, chosen = _compiling.pick(self, optimizer)
        total, result, gradients = step.scaled_gradients(loss_fn, targets, name, chosen, has_aux)
        found = dict(
            zip(map(id, targets), step.unscale(total, gradients, name, chosen), strict=True)
        )
        if step.is_rehearsal:
            listed = _resolve(self, variables)  # The pass may have built some layers.
        return result, zero_filled([found.get(id(variable)) for variable in listed], listed)

    def apply_gradients(
        self, gradients: Sequence[Any], variables: Variables = None, optimizer: Any = None
    ) -> None:
        """The second half of `minimize`.

        Args:
            gradients: An unscaled gradient for each variable.
            variables: As in `minimize`.
            optimizer: As in `minimize`.
        """
        step, listed = _step(self, "apply_gradients"), _resolve(self, variables)
        check_count("`gradients` must be", gradients, listed)
        targets = _trainable(listed)
        kept = [each for each, v in zip(gradients, listed, strict=True) if v.trainable]
        name, chosen = _compiling.pick(self, optimizer)
        if (total := step.apply(kept, targets, name, chosen, _transform(self))) is not None:
            step.applied_losses.append(total)

    def transform_gradients(
        self, gradients: list[Any], variables: list[keras.Variable]
    ) -> Sequence[Any]:
        """A hook between the gradients and the optimizer. It can't hide an overflow.

        Args:
            gradients: Unscaled, and averaged over the replicas.
            variables: The variable of each.

        Returns:
            The gradients to apply.
        """
        return gradients

    def input_gradients(self, function: Callable[[Any], Any], inputs: Any) -> Any:
        """The gradient of the sum of `function(inputs)` with respect to `inputs`.

        Within a `loss_fn` the result can be differentiated again: by `minimize` for a gradient
        penalty, or by another `input_gradients` for second derivatives. Elsewhere in a step it is a
        constant, as for an adversarial example. Under `mixed_float16` it doesn't underflow.

        Args:
            function: It takes `inputs`, and returns a tensor or a structure of them. If it treats
                each row on its own, each row of the result is that row's gradient.
            inputs: A tensor of floats, or a structure of them.

        Returns:
            The gradients in the structure of `inputs`, in float32 at least. They are zero for an
            input that `function` doesn't use.
        """
        added_losses = self._kerasx.added_losses
        gradients = input_gradients(self, added_losses, function, inputs)
        if self._kerasx.step and not added_losses.is_collecting:
            # Only PyTorch would follow these gradients back into the weights from a later
            # `loss_fn`.
            return keras.tree.map_structure(ops.stop_gradient, gradients)
        return gradients

    def evaluate_loss(
        self, loss_fn: LossFn, variables: Variables = None, has_aux: bool = False
    ) -> Any:
        """`minimize` without the update, for `test_step`: the total is logged as `loss`.

        Returns:
            What `loss_fn` returned.
        """
        step = _step(self)
        total, result = step.evaluate(loss_fn, _trainable(_resolve(self, variables)), has_aux)
        step.losses.append(total)
        return result

    def mean_loss(self, loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        """Calls a Keras loss, without the division by replicas that it does on TensorFlow.

        Args:
            loss: A `Loss`, a function, or the name of one.
            y_true: Labels.
            y_pred: Predictions.
            sample_weight: Weights of the rows.

        Returns:
            The loss of the batch that the step sees.
        """
        return _keras.undivided(as_loss(loss)(y_true, y_pred, sample_weight))

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        """The `mean_loss` of the compiled `loss`. Regularizers are for `minimize` to add."""
        if (compiled := _keras.compiled_loss(self)) is None:
            raise ValueError("`compute_loss` needs a `loss` in `compile`.")
        value = compiled(y, y_pred, sample_weight)
        return ops.zeros(()) if value is None else _keras.undivided(value)


# The helpers below are no methods, so that they take no name that a subclass might want.


def _step(model: StepModel, training_method: str | None = None) -> Step:
    step = model._kerasx.step
    if step is None:
        raise RuntimeError(
            "This is for `train_step` and `test_step`, as called by `fit`, `evaluate`, "
            "`train_on_batch` or `test_on_batch`."
        )
    if training_method and not step.training:
        raise ValueError(f"`test_step` can't call `{training_method}`. Use `evaluate_loss`.")
    return step


def _resolve(model: StepModel, variables: Variables) -> list[keras.Variable]:
    parts = model if variables is None else variables
    listed: list[keras.Variable] = []
    for part in parts if isinstance(parts, Sequence) else [parts]:
        if not isinstance(part, keras.Layer | keras.Variable):
            raise TypeError(
                "`variables` must be a layer, or a list of variables or layers. "
                f"Received: {type(part).__name__}"
            )
        listed += part.trainable_variables if isinstance(part, keras.Layer) else [part]
    return list({id(variable): variable for variable in listed}.values())


def _transform(model: StepModel) -> Any:
    is_default = (
        getattr(model.transform_gradients, "__func__", None) is StepModel.transform_gradients
    )
    return None if is_default else model.transform_gradients


def _trainable(variables: list[keras.Variable]) -> list[keras.Variable]:
    return [variable for variable in variables if variable.trainable]
