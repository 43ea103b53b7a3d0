"""How a save, a listing and a restart grow from a job's usual size to ten times that."""

import contextlib
import io
import statistics
import tempfile
from pathlib import Path

import keras
import numpy as np
from checkpoint import Stalls
from measure import report, seconds

import kerasx
from kerasx._resume._fits_so_far import by_folder
from kerasx.callbacks import ModelCheckpoint


class Scalars(keras.Model):
    """Has many variables that cost nothing to train."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.scale = self.add_weight(shape=(), initializer="ones")
        self.others = [self.add_weight((), "zeros", trainable=False) for _ in range(count - 1)]

    def call(self, x: np.ndarray) -> np.ndarray:
        return x * self.scale

    def save_weights(self, filepath: str) -> None:
        """The job is to keep track of many files, and not to write them."""
        Path(filepath).touch()


def job(epochs: int = 12, variables: int = 1, rows: int = 2, files: bool = False) -> dict:
    x = np.ones((rows, 1), "float32")
    with tempfile.TemporaryDirectory() as folder:
        filepath = f"{folder}/{{epoch}}.weights.h5" if files else folder

        def fit(stalls: Stalls) -> float:
            (model := Scalars(variables)).compile("sgd", "mse")
            save = ModelCheckpoint(
                filepath, save_weights_only=True, background=False, ignore=[stalls]
            )
            callbacks = [stalls, save, keras.callbacks.CSVLogger(f"{folder}/log.csv")]
            return seconds(lambda: model.fit(x, x, rows, epochs, 0, callbacks))

        fit(stalls := Stalls())
        by_folder.clear()  # The next `fit` is as a new process's.
        state = kerasx.checkpoints.latest(filepath).path
        new = [path for path in state.rglob("*") if path.is_file() and path.stat().st_nlink == 1]
        return {
            "save": statistics.median(stalls.times[-100:]),
            "listing": min(
                seconds(lambda: kerasx.checkpoints.list_checkpoints(filepath)) for _ in range(5)
            ),
            "restart": fit(Stalls()),
            "written by a save": sum(
                path.stat().st_size for path in new if path.parent.name != "pieces"
            ),
        }


if __name__ == "__main__":
    for name, size, others in [
        ("epochs", 10_000, {}),
        ("epochs", 10_000, {"files": True}),
        ("variables", 5_000, {}),
        ("rows", 1_000_000, {}),
    ]:
        with contextlib.redirect_stdout(io.StringIO()):
            jobs = {f"{count:,}": job(**{name: count}, **others) for count in (size, size // 10)}
        for what in next(iter(jobs.values())):
            results = {count: [figures[what]] for count, figures in jobs.items()}
            unit = "kB" if what.startswith("written") else "ms"
            report(f"{what}, by {'kept files' if others else name}", results, *results, unit)
