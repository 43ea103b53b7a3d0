"""Each way of balancing losses on one problem with two tasks, over five seeds.

Two of scikit-learn's handwritten digits overlap in each image. One head names the left digit, and
the other restores the right one's pixels, in their own units from 0 to 16. A narrow trunk makes the
tasks compete. It prints a table, and draws the terms' gradients into the file that is named.
"""

import sys
from typing import Any

import keras
import numpy as np
from sklearn.datasets import load_digits

import kerasx

SEEDS, EPOCHS = range(5), 30
METHODS: dict[str, dict[str, Any]] = {
    "Sum": {},
    **{f"Sum, pixels weighted {weight}": {"weight": weight} for weight in (0.3, 0.1, 0.03, 0.01)},
    **{f'`weighting="{n}"`': {"weighting": n} for n in ("uncertainty", "normalized", "dwa")},
    **{f'`aggregation="{n}"`': {"aggregation": n} for n in ("pcgrad", "upgrad")},
}


def pairs(digits: np.ndarray, labels: np.ndarray, count: int) -> tuple[np.ndarray, Any]:
    left, right = np.random.default_rng(0).integers(len(digits), size=(2, count))
    images = np.zeros((count, 8, 12), "float32")
    images[:, :, :8] = digits[left]
    images[:, :, 4:] = np.maximum(images[:, :, 4:], digits[right])
    pixels = digits[right].reshape(count, 64).astype("float32")
    return images.reshape(count, -1) / 16, (labels[left], pixels)


def trained(
    seed: int, data: Any, weight: float = 1.0, weighting: str | None = None, **options: Any
) -> kerasx.models.Supervised:
    keras.utils.set_random_seed(seed)
    inputs = keras.Input((96,))
    trunk = keras.layers.Dense(24)(keras.layers.Dense(128, "relu")(inputs))
    heads = [keras.layers.Dense(10, "softmax")(trunk), keras.layers.Dense(64)(trunk)]
    terms = {
        "digit": lambda y, p: keras.losses.sparse_categorical_crossentropy(y[0], p[0]),
        "pixels": lambda y, p: keras.losses.mean_squared_error(y[1], p[1]),
    }
    model = kerasx.models.Supervised(keras.Model(inputs, heads))
    loss = kerasx.losses.Combined(terms, [1.0, weight], weighting)
    model.compile(keras.optimizers.Adam(3e-3), loss, **options)
    model.fit(*data, batch_size=128, epochs=EPOCHS, verbose=0)
    return model


def draw(history: dict[str, list[float]], file: str) -> None:
    from matplotlib.figure import Figure

    figure, epochs = Figure((8, 2.8), layout="constrained"), range(1, EPOCHS + 1)
    norms, cosines = figure.subplots(1, 2)
    for term in ("digit", "pixels"):
        norms.semilogy(epochs, history[f"{term}_gradient_norm"], label=f"{term}_gradient_norm")
    cosines.plot(epochs, history["digit_pixels_cosine"], "C2", label="digit_pixels_cosine")
    cosines.axhline(0, color="grey", linewidth=0.5)
    for axes in (norms, cosines):
        axes.set_xlabel("epoch")
        axes.legend()
    figure.savefig(file)


def main() -> None:
    digits = load_digits()
    training = pairs(digits.images[:1300], digits.target[:1300], 6400)
    images, (labels, pixels) = pairs(digits.images[1300:], digits.target[1300:], 4000)
    if sys.argv[1:]:
        draw(trained(0, training, diagnostics="terms").history.history, sys.argv[1])
    for name, options in METHODS.items():
        found = [trained(seed, training, **options).predict_on_batch(images) for seed in SEEDS]
        accuracy = [100 * np.mean(chances.argmax(1) == labels) for chances, _ in found]
        error = [np.mean((restored - pixels) ** 2) for _, restored in found]
        scores = (f"{np.mean(each):.1f} ± {np.std(each, ddof=1):.1f}" for each in (accuracy, error))
        print(f"| {name} |", " | ".join(scores), "|", flush=True)


if __name__ == "__main__":
    main()
