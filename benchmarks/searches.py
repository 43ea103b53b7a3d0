"""A search's time and memory, beside keras-tuner's. Each search is a script of its own.

`searches.py time` or `searches.py memory` measures one of the two.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

SCRIPT = """
import sys
import keras, keras_tuner, kerasx, numpy as np

library, workers, trials, rows, epochs = sys.argv[1], *map(int, sys.argv[2:])

def build(hp):
    layers = [keras.layers.Dense(hp.Int(f"width{n}", 32, 128), "relu") for n in range(2)]
    model = keras.Sequential([keras.Input((64,)), *layers, keras.layers.Dense(10, "softmax")])
    rate = hp.Float("rate", 1e-4, 1e-2, sampling="log")
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
    return model

x = np.random.default_rng(0).normal(size=(rows, 64)).astype("float32")
tuners, own = (keras_tuner, {}) if library == "stock" else (kerasx.tuning, {"workers": workers})
tuner = tuners.RandomSearch(build, "val_loss", max_trials=trials, seed=1, **own)
tuner.search(x, x[:, :10].argmax(1), epochs=epochs, validation_split=0.2, verbose=0)
assert len(tuner.oracle.get_best_trials(trials)) == trials
"""
# With so many rows, a trial takes two or three seconds.
ROWS = {"tensorflow": 12_000, "jax": 32_000, "torch": 6_000}


def started(folder: str, *arguments: object) -> subprocess.Popen:
    Path(folder, "script.py").write_text(SCRIPT)
    return subprocess.Popen([sys.executable, "script.py", *map(str, arguments)], cwd=folder)


def seconds_of(library: str, workers: int, backend: str) -> tuple[float, float]:
    """The script's time, and how many cores it has kept busy."""
    with tempfile.TemporaryDirectory() as folder:
        start = os.times()
        assert started(folder, library, workers, 40, ROWS[backend], 4).wait() == 0
        _, _, user, system, elapsed = (b - a for a, b in zip(start, os.times(), strict=True))
        return elapsed, (user + system) / elapsed


def memory_of(script: subprocess.Popen) -> int:
    """Memory that the processes share is counted once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(script.pid)
        for process in (root, *root.children(recursive=True)):
            total += process.memory_full_info().pss
    return total


def peaks_of(library: str, workers: int) -> tuple[int, int]:
    """The most memory up to the 30th trial, and up to the 300th."""
    early = peak = 0
    with tempfile.TemporaryDirectory() as folder:
        script = started(folder, library, workers, 300, 80, 1)
        while script.poll() is None:
            peak = max(peak, memory_of(script))
            early = peak if len(list(Path(folder).glob("*/trial_*"))) <= 30 + workers else early
            time.sleep(1)
    assert script.returncode == 0
    return early, peak


def main(parts: list[str]) -> None:
    import keras

    backend = keras.backend.backend()
    if "time" in parts:
        stock, cores = seconds_of("stock", 1, backend)
        print(f"[{backend}] keras-tuner: {stock:.0f} s on {cores:.2f} cores")
        for workers in (1, 2):
            elapsed, cores = seconds_of("kerasx", workers, backend)
            print(f"[{backend}] workers={workers}: {elapsed / stock:.2f}x on {cores:.2f} cores")
    if "memory" in parts:
        for library, workers in [("kerasx", 1), ("kerasx", 2), ("stock", 1)]:
            early, peak = peaks_of(library, workers)
            sizes = f"{early >> 20} MB after 30 trials, {peak >> 20} MB after 300"
            print(f"[{backend}] {library}, workers={workers}: {sizes}: {peak / early:.2f}x")


if __name__ == "__main__":
    main(sys.argv[1:] or ["time", "memory"])
