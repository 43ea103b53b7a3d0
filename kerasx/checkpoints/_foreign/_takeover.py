"""Goes on with a run that Keras's own `ModelCheckpoint`, or TensorFlow 2, began."""

from collections.abc import Sequence

import keras

from kerasx._fit._clock import clock_of
from kerasx.checkpoints import _foreign
from kerasx.checkpoints._checkpoint import Checkpoint
from kerasx.checkpoints._destination import Destination, infer_mode
from kerasx.checkpoints._foreign import _keras_files, _loading
from kerasx.checkpoints._storage import _paths

NOT_IN_KERAS_FILES = ["random generators", "data order", "history", "callbacks' state"]


class Takeover:
    def __init__(self, model: keras.Model, source: Checkpoint, steps_per_epoch: int | None) -> None:
        self.source = source
        self.missing = list(NOT_IN_KERAS_FILES)
        self._model = model
        clock = clock_of(model)
        if not _loading.load(model, source.path):
            self.missing.insert(0, "the optimizer's state")
        clock.epoch = source.epoch
        if not source.epoch and not _foreign.is_keras_file(source.path):
            self.missing.insert(0, "the epoch (it is in no name and no stats.json)")
        if step := _loading.saved_step(source):
            clock.step = step
        elif steps_per_epoch:
            clock.step = source.epoch * steps_per_epoch
        elif model.optimizer is not None:
            clock.step = int(keras.ops.convert_to_numpy(model.optimizer.iterations))

    def recover_best(self, destinations: Sequence[Destination]) -> None:
        """Reads the best value so far from the files' names, where they have it."""
        for destination in destinations:
            record = destination.record
            files = _keras_files.matching(destination.filepath)
            scored = [each for each in files if record.monitor in each.logs]
            record.mode = record.mode or infer_mode(self._model, record.monitor)
            if destination.save_best_only and scored and record.mode:
                for each in scored:
                    if destination.is_better(each.logs[record.monitor]):
                        record.best = each.logs[record.monitor]
                        record.best_file = _paths.relative(each.path, destination.filepath.root)
            elif f"the best {record.monitor}" not in self.missing:
                self.missing.append(f"the best {record.monitor}")
