"""Finds a digit on a canvas and names it, with losses that see both classes and boxes."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops
from matplotlib.patches import Rectangle

import kerasx

import common

CANVAS = 24
Pair = tuple[Any, Any]  # Classes or their logits, and boxes: left, top, right, bottom, from 0 to 1.


def paste(batch: common.Rows, rng: np.random.Generator) -> tuple[np.ndarray, Pair]:
    """Puts each digit, at its own size or twice that, somewhere on a noisy canvas."""
    canvases = rng.uniform(0, 0.1, (len(batch[0]), CANVAS, CANVAS, 1))
    boxes = []
    for canvas, digit in zip(canvases, batch[0], strict=True):
        zoom = rng.integers(1, 3)
        size = 8 * zoom
        left, top = rng.integers(0, CANVAS - size + 1, 2)
        canvas[top : top + size, left : left + size] += digit.repeat(zoom, 0).repeat(zoom, 1)
        boxes.append([left, top, left + size, top + size])
    return canvases, (batch[1], np.array(boxes) / CANVAS)


def overlap(first: Any, second: Any) -> Any:
    """Intersection over union."""

    def area(near: Any, far: Any) -> Any:
        return ops.prod(ops.relu(far - near), axis=1)

    (near, far), (other_near, other_far) = (ops.split(each, 2, axis=1) for each in (first, second))
    shared = area(ops.maximum(near, other_near), ops.minimum(far, other_far))
    return shared / (area(near, far) + area(other_near, other_far) - shared)


@keras.saving.register_keras_serializable("detector")
def naming(labels: Pair, predictions: Pair) -> Any:
    return ops.sparse_categorical_crossentropy(labels[0], predictions[0], from_logits=True)


@keras.saving.register_keras_serializable("detector")
def placing(labels: Pair, predictions: Pair) -> Any:
    return ops.sum(ops.abs(labels[1] - predictions[1]), axis=1)


@keras.saving.register_keras_serializable("detector")
def detecting(labels: Pair, predictions: Pair) -> Any:
    """A box counts as much as its class is believed."""
    return 1 - ops.exp(-naming(labels, predictions)) * overlap(labels[1], predictions[1])


def build_detector() -> keras.Model:
    features = canvas = keras.Input((CANVAS, CANVAS, 1))
    for width, stride in [(16, 1), (32, 2), (64, 2), (64, 1)]:
        features = layers.Conv2D(width, 3, stride, padding="same", activation="relu")(features)
    logits = layers.Dense(10, dtype="float32")(layers.GlobalMaxPooling2D()(features))
    boxes = layers.Dense(4, dtype="float32")(layers.Flatten()(features))
    return keras.Model(canvas, (logits, boxes))


def main() -> None:
    parser = common.command_line("mixed_precision_detector", __doc__)
    parser.add_argument("--precision", choices=["float32", "mixed_float16"], default="float32")
    parser.add_argument("--steps", type=common.positive, help="the run's total")
    parser.add_argument("--save-every", type=common.positive, metavar="STEPS")
    parser.add_argument("--keep", type=common.positive, default=3, metavar="CHECKPOINTS")
    parser.add_argument("--export-every", type=common.positive, metavar="EPOCHS")
    parser.add_argument("--overwrite", action="store_true", help="delete the run's checkpoints")
    arguments = parser.parse_args()
    output, quick = arguments.output, arguments.quick
    steps = arguments.steps or (32 if quick else 3000)

    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(arguments.precision)
    (x, y), validation = common.digits()
    rows = 160 if quick else None
    data = kerasx.data.Batches(x[:rows], y[:rows], batch_size=32, seed=0, transform=paste)
    model = kerasx.models.Supervised(build_detector())
    rate = keras.optimizers.schedules.ExponentialDecay(3e-3, decay_steps=1000, decay_rate=0.4)
    model.compile(keras.optimizers.Adam(rate), [naming, placing, detecting])
    resume = "overwrite" if arguments.overwrite else True
    callbacks = [
        kerasx.callbacks.StopAt(steps=steps),
        kerasx.callbacks.TensorBoard(output / "logs", update_freq=1),
        kerasx.callbacks.ModelCheckpoint(
            output / "checkpoints",
            save_freq=arguments.save_every or (4 if quick else 200),
            max_to_keep=arguments.keep,
            resume=resume,
            metadata={"precision": arguments.precision},
        ),
        kerasx.callbacks.ModelCheckpoint(
            output / "models/epoch-{epoch:03d}.keras",
            every_n_epochs=arguments.export_every or (2 if quick else 20),
            resume=resume,
        ),
    ]
    model.fit(
        data, epochs=steps, callbacks=callbacks, verbose=2
    )  # StopAt ends the run long before.

    canvases, (classes, boxes) = paste(validation, np.random.default_rng(0))
    logits, found = model.predict(canvases, verbose=0)
    names = logits.argmax(axis=1)
    figure = common.picture_grid(canvases[:16], [f"a {name}" for name in names[:16]], columns=8)
    for axes, (left, top, right, bottom) in zip(figure.axes, found * CANVAS - 0.5, strict=False):
        axes.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, color="red"))
    iou = ops.convert_to_numpy(overlap(boxes.astype("float32"), found)).mean()
    common.save_result(
        figure, output, f"Accuracy {np.mean(names == classes):.1%}, mean IoU {iou:.2f}"
    )


if __name__ == "__main__":
    main()
