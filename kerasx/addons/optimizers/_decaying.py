"""Weight decay as addons has it: a number, a schedule or a function, for some of the variables."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from kerasx import _keras
from kerasx._messages import check_number
from kerasx.addons.optimizers._names import Patterns, as_patterns, matching
from kerasx.addons.optimizers._rated import RatedOptimizer, is_variable, plain, storable


class DecayingOptimizer(RatedOptimizer):
    def __init__(
        self,
        learning_rate: Any,
        weight_decay: Any,
        exclude_from_weight_decay: Patterns = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        # The attribute has another name because Keras has a method with the argument's name.
        self._undecayed = as_patterns("exclude_from_weight_decay", exclude_from_weight_decay)
        if not (callable(weight_decay) or is_variable(weight_decay)):
            number = check_number("weight_decay", plain(weight_decay), 0)
            start = keras.initializers.Constant(number)
            weight_decay = self.add_variable((), start, name="weight_decay")
        self._weight_decay = weight_decay

    @property
    def weight_decay(self) -> Any:
        """A number is held in a variable, so that a callback can change it in a traced step."""
        return vars(self).get("_weight_decay")

    @weight_decay.setter
    def weight_decay(self, value: Any) -> None:
        if is_variable(self.weight_decay) and not callable(value):
            self.weight_decay.assign(value)
        elif callable(value) and not self.built:
            self._weight_decay = value
        elif self.weight_decay is not None:
            raise TypeError(
                "A number as `weight_decay` can be replaced by a number at any time, and anything "
                f"by a function before the first step. Received: weight_decay={value!r}"
            )

    def _make_slots(self, variables: Sequence[keras.Variable]) -> None:
        self._undecayed_ids = frozenset(matching(variables, self._undecayed))

    def _current_decay(self) -> Any:
        decay = self.weight_decay
        if isinstance(decay, LearningRateSchedule):
            decay = decay(self.iterations)
        return ops.convert_to_tensor(decay() if callable(decay) else decay)

    def _is_decayed(self, variable: keras.Variable) -> bool:
        return self._is_left_to_decay(variable) and id(variable) not in self._undecayed_ids

    def _shrink(self, variables: list[keras.Variable], share: Any) -> None:
        for variable in filter(self._is_decayed, variables):
            own = ops.cast(share * _keras.rate_factor(variable), variable.dtype)
            self._descend(variable, own, ops.convert_to_tensor(variable))

    def get_config(self) -> dict[str, Any]:
        decay, config = storable(self.weight_decay), super().get_config()
        if self._undecayed:
            config["exclude_from_weight_decay"] = list(self._undecayed)
        decay = float(decay.numpy()) if is_variable(decay) else decay
        return {**config, "weight_decay": keras.saving.serialize_keras_object(decay)}
