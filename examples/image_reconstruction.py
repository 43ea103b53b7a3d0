"""Learns a sensor that takes few measurements of a photograph, and a network that restores it.

It goes on with the group's run of the same note, if there is one.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
import sklearn.datasets
from keras import layers, ops

import kerasx

import common

PATCH = 32
RECORD = "arguments.json"


class Sensor(keras.Layer):
    """Eight noisy measurements for each 4x4 block of 48 values."""

    def __init__(self) -> None:
        super().__init__()
        self.measure = layers.Conv2D(8, 4, strides=4, activation="tanh")
        self.noise = layers.GaussianNoise(0.01)

    def call(self, images: Any, training: bool = False) -> Any:
        measurements = self.measure(images - 0.5)
        kerasx.summary.scalar("sensor/spread", ops.std(measurements))
        kerasx.summary.image("sensor/scene", images)
        return self.noise(measurements, training=training)


class Restorer(keras.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.mix = layers.Conv2D(48, 3, padding="same", activation="relu")
        self.expand = layers.Conv2DTranspose(3, 4, strides=4)

    def call(self, measurements: Any) -> Any:
        images = self.expand(self.mix(measurements)) + 0.5
        kerasx.summary.image("restorer/result", images)
        return images


class Camera(kerasx.models.StepModel):
    def __init__(self) -> None:
        super().__init__()
        self.sensor, self.restorer = Sensor(), Restorer()

    def call(self, images: Any, training: bool = False) -> Any:
        return self.restorer(self.sensor(images, training=training))

    def train_step(self, images: Any) -> Any:
        def error() -> Any:
            return ops.mean(ops.square(self(images, training=True) - images))

        # They take turns, so the logged `loss` is the sum of two errors.
        self.minimize(error, self.sensor, optimizer="sensor")
        return {"error": self.minimize(error, self.restorer, optimizer="restorer")}


def patches(count: int, columns: slice, seed: int) -> np.ndarray:
    photographs = np.stack(sklearn.datasets.load_sample_images().images)[:, :, columns]
    rng, (_, height, width, _) = np.random.default_rng(seed), photographs.shape
    corners = rng.integers(0, [2, height - PATCH, width - PATCH], (count, 3))
    cut = [photographs[n, top : top + PATCH, left : left + PATCH] for n, top, left in corners]
    return np.stack(cut).astype("float32") / 255


def run_folder(arguments: argparse.Namespace) -> Path:
    """That of the group's run with this note, or a new one."""
    group = arguments.output / arguments.group
    earlier = [each for each in group.glob("*") if each.name.partition("_")[2] == arguments.note]
    return max(earlier, default=group / f"{time.strftime('%Y%m%d-%H%M%S')}_{arguments.note}")


def main() -> None:
    parser = common.command_line("image_reconstruction", __doc__)
    parser.add_argument("--group", default="camera", help="a folder for related runs")
    parser.add_argument("--note", default="plain", help="ends the name of the run's folder")
    parser.add_argument("--epochs", type=common.positive, help="the run's total")
    parser.add_argument("--summary-every", type=common.positive, metavar="STEPS")
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--resume", type=Path, metavar="RUN", help="go on with this run")
    start.add_argument("--start-from", type=Path, metavar="RUN", help="a new run from its weights")
    arguments = parser.parse_args()
    given = arguments.resume or arguments.start_from
    if given and not (given / RECORD).is_file():
        parser.error(f"{given} is not a run's folder: it has no {RECORD}")
    folder = arguments.resume or run_folder(arguments)
    folder.mkdir(parents=True, exist_ok=True)
    # A run keeps the arguments that it began with, unless they are given anew.
    record = folder / RECORD
    saved = json.loads(record.read_bytes()) if record.exists() else {}
    if saved and arguments.start_from and saved["start_from"] != str(arguments.start_from):
        parser.error(f"{folder} began otherwise. Give the new run a --note of its own")
    for name in ("epochs", "summary_every", "quick", "start_from"):
        setattr(arguments, name, getattr(arguments, name) or saved.get(name))
    record.write_text(json.dumps(vars(arguments), default=str, indent=2), encoding="utf-8")
    quick = arguments.quick

    keras.utils.set_random_seed(0)
    scenes, unseen = patches(64 if quick else 2048, slice(480), 0), patches(64, slice(480, None), 1)
    model = Camera()
    model(scenes[:1])
    if arguments.start_from and not kerasx.checkpoints.latest(folder):
        kerasx.checkpoints.restore(model, arguments.start_from, weights_only=True)
    model.compile({"sensor": keras.optimizers.Adam(5e-4), "restorer": keras.optimizers.Adam(2e-3)})
    callbacks = [
        kerasx.callbacks.TensorBoard(
            folder / "logs",
            update_freq=arguments.summary_every or (4 if quick else 100),
            profile_batch=3,
        ),
        kerasx.callbacks.ModelCheckpoint(
            folder / "cp-{epoch:03d}.weights.h5",
            save_weights_only=True,
            every_n_epochs=5,
        ),
    ]
    model.fit(
        scenes, epochs=arguments.epochs or (10 if quick else 40), callbacks=callbacks, verbose=2
    )

    restored = model.predict(unseen, verbose=0)
    psnr = -10 * np.log10(np.mean(np.square(restored - unseen)))
    busiest = np.argsort(unseen.std(axis=(1, 2)).mean(axis=1))[-8:]
    images = np.concatenate([unseen[busiest], restored[busiest]])
    figure = common.picture_grid(images, ["scene"] * 8 + ["restored"] * 8, columns=8)
    common.save_result(figure, folder, f"PSNR {psnr:.1f} dB on unseen parts of the photographs")


if __name__ == "__main__":
    main()
