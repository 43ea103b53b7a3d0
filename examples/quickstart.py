"""Trains a digit classifier. Kill it, or ask for more epochs, and it goes on where it was.

It is an ordinary Keras script, but for the import of `ModelCheckpoint`.
"""

import argparse
import hashlib
from pathlib import Path

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from kerasx.callbacks import ModelCheckpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/quickstart"), metavar="DIR")
    parser.add_argument("--epochs", type=int, default=20, help="the run's total")
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error(f"--epochs must be at least 1, not {arguments.epochs}")

    keras.utils.set_random_seed(0)
    images, labels = load_digits(return_X_y=True)
    x, x_val, y, y_val = train_test_split(images / 16, labels, test_size=0.2, random_state=0)
    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(256, activation="relu"),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(
        keras.optimizers.Adam(5e-3), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )

    arguments.output.mkdir(parents=True, exist_ok=True)
    callbacks = [
        ModelCheckpoint(arguments.output / "best.keras", save_best_only=True),
        keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=2),
    ]
    history = model.fit(
        x,
        y,
        epochs=arguments.epochs,
        validation_data=(x_val, y_val),
        callbacks=callbacks,
        verbose=2,
    )

    accuracy = history.history["val_accuracy"][-1]
    print(f"Validation accuracy after {len(history.epoch)} epochs: {accuracy:.2%}")
    weights = b"".join(each.tobytes() for each in model.get_weights())
    print(f"weights {hashlib.sha256(weights).hexdigest()[:32]}")


if __name__ == "__main__":
    main()
