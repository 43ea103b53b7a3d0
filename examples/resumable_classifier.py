"""An image classifier on a `tf.data` pipeline and all devices, which goes on where it was."""

import keras
import tensorflow as tf
from keras import layers

import kerasx

import common


def build_model() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Conv2D(32, 3, activation="relu"),
            layers.Conv2D(32, 3, activation="relu"),
            layers.Flatten(),
            layers.Dropout(0.3),
            layers.Dense(10, activation="softmax"),
        ]
    )


def main() -> None:
    parser = common.command_line("resumable_classifier", __doc__)
    parser.add_argument("--epochs", type=common.positive, help="the run's total")
    parser.add_argument("--batch-size", type=common.positive, default=64, help="over all devices")
    parser.add_argument("--validate-every", type=common.positive, default=2, metavar="EPOCHS")
    parser.add_argument("--progress", choices=["batch", "epoch"], default="epoch")
    arguments = parser.parse_args()
    output, batch_size = arguments.output, arguments.batch_size
    epochs = arguments.epochs or (4 if arguments.quick else 30)
    steps_per_epoch = 5 if arguments.quick else 40

    keras.utils.set_random_seed(0)
    training, validation = common.digits()
    rows = tf.data.Dataset.from_tensor_slices(training).cache().shuffle(2048, seed=0).repeat()
    data = rows.batch(batch_size)
    validation_data = tf.data.Dataset.from_tensor_slices(validation).batch(batch_size)
    with kerasx.distribute.scope(batch_size):
        model = build_model()
        # Of the step alone, so that a larger --epochs goes on with the same curve.
        rate = keras.optimizers.schedules.ExponentialDecay(3e-3, decay_steps=400, decay_rate=0.5)
        top_3 = keras.metrics.SparseTopKCategoricalAccuracy(3, name="top_3")
        model.compile(
            keras.optimizers.Adam(rate),
            "sparse_categorical_crossentropy",
            metrics=["accuracy", top_3],
        )
        history = model.fit(
            data,
            epochs=epochs,
            steps_per_epoch=steps_per_epoch,
            validation_data=validation_data,
            validation_freq=arguments.validate_every,
            shuffle=False,
            callbacks=[
                kerasx.callbacks.TensorBoard(output / "logs", update_freq=20),
                kerasx.callbacks.ModelCheckpoint(output),
            ],
            verbose=1 if arguments.progress == "batch" else 2,
        ).history
        scores = model.evaluate(validation_data, return_dict=True, verbose=0)

    if not kerasx.distribute.is_chief():
        return
    model.save(output / "model.keras")
    model.save_weights(output / "model.weights.h5")
    (output / "architecture.json").write_text(model.to_json(), encoding="utf-8")
    curves = {
        name: (list(range(1, len(history[name]) + 1)), history[name])
        for name in ("accuracy", "top_3")
    }
    headline = f"Validation: top-1 accuracy {scores['accuracy']:.1%}, top-3 {scores['top_3']:.1%}"
    common.save_result(common.picture_of_curves(curves, "epoch"), output, headline)


if __name__ == "__main__":
    main()
