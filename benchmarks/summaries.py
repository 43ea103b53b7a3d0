"""A step with kerasx's TensorBoard at `update_freq=100`, to one with Keras's."""

import functools
import tempfile

import keras
import numpy as np
from measure import epoch_time, in_turns, report, small_cnn

import kerasx

STEPS = 200


def small_dense() -> keras.Model:
    layers = [keras.Input((28, 28, 1)), keras.layers.Flatten(), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential(layers)
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def step_time(model: keras.Model, board: type, *data: np.ndarray) -> float:
    with tempfile.TemporaryDirectory() as folder:
        callbacks = (board(folder, update_freq=100),)
        return epoch_time(model, *data, batch_size=16, epochs=2, callbacks=callbacks) / STEPS


def main() -> None:
    rng = np.random.default_rng(0)
    data = rng.random((16 * STEPS, 28, 28, 1), "float32"), rng.integers(0, 10, 16 * STEPS)
    boards = {"kerasx": kerasx.callbacks.TensorBoard, "Keras": keras.callbacks.TensorBoard}
    for build in (small_dense, small_cnn):
        contenders = {n: functools.partial(step_time, build(), b, *data) for n, b in boards.items()}
        report(f"TensorBoard, {build.__name__}", in_turns(contenders, 5), "kerasx", "Keras", "us")


if __name__ == "__main__":
    main()
