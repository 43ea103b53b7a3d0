"""Kills a run twice, with Keras's callbacks and with kerasx's, for a look in TensorBoard."""

import argparse
import multiprocessing
import os
import signal
from pathlib import Path

import keras
import sklearn.datasets

import kerasx


def train(library: str, folder: Path, kill_in_epoch: int | None) -> None:
    keras.utils.set_random_seed(0)
    x, y = sklearn.datasets.load_digits(return_X_y=True)
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    if library == "keras":
        board = keras.callbacks.TensorBoard(folder / "logs", update_freq=5)
        save = keras.callbacks.BackupAndRestore(str(folder / "backup"))
    else:
        board = kerasx.callbacks.TensorBoard(folder / "logs", update_freq=5)
        save = kerasx.callbacks.ModelCheckpoint(folder / "state")

    def kill(epoch: int, logs: dict[str, float]) -> None:
        if epoch == kill_in_epoch:
            os.kill(os.getpid(), signal.SIGKILL)

    killer = keras.callbacks.LambdaCallback(on_epoch_end=kill)
    model.fit(x / 16, y, epochs=12, callbacks=[board, killer, save], verbose=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/tensorboard_restart"))
    output = parser.parse_args().output
    for library in ("keras", "kerasx"):
        for kill_in_epoch in (5, 9, None):
            arguments = (library, output / library, kill_in_epoch)
            process = multiprocessing.get_context("spawn").Process(target=train, args=arguments)
            process.start()
            process.join()
    print(f"Now run: tensorboard --logdir {output}")


if __name__ == "__main__":
    main()
