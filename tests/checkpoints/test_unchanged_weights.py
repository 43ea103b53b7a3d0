import os
import shutil
from pathlib import Path

import keras
import pytest

from kerasx import KerasxWarning, _keras, checkpoints
from tests.checkpoints.test_faults import flip_a_bit
from tests.cloud.runs import mostly_frozen, run, size_of
from tests.support import At, bits, restart, same_on_every_backend


class Written(keras.callbacks.Callback):
    """Notes the bytes of the files that each save has added."""

    def __init__(self):
        super().__init__()
        self.sizes, self.seen = [], set()

    def on_epoch_begin(self, epoch, logs=None):
        files = (path.stat() for path in Path("run").rglob("*") if path.is_file())
        found = {(each.st_ino, each.st_mtime_ns, each.st_size) for each in files}
        self.sizes.append(sum(size for *_, size in found - self.seen))
        self.seen |= found


def lora():
    model = mostly_frozen()
    for layer in model.layers[1:3]:
        layer.trainable = True
        layer.enable_lora(1)
    model.compile("sgd", "mse", run_eagerly=model.run_eagerly)
    return model


@pytest.mark.parametrize("make", [mostly_frozen, lora])
def test_a_later_save_writes_under_two_percent_also_after_a_restart(make):
    written = Written()
    for epochs in (4, 7):
        restart()
        best = keras.callbacks.EarlyStopping("score", 0, 9, mode="min", restore_best_weights=True)
        others = [written, best] if make is mostly_frozen else [written]
        run("run", None, *others, model=make(), epochs=epochs, background=False, ignore=[written])
    shares = [size / size_of(make()) for size in written.sizes]
    assert min(shares[1:3]) > 0.98 and max(shares[3:]) < 0.02


@pytest.mark.later_cases("slow")
@pytest.mark.parametrize("name", ["kernel", "bias"])
def test_an_assignment_to_a_frozen_variable_is_saved(place, name):
    model, seen = mostly_frozen(), {}
    variable = getattr(model.layers[1], name)

    def nudge():
        _keras.sync_state(model)
        values = variable.numpy()
        values.flat[-1] += 1e-6
        variable.assign(values)

    notes = [At(lambda n=n: seen.update({n: bits(model)}), epoch=n) for n in range(1, 7)]
    run(place("run"), None, *notes, At(nudge, batch=7), model=model, max_to_keep=9)
    for each in checkpoints.list_checkpoints(place("run")):
        checkpoints.restore(restored := mostly_frozen(), each)
        assert bits(restored) == seen.pop(each.epoch)
    assert not seen


@same_on_every_backend
def test_any_one_damaged_file_leaves_a_state_and_a_resume_does_not_pass_it_on():
    expected = run("whole", None, model=mostly_frozen(), epochs=8)
    run("run", None, model=mostly_frozen())
    for path in Path("run").glob("epoch-*/**/*.*"):
        flip_a_bit(path)
        with pytest.warns(KerasxWarning, match="damaged"):
            assert checkpoints.list_checkpoints("run")[-1].epoch >= 5
        flip_a_bit(path)
    flip_a_bit(next(Path("run").glob("epoch-0005*/pieces/*")))
    restart()
    assert run("run", None, model=mostly_frozen(), epochs=8) == expected
    assert [each.epoch for each in checkpoints.list_checkpoints("run")] == [4, 7, 8]


@pytest.mark.parametrize("has_links", [True, False])
@same_on_every_backend
def test_a_copied_run_or_state_is_whole(monkeypatch, has_links):
    def refuse(*paths):
        raise PermissionError

    expected = run("whole", None, model=mostly_frozen())
    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    run("run", None, model=(model := mostly_frozen()), epochs=5, max_to_keep=1)
    state = checkpoints.latest("run").path
    shutil.copytree("run", "copy")
    shutil.copytree(state, state.name)
    shutil.rmtree("run")
    checkpoints.restore(restored := mostly_frozen(), state.name)
    assert bits(restored) == bits(model)
    assert run("copy", None, model=mostly_frozen()) == expected
