"""Draws the manual's pictures of a resumed run, of the rate finder and of the `kerasx` command."""

import contextlib
import io
import multiprocessing
import os
import signal
import tempfile
from pathlib import Path

import keras
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import kerasx
import kerasx.cli

HERE = Path(__file__).absolute().parent
X, Y = load_digits(return_X_y=True)
EPOCHS, KILLED_IN = 16, 6


def classifier() -> keras.Model:
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Dense(64, "relu"),
        keras.layers.Dropout(0.3),
        keras.layers.Dense(10, "softmax"),
    ]
    model = keras.Sequential([keras.Input((64,)), *layers])
    model.compile(
        keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    return model


def train(way: str, is_killed: bool = False) -> None:
    def kill(epoch: int, logs: object) -> None:
        if is_killed and epoch == KILLED_IN:
            os.kill(os.getpid(), signal.SIGKILL)

    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_end=kill),
        keras.callbacks.ReduceLROnPlateau(factor=0.3, patience=3),
        keras.callbacks.CSVLogger(f"{way}.csv", append=True),
    ]
    if way == "backup":
        callbacks.append(keras.callbacks.BackupAndRestore("backup"))
    elif way == "kerasx":
        callbacks.append(kerasx.callbacks.ModelCheckpoint("run/best.keras", save_best_only=True))
    classifier().fit(X / 16, Y, 128, EPOCHS, 0, callbacks, validation_split=0.3)


def draw_resumed_run() -> None:
    for arguments in [("straight",), ("backup", True), ("backup",), ("kerasx", True), ("kerasx",)]:
        process = multiprocessing.get_context("spawn").Process(target=train, args=arguments)
        process.start()
        process.join()
    figure = Figure((7, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="epoch", ylabel="val_loss")
    for way, label, style in [
        ("straight", "Keras, never stopped", {"color": "0.75", "linewidth": 6}),
        ("backup", "Keras's BackupAndRestore, killed", {"color": "C0", "linestyle": "--"}),
        ("kerasx", "kerasx, killed", {"color": "C3", "marker": "."}),
    ]:
        losses = [float(row.split(",")[-1]) for row in Path(f"{way}.csv").read_text().split()[1:]]
        axes.plot(range(1, EPOCHS + 1), losses, label=label, **style)
    axes.axvline(KILLED_IN + 0.5, color="black", linestyle=":", label="kill -9")
    axes.legend()
    figure.savefig(HERE / "resumed.png")


def draw_command() -> None:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        kerasx.cli.main(["show", "run"])
    figure = Figure((6.4, 2.7), facecolor="#1e1e1e")
    text = f"$ kerasx show run\n{printed.getvalue()}"
    figure.text(0.025, 0.95, text, color="white", family="monospace", va="top", parse_math=False)
    figure.savefig(HERE / "show.png", dpi=120)
    kerasx.cli.main(["plot", "run", "-m", "loss", "-m", "accuracy", "-o", str(HERE / "plot.png")])


def draw_rate_finder() -> None:
    sweep = kerasx.find_learning_rate(classifier(), X / 16, Y, batch_size=128)
    axes = Figure((6, 3), layout="constrained").add_subplot()
    sweep.plot(HERE / "rate-finder.png", axes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        draw_resumed_run()
        draw_command()
        draw_rate_finder()
