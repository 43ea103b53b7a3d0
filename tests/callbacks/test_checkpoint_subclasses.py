"""Subclasses of the kinds that projects write for Keras's `ModelCheckpoint`, and custom loops."""

import keras
import numpy as np
import pytest

from kerasx import KerasxWarning, checkpoints
from kerasx.callbacks import ModelCheckpoint
from tests.drop_in.scripts import assert_drop_in, files_in, result_of
from tests.support import Scripted, X, Y, linear, same_on_every_backend

SCORES = [0.5, 0.1, 0.8, 0.05]


class Renames:
    def on_epoch_end(self, epoch, logs=None):
        self.filepath = self.filepath.replace("m.keras", "xm.keras")
        super().on_epoch_end(epoch, logs)


class NamesItself:
    def _get_file_path(self, epoch, batch, logs):
        return super()._get_file_path(epoch, batch, logs).replace("m.keras", f"{epoch * 7}.keras")


class SavesAnExtraFile:
    def _save_model(self, epoch, batch, logs):
        before = self.best
        super()._save_model(epoch, batch, logs)
        if self.best != before:
            self.model.save_weights(self.filepath.replace("m.keras", f"{epoch}.weights.h5"))


class JudgesForItself:
    def on_epoch_end(self, epoch, logs=None):
        self.monitor_op = np.less
        if self.best is None or self.monitor_op(logs[self.monitor], self.best):
            self.best = logs[self.monitor]
            self.model.save(self.filepath.replace("m.keras", f"{epoch}.keras"))


class StartsLate:
    def on_epoch_end(self, epoch, logs=None):
        self.save_best_only = epoch < 2
        if epoch:
            super().on_epoch_end(epoch, logs)


class SavesAtItsOwnBatches:
    def _should_save_on_batch(self, batch):
        self.save_best_only = False
        return batch == 3 and self._current_epoch == 3


class ChangesItsMonitor:
    def on_epoch_end(self, epoch, logs=None):
        self.monitor = "other"
        super().on_epoch_end(epoch, {"other": -logs["score"]})


class WantsAMargin:
    def _is_improvement(self, monitor_value, reference_value):
        return reference_value is None or monitor_value < reference_value - 0.2


class ComparesWithAMargin:
    def on_train_begin(self, logs=None):
        self.monitor_op = lambda new, best: new < best - 0.2


class SavesAPart:
    def on_epoch_end(self, epoch, logs=None):
        whole = self.model
        self.set_model(keras.Sequential([keras.Input((4,)), whole.layers[0]]))
        super().on_epoch_end(epoch, logs)
        self.set_model(whole)


@pytest.mark.parametrize(
    "mixin",
    [
        *(Renames, NamesItself, SavesAnExtraFile, JudgesForItself, StartsLate),
        *(SavesAtItsOwnBatches, ChangesItsMonitor, SavesAPart),
        *(WantsAMargin, ComparesWithAMargin),
    ],
)
@same_on_every_backend
def test_a_subclass_writes_what_it_would_under_keras(mixin):
    def script(setup):
        subclass = type("Mine", (mixin, setup.library), {})
        save = subclass(str(setup.folder / "m.keras"), "score", save_best_only=True, mode="min")
        save.every_seconds, save.background = 1e-9, False
        model, callbacks = linear(), [Scripted(SCORES), save, setup.interrupter]
        model.fit(X, Y, 8, epochs=4, callbacks=callbacks, verbose=0)
        return result_of(model)

    assert assert_drop_in(script, 13)[1]


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_loop_of_the_scripts_own_gets_keras_s_files_and_one_warning(is_listed, tmp_path):
    def loop(library, folder):
        model = linear()
        save = library(f"{folder}/{{epoch}}.keras", "score", save_best_only=True, mode="min")
        hooks = keras.callbacks.CallbackList([save]) if is_listed else save
        hooks.set_model(model)
        hooks.on_train_begin()
        for epoch, score in enumerate(SCORES):
            hooks.on_epoch_begin(epoch)
            hooks.on_train_batch_begin(0)
            hooks.on_train_batch_end(0, model.train_on_batch(X, Y, return_dict=True))
            hooks.on_epoch_end(epoch, {"score": score})
        hooks.on_train_end()
        return files_in(tmp_path / folder)

    with pytest.warns(KerasxWarning, match="saves but can't resume") as warnings:
        ours = loop(ModelCheckpoint, "ours")
    assert [each.category for each in warnings].count(KerasxWarning) == 1
    assert ours == loop(keras.callbacks.ModelCheckpoint, "stock")
    assert sorted(ours) == ["1.keras", "2.keras", "4.keras"]
    assert checkpoints.current_epoch("ours") == 4
