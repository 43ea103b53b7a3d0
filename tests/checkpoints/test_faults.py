import itertools
import os
import random
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from kerasx import KerasxWarning, checkpoints
from kerasx._resume import _keras_file
from kerasx._storage import _checksums, _format
from tests import children
from tests.support import (
    At,
    Crash,
    exit_code_of,
    files_under,
    in_process,
    linear,
    names_in,
    outcome,
    same_on_every_backend,
    start_process,
    train,
)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip_a_bit(path, position=-9, bit=0):
    data = bytearray(path.read_bytes())
    data[position] ^= 1 << bit
    path.write_bytes(data)


@pytest.mark.later_cases("slow", "exhaustive")
@pytest.mark.parametrize(
    ("damage", "file"),
    [(truncate, "arrays.safetensors"), (flip_a_bit, "state.json"), (Path.unlink, "state.json")],
)
def test_a_damaged_state_gives_a_warning_and_the_one_before(damage, file):
    train(whole := linear(), "whole")
    train(linear(), epochs=2)
    damage(checkpoints.latest("run").path / file)
    with pytest.warns(KerasxWarning, match=f"damaged checkpoint: .*epoch-0002.*{file}"):
        train(resumed := linear(1))
    assert outcome(resumed) == outcome(whole)
    assert [each.epoch for each in checkpoints.list_checkpoints("run")] == [2, 3]


@same_on_every_backend
def test_no_flipped_bit_goes_unnoticed(monkeypatch):
    monkeypatch.setattr(_checksums, "_BLOCK", 1000)
    train(linear(), epochs=1)
    sound, rng = checkpoints.latest("run"), random.Random(0)
    content = _format.State.open(sound.path).content
    for path in sound.path.iterdir():
        for _ in range(300):
            flip = rng.randrange(path.stat().st_size), rng.randrange(8)
            flip_a_bit(path, *flip)
            try:
                checkpoints.latest("run")
            except checkpoints.CheckpointError:
                pass
            else:
                # Such as the last digit of a float, where it rounds to the same one.
                assert path.name == "state.json"
                assert _format.State.open(sound.path).content == content
            flip_a_bit(path, *flip)


@same_on_every_backend
def test_with_no_sound_state_the_run_does_not_start():
    train(linear(), epochs=2)
    for path in Path("run").glob("*/arrays.safetensors"):
        flip_a_bit(path)
    before = files_under("run")
    for action in (lambda: train(linear()), lambda: checkpoints.current_epoch("run")):
        with pytest.raises(checkpoints.CheckpointError, match="Every saved state is damaged"):
            action()
    assert files_under("run") == before
    assert train(linear(), saving={"resume": "overwrite"}, epochs=1).epoch == [0]


@same_on_every_backend
def test_a_damaged_record_of_the_start_is_mended():
    train(linear(), epochs=1)
    truncate(Path("run/kerasx.json"))
    with pytest.warns(KerasxWarning, match=r"kerasx\.json"):
        train(linear(), epochs=2)
    assert checkpoints.current_epoch("run") == 2


@same_on_every_backend
def test_a_full_disk_raises_in_fit_and_leaves_the_earlier_states(tmp_path):
    assert in_process(children.fill_the_disk, tmp_path / "run") == 3
    assert [each.epoch for each in checkpoints.list_checkpoints("run")] == [1, 2]
    assert not names_in("run", ".*")


@pytest.mark.parametrize("large", [0, 1 << 30])
@same_on_every_backend
def test_each_file_is_synced_before_it_gets_its_name(monkeypatch, large):
    monkeypatch.setattr(_keras_file, "_LARGE_MODEL", large)
    synced, committed = set(), []
    fsync, replace = os.fsync, os.replace

    def checked_replace(source, target):
        if not Path(target).name.startswith("."):
            assert {path.stat().st_ino for path in (source, *source.glob("*"))} <= synced
            synced.clear()
            committed.append(Path(target).name)
        replace(source, target)

    monkeypatch.setattr(os, "fsync", lambda file: (fsync(file), synced.add(os.fstat(file).st_ino)))
    monkeypatch.setattr(os, "replace", checked_replace)
    train(linear(), "run/m.keras", epochs=1)
    assert committed == ["kerasx.json", "written.json", "m.keras", "epoch-0001-step-00000005"]


