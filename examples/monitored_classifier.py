"""A classifier that is evaluated by steps, and keeps its best model by each of two metrics.

Ctrl-C or SIGTERM saves it. Run it again, and it restores itself, though it starts unbuilt.
"""

from typing import Any

import keras
from keras import layers, ops

import kerasx

import common


class Classifier(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.dropout = layers.Dense(128, "relu"), layers.Dropout(0.3)
        self.head = layers.Dense(10, "softmax")

    def call(self, images: Any, training: bool = False) -> Any:
        return self.head(
            self.dropout(self.hidden(ops.reshape(images, (-1, 64))), training=training)
        )


def entropy(labels: Any, probabilities: Any) -> Any:
    return -ops.sum(probabilities * ops.log(probabilities + 1e-7), axis=1)


def main() -> None:
    parser = common.command_line("monitored_classifier", __doc__)
    parser.add_argument("--epochs", type=common.positive, help="the run's total")
    parser.add_argument("--evaluate-every", type=common.positive, metavar="STEPS")
    arguments = parser.parse_args()
    output, quick = arguments.output, arguments.quick

    keras.utils.set_random_seed(0)
    training, validation = common.digits()
    # Asking for confident answers helps only once most of them are right.
    rising = keras.optimizers.schedules.PolynomialDecay(
        0.0, decay_steps=1000, end_learning_rate=0.2
    )
    terms = {"crossentropy": "sparse_categorical_crossentropy", "entropy": entropy}
    model = kerasx.models.Supervised(Classifier())
    loss = kerasx.losses.Combined(terms, {"crossentropy": 1.0, "entropy": rising})
    model.compile(keras.optimizers.Adam(3e-3), loss, metrics=["accuracy"])

    every = arguments.evaluate_every or (4 if quick else 40)
    evaluate = kerasx.callbacks.EvaluateEvery(validation, every, at_start=True, batch_size=320)
    slow_down = keras.callbacks.ReduceLROnPlateau("crossentropy_loss", 0.5, patience=3, mode="min")
    monitors = ["val_accuracy", "val_crossentropy_loss"]
    bests = [
        kerasx.callbacks.ModelCheckpoint(
            output / f"best_{monitor}.weights.h5",
            monitor,
            save_best_only=True,
            save_weights_only=True,
        )
        for monitor in monitors
    ]
    callbacks = [
        evaluate,
        slow_down,
        kerasx.callbacks.TensorBoard(output / "logs", update_freq=every),
        *bests,
    ]
    batch_size, epochs = 256 if quick else 32, arguments.epochs or (2 if quick else 40)
    model.fit(*training, batch_size=batch_size, epochs=epochs, callbacks=callbacks, verbose=2)

    steps = [step for step, _ in evaluate.results]
    curves = {name: (steps, [logs[name] for _, logs in evaluate.results]) for name in monitors}
    found = {name: kerasx.checkpoints.best(output, name) for name in monitors}
    news = [
        f"{name} {each.logs[name]:.3f} at step {each.step}" for name, each in found.items() if each
    ]
    common.save_result(common.picture_of_curves(curves, "step"), output, f"Best {', '.join(news)}")


if __name__ == "__main__":
    main()
