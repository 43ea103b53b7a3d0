"""Damage to what kerasx reads is an error of its own or a fall-back, and nothing else."""

import contextlib
import random
import shutil
import warnings
from pathlib import Path

import pytest

import kerasx
from kerasx import KerasxWarning, checkpoints
from kerasx.checkpoints._filepath import Filepath
from tests.support import linear, outcome, restart, train

READERS = [checkpoints.latest, checkpoints.best, checkpoints.list_checkpoints]
INSERTS = [b"[" * 100_000, b"null", b"NaN", b"1e999", b"9" * 5000, b'"', b"\xff", b"\0", b"{}"]


def damaged(data, rng):
    start = rng.choice([rng.randrange(len(data)), rng.randrange(40)])
    end = start + rng.choice([0, 1, 1, 9, len(data)])
    middle = rng.choice([*INSERTS, b"", rng.randbytes(end - start), bytes(end - start)])
    return data[:start] + middle + data[end:]


def scribbles(pieces, count):
    rng = random.Random(0)
    return ("".join(rng.choices(pieces, k=rng.randrange(1, 8))) for _ in range(count))


@pytest.mark.filterwarnings("ignore::kerasx.KerasxWarning")
@pytest.mark.lengthy
def test_damaged_files():
    train(linear(), "run/m.keras", saving={"monitor": "loss"}, epochs=2)
    sound, rng = checkpoints.list_checkpoints("run"), random.Random(0)
    paths = sorted([*Path("run").rglob("*.json"), *Path("run").rglob("*.safetensors")])
    for _ in range(400):
        path = rng.choice(paths)
        data = path.read_bytes()
        path.write_bytes(rng.choice([damaged(data, rng)] * 9 + rng.sample(INSERTS, 1)))
        for read in READERS:
            with contextlib.suppress(checkpoints.CheckpointError):
                found = read("run")
                assert all(each in sound for each in (found if read is READERS[2] else [found]))
        path.write_bytes(data)


@pytest.mark.parametrize("digit", "0357")
@pytest.mark.lengthy
def test_an_altered_digit_of_the_version_is_damage(digit):
    train(whole := linear(), "whole")
    train(linear(), epochs=2)
    path = checkpoints.latest("run").path / "state.json"
    path.write_text(path.read_text().replace('"format":4', f'"format":{digit}'))
    restart()
    with pytest.warns(KerasxWarning, match="Passing over a damaged checkpoint"):
        train(resumed := linear())
    assert outcome(resumed) == outcome(whole)


@pytest.mark.lengthy
def test_strange_names_beside_the_states():
    train(linear(), epochs=2)
    pieces = ["epoch-", "-step-", "phase-", "0", "1", "-", "²", "٣", ".state", "9" * 30, "\n", " "]
    odd = {"epoch-9-step-99", "phase-0-epoch-9-step-1", "epoch-٩-step-٩٩", "kerasx.json.state"}
    for number, name in enumerate(sorted({*scribbles(pieces, 300), *odd})):
        Path("run", name).mkdir() if number % 2 or name in odd else Path("run", name).touch()
    with warnings.catch_warnings(action="ignore", category=KerasxWarning):
        assert [each.epoch for each in checkpoints.list_checkpoints("run")] == [1, 2]
        assert train(linear()).epoch == [0, 1, 2]


@pytest.mark.lengthy
def test_a_filepath_is_refused_or_finds_its_own_files():
    pieces = [*"{}{}/.:![]*a0 é\0", "{epoch}", "{epoch:02d}", "{a/b:.2f}", "{loss:z}", "x" * 300]
    found = 0
    for text in scribbles(pieces, 1500):
        try:
            filepath = Filepath(f"run/x{text}.keras")
        except ValueError as error:
            assert "filepath=" in str(error)
            continue
        values = {name: 3 if name == "epoch" else 0.5 for name in filepath.fields}
        path = filepath.root / filepath.format(values)
        if "/../" not in text and len(text) < 100 and "!" not in text:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            assert path in filepath.matches(), text
            shutil.rmtree("run")
            found += 1
    assert found > 200


@pytest.mark.lengthy
def test_a_pattern_is_refused_or_freezes_something():
    model = linear()
    pieces = [*"()[]{}*+?|\\^$.,/ é", "dense", "(?P<", "(?i)", "\\1", "{99999999999}"]
    for pattern in scribbles(pieces, 500):
        try:
            with warnings.catch_warnings(action="ignore"):
                kerasx.freeze(model, pattern)
        except ValueError:
            assert model.trainable_weights
        else:
            assert not model.trainable_weights, pattern
            kerasx.unfreeze(model, ".*")
