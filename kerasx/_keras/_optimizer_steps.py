"""The places at which an optimizer of kerasx's steps into Keras's."""

from typing import Any

import keras

from kerasx._keras._checks import checked, require


class SteppedOptimizer(keras.Optimizer):
    """Gives a subclass the whole of each update, after the clipping and the accumulation."""

    _takes_sparse = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        require(keras.Optimizer, "_backend_update_step", "_apply_weight_decay")

    def _update_all(self, gradients: list[Any], variables: list[Any], learning_rate: Any) -> None:
        """Updates all the variables. By default, it calls Keras's `update_step` for each."""
        super()._backend_update_step(gradients, variables, learning_rate)

    def _backend_update_step(
        self, grads: Any, trainable_variables: Any, learning_rate: Any
    ) -> None:
        if keras.backend.backend() == "tensorflow" and not self._takes_sparse:
            import tensorflow as tf

            # Only TensorFlow has sparse gradients (for embeddings), and all backends must agree.
            grads = [tf.convert_to_tensor(each) for each in grads]
        variables = [self._own(each) for each in trainable_variables]
        self._update_all(list(grads), variables, learning_rate)

    def _apply_weight_decay(self, variables: Any) -> None:
        """Does nothing: Keras multiplies the decay by the rate, so a subclass decays by itself."""

    @checked
    def _index(self, variable: Any) -> int:
        return self._get_variable_index(variable)

    @checked
    def _own(self, variable: Any) -> keras.Variable:
        """Returns the Keras variable for `variable`, since TensorFlow passes its own variables."""
        return self._trainable_variables[self._index(variable)]

    @checked
    def _is_left_to_decay(self, variable: Any) -> bool:
        """Whether Keras's `exclude_from_weight_decay` method has not excluded the variable."""
        return self._use_weight_decay(variable)
