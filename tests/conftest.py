import collections
import gc
import json
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from kerasx.cli import main

pytest_plugins = ["tests.cloud.fixtures"]

# The tests sync thousands of small files, which a busy disk can hold up for minutes.
if os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 4 << 30:
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm")
# Test processes share few cores, and PyTorch's threads would spin on them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Tiny models take far longer to compile than to run, and most tests share theirs.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# The trackers must reach no other host.
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="1")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
# Stock data workers hang if they collect TensorFlow iterators that earlier tests have dropped.
os.register_at_fork(after_in_child=gc.freeze)


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error::kerasx.KerasxWarning")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory()
        config.add_cleanup(cache.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache.name


def pytest_addoption(parser):
    parser.addoption(
        "--passed-tests",
        type=Path,
        help="a file that notes the tests that pass on each set-up, which later runs leave out",
    )


def _name_in_notes(test):
    set_up = (os.environ.get(name) for name in ("KERAS_BACKEND", "PYTHONPATH"))
    return json.dumps([*set_up, test.nodeid])


def _mark_later_cases(items):
    from tests.support import BACKEND

    counts = collections.Counter()
    for each in items:
        number, later = counts[each.function], each.get_closest_marker("later_cases")
        counts[each.function] += 1
        if not (later and number):
            continue
        for name in later.args:
            each.add_marker(name)
        is_on_all = not any(map(each.get_closest_marker, ("exhaustive", "skipif")))
        if is_on_all and ("torch", "tensorflow", "jax")[number % 3] != BACKEND:
            each.add_marker("lengthy")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    _mark_later_cases(items)
    if (notes := config.getoption("--passed-tests")) and notes.exists():
        passed = set(notes.read_text().splitlines())
        items[:] = [each for each in items if _name_in_notes(each) not in passed]


def pytest_terminal_summary(terminalreporter, config):
    if (notes := config.getoption("--passed-tests")) and not hasattr(config, "workerinput"):
        with notes.open("a") as file:
            for report in terminalreporter.stats.get("passed", ()):
                print(_name_in_notes(report), file=file)


def pytest_collection_finish():
    from tests.support import make_quick

    make_quick()


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    from tests.support import restart

    monkeypatch.chdir(tmp_path)
    yield
    restart()


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_is_not_ignored():
    """A shell's background jobs ignore it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def mixed_float16():
    import keras

    keras.config.set_dtype_policy("mixed_float16")
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture
def command(capsys):
    """Returns what `kerasx` prints, and checks its exit status."""

    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in arguments else printed.out + printed.err

    return run
