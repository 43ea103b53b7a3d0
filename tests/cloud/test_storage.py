"""What every storage promises, whether it is the local disk or a bucket."""

import random
from pathlib import Path

import numpy as np
import pytest

from kerasx._fit._clock import Clock
from kerasx.checkpoints._filepath import Filepath
from kerasx.checkpoints._storage import _commit, _format, _pieces, _seam, _store
from kerasx.checkpoints._storage._kept_files import KeptFiles
from tests.cloud.runs import new_machine

# No backend takes part in this.
pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

STEADY = np.arange(20_000, dtype="float32")


class Machine:
    """Starts with no more than what has lasted."""

    def __init__(self, where, options):
        new_machine()
        self.filepath = Filepath(f"{where}/my run é/{{epoch}}.keras", options)
        self.filepath.refresh()
        self.root, self.storage = self.filepath.root, self.filepath.storage
        self.store = _store.Store(self.filepath.store_folder)
        self.kept = KeptFiles(self.store.folder, self.root)

    def __enter__(self):
        self.lock = self.store.lock()
        self.release = self.storage.claim(self.store.folder, self.root, _seam.Limits())
        return self

    def __exit__(self, *error):
        self.storage.wait()
        self.release()
        self.lock.release()

    def save(self, step):
        name, arrays = _store.state_name(0, Clock(step, step)), {"a": STEADY, "b": np.array(step)}
        digests = {"a": _pieces.digest(STEADY)}
        _format.write_state(self.store.folder / name, {}, arrays, _pieces.Pieces(), None, digests)

    def write(self, name, text):
        with _commit.committing(self.root / name, self.store.folder) as staged:
            staged.write_text(text)

    def contents(self):
        files = sorted(self.root.glob("*.keras"))
        self.storage.fetch(*files)
        states = [each.read_arrays() for each in _store.sound_states(self.store.states())]
        assert all(np.array_equal(each["a"], STEADY) for each in states)
        return [int(np.asarray(each["b"])) for each in states], {
            n.name: n.read_text() for n in files
        }


@pytest.fixture(params=["disk", "file", "memory", "s3"])
def machine(request, tmp_path):
    if request.param == "s3":
        place = request.getfixturevalue("bucket"), request.getfixturevalue("minio").options
    else:
        start = {"disk": "", "file": "file://", "memory": "memory://machines"}[request.param]
        place = f"{start}{tmp_path}".replace("[", "").replace("]", ""), None
    return lambda: Machine(*place)


def test_a_new_place_is_empty(machine):
    assert not machine().store.exists()
    assert machine().contents() == ([], {})


@pytest.mark.parametrize("seed", range(2))
def test_all_that_is_committed_lasts_and_all_that_is_deleted_is_gone(machine, seed):
    rng, steps, files = random.Random(seed), [], {}
    for _ in range(3):
        with machine() as writer:
            for _ in range(12):
                name = f"{rng.randrange(3)}.keras"
                match rng.randrange(4):
                    case 0:
                        steps.append(steps[-1] + 1 if steps else 1)
                        writer.save(steps[-1])
                    case 1:
                        steps = sorted({*rng.sample(steps, len(steps) // 2), *steps[-1:]})
                        writer.store.keep_only(_store.state_name(0, Clock(n, n)) for n in steps)
                    case 2:
                        files[name] = str(rng.random())
                        writer.write(name, files[name])
                    case 3:
                        files.pop(name, None)
                        Path(writer.root, name).unlink(missing_ok=True)
                if rng.random() < 0.5:
                    writer.storage.publish()
        assert machine().contents() == (steps, files)


def test_kept_files_are_put_back(machine):
    first, second = (_store.state_name(0, Clock(n, n)) for n in (1, 2))
    with machine() as writer:
        writer.write("1.keras", "early")
    with machine() as writer:
        writer.kept.keep(first, ["1.keras"])
        writer.write("1.keras", "late")
        writer.write("2.keras", "later")
    with machine() as writer:
        writer.kept.keep(second, ["1.keras", "2.keras"])
        writer.kept.put_back(first)
    assert machine().contents()[1] == {"1.keras": "early"}
    with machine() as writer:
        writer.kept.put_back(second)
        writer.kept.release(second)
    assert machine().contents()[1] == {"1.keras": "late", "2.keras": "later"}
    assert [each.name for each in machine().store.folder.glob("kept/*")] == [first]


def test_the_record_of_the_start_lasts(machine):
    with machine() as writer:
        writer.store.write_origin({"note": "é"})
    assert machine().store.origin() == {"note": "é"}
