"""What the names of other programs' files say about their epochs."""

import contextlib
import random
import shutil
import sys
import warnings
from pathlib import Path

import pytest

from kerasx import KerasxWarning
from kerasx.checkpoints import (
    CheckpointError,
    best,
    current_epoch,
    latest,
    list_checkpoints,
    load_tf_weights,
    restore,
)
from tests.checkpoints.tf2_models import small
from tests.support import ROOT, linear, same_on_every_backend, train

OLD = ROOT / "tests/fixtures/tf2"


def put(name):
    """A real checkpoint under that name: an HDF5 file, or else one in TensorFlow's format."""
    if name.endswith((".h5", ".hdf5", ".keras")):
        shutil.copy(OLD / "hdf5/weights.100.hdf5", name)
    else:
        for suffix in (".index", ".data-00000-of-00001"):
            shutil.copy(OLD / f"epochs/cp-010.ckpt{suffix}", name + suffix)


@pytest.mark.parametrize("suffix", ["", ".hdf5"])
@pytest.mark.parametrize(
    "epochs",
    [
        {"unet_256": 0},
        {"unet_128": 0, "unet_256": 0},
        {"unet_160": 0, "unet_320": 0},
        {"net_b0_64": 0, "net_b1_64": 0},
        {"model_acc_91": 0, "model_acc_92": 0},
        {"resnet_50": 0},
        {"3d_unet_64": 0},
        {"unet_weights_256": 0},
        {"cv_1": 0, "cv_2": 0},
        {"dropout_10": 0, "dropout_25": 0},
        {"fold_01": 0},
        {"fold_1": 0, "fold_2": 0},
        {"step_900": 0, "step_1000": 0},
        {"model_2024-05-01": 0},
        {"model_20240501-093000": 0, "model_20240501-093001": 0},
        {"weights.100": 100},
        {"model_007": 7},
        {"unet_256_epoch3": 3},
        {"unet_256_ep12": 12},
        {"unet_256_30epochs": 30},
        {"unet_256_003": 3},
        {"fold-1-07": 7},
        {"weights.05.0.31": 5, "weights.12.0.29": 12},
        {"lr1e-05_epochs100_epoch4": 4, "lr1e-05_epochs100_epoch7": 7},
        {"cp [a]*-003": 3},
    ],
    ids=lambda each: next(iter(each)),
)
@same_on_every_backend
def test_a_number_is_an_epoch_only_where_the_name_says_so(epochs, suffix):
    for name in epochs:
        put(name + suffix)
    found = {each.path.name: each.epoch for each in list_checkpoints(".")}
    expected = {name + suffix: epoch for name, epoch in epochs.items()}
    assert found == expected
    assert {name: latest(name).epoch for name in expected} == expected


@pytest.mark.parametrize("name", ["unet_256", "unet_256.h5"])
def test_a_file_without_an_epoch_is_named_and_can_be_restored(name):
    put(name)
    with pytest.warns(KerasxWarning, match="unet_256.*counts as 0"):
        assert current_epoch(".") == 0
    assert restore(small(), ".").path.name == name


@same_on_every_backend
def test_the_best_by_a_misspelt_monitor_is_an_error():
    train(linear(), epochs=1, saving={"monitor": "loss"})
    with pytest.raises(ValueError, match=r"one of \['loss'\].*monitor='typo'"):
        best("run", "typo")


PIECES = [
    *("epoch", "ep", "cp", "weights", "model", "step", "nan", "e-", "é", "\udcff", "\n", " "),
    *"-_.#=[]*?{}\\",
    *("0", "1", "07", "0.5", "100", "²", "٣", "2024-05-01", "9" * 40, ".index", ".h5"),
]
SUFFIXES = ["", ".h5", ".hdf5", ".keras", ".weights.h5", ".index", ".data-00000-of-00001"]


def make_something(name, rng):
    kind = rng.choice(["real", "real", "empty", "noise", "folder", "dangling", "loop"])
    if kind == "real":
        put(name)
    elif kind == "folder":
        Path(name).mkdir()
    elif kind in ("dangling", "loop"):
        Path(name).symlink_to("nowhere" if kind == "dangling" else Path(name).name)
    else:
        Path(name).write_bytes(rng.randbytes(0 if kind == "empty" else 200))


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.exhaustive)])
@same_on_every_backend
def test_any_names_give_a_checkpoint_or_a_checkpoint_error(seed):
    rng, model, restored = random.Random(seed), small(), 0
    readers = [current_epoch, best, list_checkpoints, lambda path: load_tf_weights(model, path)]
    for case in range(60):
        (folder := Path(str(case))).mkdir()
        pieces, suffix = rng.choices(PIECES, k=rng.randint(0, 5)), rng.choice(SUFFIXES)
        for _ in range(rng.randint(1, 4)):
            changed = (rng.choice(PIECES) if rng.random() < 0.3 else each for each in pieces)
            with contextlib.suppress(OSError):  # The name may be taken, or too long.
                make_something(f"{folder}/{''.join(changed)}{suffix}", rng)
        if rng.random() < 0.1:
            make_something(f"{folder}/stats.json", rng)
        with warnings.catch_warnings(action="ignore", category=KerasxWarning):
            for read in readers:
                with contextlib.suppress(CheckpointError):
                    read(folder)
            with contextlib.suppress(CheckpointError):
                assert restore(model, folder).path.parent == folder.absolute()
                restored += 1
    assert restored >= 5


@pytest.mark.parametrize("suffix", [".hdf5", ".ckpt.index"])
@same_on_every_backend
def test_listing_takes_as_much_work_for_each_file_of_many(suffix):
    """Calls are counted, as times vary. Every other file is alone of its kind."""

    def calls_for(count):
        (folder := Path(f"files{count}")).mkdir()
        for number in range(1, count + 1):
            kind = "".join(chr(ord("a") + int(digit)) for digit in str(number)) * (number % 2)
            (folder / f"{kind}_epoch{number}{suffix}").touch()
        calls = []
        sys.setprofile(lambda *_: calls.append(None))
        try:
            found = list_checkpoints(folder)
        finally:
            sys.setprofile(None)
        assert [each.epoch for each in found] == list(range(1, count + 1))
        return len(calls)

    assert calls_for(1000) < 11 * calls_for(100)


@same_on_every_backend
@pytest.mark.parametrize("suffix", ["", ".hdf5"])
def test_a_filepath_says_that_a_bare_number_is_the_epoch(suffix):
    for name in ("model_9", "model_10"):
        put(name + suffix)
    assert current_epoch("model_{epoch}.keras") == 10
