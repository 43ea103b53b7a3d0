"""Weight decay as addons has it: a number, a schedule or a function, for some of the variables."""

import numbers
import re
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from kerasx import _keras
from kerasx._messages import check_number
from kerasx.addons.optimizers._base import AddonsOptimizer

Patterns = str | Sequence[str] | None


class DecayingOptimizer(AddonsOptimizer):
    """An optimizer with weight decay, and with Keras 2's arguments `lr` and `decay`.

    `decay` divides the rate by `1 + decay * step`.
    """

    def __init__(
        self,
        learning_rate: Any,
        weight_decay: Any,
        exclude_from_weight_decay: Patterns = None,
        decay: float = 0.0,
        **kwargs: Any,
    ) -> None:
        rate = kwargs.pop("lr", learning_rate)
        rate = float(rate) if isinstance(rate, numbers.Real) else rate
        super().__init__(learning_rate=rate, **kwargs)
        self.decay = check_number("decay", decay, 0)
        # The attribute has another name because Keras has a method with the argument's name.
        self._undecayed = as_patterns("exclude_from_weight_decay", exclude_from_weight_decay)
        if not (callable(weight_decay) or hasattr(weight_decay, "assign")):
            is_tensor = ops.is_tensor(weight_decay)
            number = float(ops.convert_to_numpy(weight_decay)) if is_tensor else weight_decay
            start = keras.initializers.Constant(check_number("weight_decay", number, 0))
            weight_decay = self.add_variable((), start, name="weight_decay")
        self._weight_decay = weight_decay

    @property
    def weight_decay(self) -> Any:
        """A number is held in a variable, so that a callback can change it in a traced step."""
        return vars(self).get("_weight_decay")

    @weight_decay.setter
    def weight_decay(self, value: Any) -> None:
        if hasattr(self.weight_decay, "assign") and not callable(value):
            self.weight_decay.assign(value)
        elif callable(value) and not self.built:
            self._weight_decay = value
        elif self.weight_decay is not None:
            raise TypeError(
                "A number as `weight_decay` can be replaced by a number at any time, and anything "
                f"by a function before the first step. Received: weight_decay={value!r}"
            )

    def _update_all(self, gradients: list[Any], variables: list[Any], learning_rate: Any) -> None:
        rate = ops.convert_to_tensor(learning_rate)
        if self.decay:
            rate = rate / (1 + self.decay * ops.cast(self.iterations, rate.dtype))
        super()._update_all(gradients, variables, self._begin_update(variables, rate))

    def _begin_update(self, variables: list[keras.Variable], rate: Any) -> Any:
        """Does what goes by the optimizer's count, and not by a variable's. Returns the rate."""
        return rate

    def _current_decay(self) -> Any:
        decay = self.weight_decay
        if isinstance(decay, LearningRateSchedule):
            decay = decay(self.iterations)
        return ops.convert_to_tensor(decay() if callable(decay) else decay)

    def _is_decayed(self, variable: keras.Variable) -> bool:
        return self._is_left_to_decay(variable) and not is_matched(variable, self._undecayed)

    def _shrink(self, variables: list[keras.Variable], share: Any) -> None:
        for variable in filter(self._is_decayed, variables):
            own = ops.cast(share * _keras.rate_factor(variable), variable.dtype)
            self.assign_sub(variable, own * variable.value)

    def get_config(self) -> dict[str, Any]:
        decay = self.weight_decay
        if hasattr(decay, "assign"):
            decay = float(decay.numpy())
        config = {**super().get_config(), "decay": self.decay}
        if self._undecayed:
            config["exclude_from_weight_decay"] = list(self._undecayed)
        return {**config, "weight_decay": keras.saving.serialize_keras_object(decay)}


def as_patterns(name: str, patterns: Patterns) -> tuple[str, ...]:
    listed = (patterns,) if isinstance(patterns, str) else tuple(patterns or ())
    try:
        return tuple(re.compile(each).pattern for each in listed)
    except (re.error, TypeError) as error:
        raise ValueError(f"`{name}` must be regexes. Received: {name}={patterns!r}") from error


def is_matched(variable: keras.Variable, patterns: tuple[str, ...]) -> bool:
    """Returns whether a pattern matches the variable's name in the form that Keras 2 had.

    Keras 2 named a variable `dense/kernel:0`, where Keras 3 puts its models' names in front.
    """
    parts = variable.path.split("/") if patterns else []
    names = ["/".join(parts[start:]) + ":0" for start in range(len(parts))]
    return any(re.search(pattern, name) for pattern in patterns for name in names)
