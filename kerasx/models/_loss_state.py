"""The variables that `Combined` losses need in a model."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from kerasx.losses.combined import Combined, Drive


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
        if count := sum(len(each.names) for each in _combined_in(loss) if each.weighting):
            self.log_variances = self.add_weight((count,), "zeros", name="log_variances")

    @contextlib.contextmanager
    def driving(self, loss: Any) -> Iterator[dict[int, Drive]]:
        """Lends the variables to each `Combined` in `loss`. Yields what each got, by its `id`."""
        drives, start = {}, 0
        with contextlib.ExitStack() as stack:
            for combined in _combined_in(loss):
                drives[id(combined)] = drive = Drive(self.step)
                if combined.weighting:
                    end = start + len(combined.names)
                    drive.log_variances = ops.convert_to_tensor(self.log_variances)[start:end]
                    start = end
                stack.enter_context(combined.driven_by(drive))
            yield drives


def _combined_in(loss: Any) -> list[Combined]:
    """Each once, though it may serve several outputs."""
    found = (each for each in keras.tree.flatten(loss) if isinstance(each, Combined))
    return list({id(each): each for each in found}.values())
