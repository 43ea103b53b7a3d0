"""When to save."""

import dataclasses
import time


@dataclasses.dataclass
class Schedule:
    every_n_batches: int | None
    every_n_epochs: int | None
    every_seconds: float | None
    batches_since_save: int = 0
    last_save: float = dataclasses.field(default_factory=time.monotonic)

    def count_batches(self, count: int) -> bool:
        """Counts batches since the last save, as Keras does, and returns whether a save is due."""
        if self.every_n_batches is None:
            return False
        self.batches_since_save += count
        if self.batches_since_save < self.every_n_batches:
            return False
        self.batches_since_save = 0
        return True

    def is_save_epoch(self, completed_epochs: int) -> bool:
        return self.every_n_epochs is not None and completed_epochs % self.every_n_epochs == 0

    def is_time_up(self) -> bool:
        seconds = self.every_seconds
        return seconds is not None and time.monotonic() - self.last_save >= seconds

    def restart_timer(self) -> None:
        self.last_save = time.monotonic()
