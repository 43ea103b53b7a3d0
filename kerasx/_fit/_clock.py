"""The one clock that saves, schedules and logs all read."""

import dataclasses
import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import keras


@dataclasses.dataclass
class Clock:
    """How far a model's run has come.

    `optimizer.iterations` won't do: it skips overflowed and accumulated batches.
    """

    epoch: int = 0  # This counts the completed epochs.
    step: int = 0  # This counts the completed training batches.
    batch: int = 0  # This counts the completed batches of the current epoch.

    def move_to(self, other: "Clock") -> None:
        self.epoch, self.step, self.batch = other.epoch, other.step, other.batch


_clocks: weakref.WeakKeyDictionary["keras.Model", Clock] = weakref.WeakKeyDictionary()


def clock_of(model: "keras.Model") -> Clock:
    return _clocks.setdefault(model, Clock())