def test_training_goes_on_during_a_write_whose_copy_it_can_not_reach(monkeypatch):
    train(first := linear(), "reference", epochs=1)
    write, trained_on = _format.write_state, threading.Event()

    def slow_write(*arguments):
        assert trained_on.wait(60)
        return write(*arguments)

    monkeypatch.setattr(_format, "write_state", slow_write)
    train(linear(), after=[At(trained_on.set, batch=9)], epochs=2)
    checkpoints.restore(model := linear(1), checkpoints.list_checkpoints("run")[0])
    np.testing.assert_equal(model.get_weights(), first.get_weights())


@same_on_every_backend
def test_a_failure_of_the_last_write_is_raised(monkeypatch):
    def fail(*arguments):
        raise OSError("Input/output error")

    monkeypatch.setattr(_format, "write_state", fail)
    with pytest.raises(OSError, match="Input/output"):
        train(linear(), epochs=1)


@same_on_every_backend
def test_a_second_process_is_refused_and_a_dead_ones_lock_does_not_block(tmp_path):
    holder, note = start_process(children.hold_folder, tmp_path / "run"), Path("run/child")
    try:
        while not note.exists():
            assert holder.is_alive()
            time.sleep(0.05)
        with pytest.raises(checkpoints.CheckpointError, match="Another process"):
            children.small_run("run")
        assert checkpoints.latest("run").step == 2
    finally:
        holder.kill()
    assert exit_code_of(holder) == -signal.SIGKILL
    try:
        assert children.small_run("run") == children.small_run("whole")
    finally:
        os.kill(int(note.read_text()), signal.SIGKILL)


def test_the_next_fit_takes_over_the_lock_and_the_handlers_of_one_that_raised():
    with pytest.raises(Crash):
        train(linear(), after=[At(epoch=1)])
    assert train(linear()).epoch == [0, 1, 2]
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_weights_that_have_gone_nan_do_not_push_out_the_last_finite_state():
    model = linear()
    poison = At(lambda: model.layers[0].bias.assign([np.nan]), epoch=2)
    with pytest.warns(KerasxWarning, match="no longer finite"):
        train(model, after=[poison], saving={"max_to_keep": 1}, epochs=6)
    assert checkpoints.current_epoch("run") == 2
    assert np.isfinite(train(linear(), epochs=6).history["loss"]).all()


def assert_whole(folder):
    """Each Keras file opens, and each state passes its checksums (or a warning would raise)."""
    model = linear()
    model.optimizer.build(model.trainable_variables)
    for path in Path(folder).glob("*.h5"):
        model.load_weights(path)
    return checkpoints.list_checkpoints(folder)[-1].step


@same_on_every_backend
def test_a_kill_at_each_stage_of_a_commit_loses_nothing(tmp_path):
    whole, steps = children.small_run("whole"), []
    for number in itertools.count(1):
        folder = tmp_path / str(number)
        code = in_process(children.die_at_file_operation, folder, number)
        steps.append(assert_whole(folder))
        assert children.small_run(folder) == whole
        assert names_in(folder) == names_in("whole")
        assert names_in(folder, "*.state/*") == names_in("whole", "*.state/*")
        if code == 0:
            break
    assert steps == sorted(steps)
    assert (steps.count(2) >= 7, steps.count(3) >= 5) == (True, True)


@same_on_every_backend
def test_a_hundred_kills_at_random_moments_lose_nothing(tmp_path):
    rng, steps, epochs = random.Random(0), [], 60
    children.small_run("run", epochs=1)
    for _ in range(100):
        code = in_process(children.die_soon, tmp_path / "run", rng.uniform(0, 0.03), epochs)
        assert code == -signal.SIGKILL
        steps.append(assert_whole("run"))
        epochs = steps[-1] // 5 + 60
    assert steps == sorted(steps)
    assert len(set(steps)) > 10
    epochs = steps[-1] // 5 + 2
    assert children.small_run("run", epochs=epochs) == children.small_run("whole", epochs=epochs)
