"""Trains a digit classifier. Kill it, or ask for more epochs, and it goes on where it was."""

import argparse
from pathlib import Path

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import kerasx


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
    best = arguments.output / "best.keras"
    data = kerasx.data.Batches(x, y, batch_size=32, seed=0)
    save = kerasx.callbacks.ModelCheckpoint(best, save_best_only=True, track=[data])
    history = model.fit(
        data, epochs=arguments.epochs, validation_data=(x_val, y_val), callbacks=[save]
    )

    print(kerasx.checkpoints.list_checkpoints(arguments.output))
    accuracy = history.history["val_accuracy"][-1]
    print(f"Validation accuracy after {len(history.epoch)} epochs: {accuracy:.2%}")


if __name__ == "__main__":
    main()
