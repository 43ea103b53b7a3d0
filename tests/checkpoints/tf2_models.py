"""The models of the TensorFlow 2 fixtures, for Keras 2 and Keras 3 alike.

Run with TensorFlow 2.15, as `make tf2-fixture` does, it writes the fixtures into a given folder.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

_rng = np.random.default_rng(0)
ROWS = _rng.normal(size=(8, 4)).astype("float32")
TARGETS = _rng.normal(size=(8, 2)).astype("float32")
IMAGES = _rng.normal(size=(8, 6, 6, 2)).astype("float32")
TOKENS = _rng.integers(0, 7, (8, 5)).astype("int32")


def small(outputs=2):
    return keras.Sequential([keras.Input((4,)), layers.Dense(3, "tanh"), layers.Dense(outputs)])


def branched():
    """Branches of one shape, a shared layer, and a nested model that is partly frozen."""
    inner = keras.Sequential([keras.Input((3,)), layers.Dense(3), layers.Dense(3)])
    inner.layers[0].trainable = False
    inputs, shared = keras.Input((4,)), layers.Dense(3, "tanh")
    normalize = layers.Normalization()
    normalize.adapt(ROWS * 3 + 1)
    left, right = (layers.Dense(3)(normalize(inputs)) for _ in range(2))
    deep = inner(shared(layers.BatchNormalization()(layers.Dropout(0.1)(left))))
    return keras.Model(inputs, layers.Dense(2)(layers.Concatenate()([shared(right) * 2, deep])))


def forked(longer, names=(None, None), nested=False, made_first=0):
    """Two branches of one shape. The `longer` has an operation more, so Keras lists it first."""

    def branch(name):
        dense = layers.Dense(2, name=name)
        return keras.Sequential([keras.Input((4,)), dense]) if nested else dense

    inputs = keras.Input((4,))
    made = {side: branch(names[side]) for side in (made_first, 1 - made_first)}
    ends = [made[side](inputs) for side in (0, 1)]
    ends[longer] = layers.Activation("linear")(ends[longer])
    return keras.Model(inputs, layers.Subtract()(ends))


def convolutional():
    return keras.Sequential(
        [
            keras.Input((6, 6, 2)),
            layers.Conv2D(2, 2),
            layers.DepthwiseConv2D(2),
            layers.SeparableConv2D(2, 2),
            layers.PReLU(),
            layers.Conv2DTranspose(2, 2),
            layers.GlobalAveragePooling2D(),
        ]
    )


def sequences():
    inputs = keras.Input((5,), dtype="int32")
    states = layers.Bidirectional(layers.LSTM(2, return_sequences=True))(
        layers.Embedding(7, 3)(inputs)
    )
    attended = layers.LayerNormalization()(layers.MultiHeadAttention(2, 2)(states, states))
    cells = [layers.GRUCell(2), layers.SimpleRNNCell(2)]
    return keras.Model(inputs, layers.RNN(cells)(layers.TimeDistributed(layers.Dense(3))(attended)))


class Gate(layers.Layer):
    def build(self, input_shape):
        self.scale = self.add_weight(name="s", shape=(4,), initializer="random_normal")
        self.shift = self.add_weight(name="t", shape=(4,), initializer="random_normal")

    def call(self, inputs):
        return inputs * self.scale + self.shift


class Subclassed(keras.Model):
    """Its attributes are made in another order than in Keras 2, where `reverse` is False."""

    def __init__(self, reverse=False):
        super().__init__()
        parts = {
            "first": layers.Dense(4),
            "_gate": Gate(),
            "blocks": [layers.Dense(4, "tanh"), layers.Dense(4)],
            "heads": {"a": layers.Dense(2), "b": layers.Dense(2)},
            "spread": keras.metrics.Mean(name="spread"),
        }
        for name in list(parts)[:: -1 if reverse else 1]:
            setattr(self, name, parts[name])

    def call(self, inputs):
        hidden = self.blocks[1](self.blocks[0](self._gate(self.first(inputs))))
        return self.heads["a"](hidden) - 2 * self.heads["b"](hidden)


ARCHITECTURES = {
    "branched": (branched, ROWS),
    "convolutional": (convolutional, IMAGES),
    "sequences": (sequences, TOKENS),
    "subclassed": (Subclassed, ROWS),
}
FORKS = {
    "automatic": {},
    "named": {"names": ("left", "right")},
    "nested": {"names": ("left", "right"), "nested": True},
}
OPTIMIZERS = {
    "adam": ("Adam", {"learning_rate": 0.05, "amsgrad": True}),
    "sgd": ("SGD", {"learning_rate": 0.05, "momentum": 0.9}),
    "rmsprop": ("RMSprop", {"learning_rate": 0.05, "momentum": 0.5, "centered": True}),
}


def write_fixtures():
    import tensorflow as tf

    expected = {}

    def trained(model, x=ROWS, optimizer="adam", **arguments):
        model.compile(optimizer, "mse")
        model.fit(x, TARGETS, verbose=0, **{"epochs": 2, **arguments})
        return model

    def note(name, model, x=ROWS):
        expected[name] = model.predict(x, verbose=0).tolist()

    keras.utils.set_random_seed(0)
    for name, (build, x) in ARCHITECTURES.items():
        model = trained(build(), x, keras.optimizers.Adam(0.05))
        model.save_weights(f"architectures/{name}")
        note(name, model, x)
        model.train_on_batch(x, TARGETS)
        note(f"{name} after a step", model, x)

    for name, (kind, arguments) in OPTIMIZERS.items():
        for label, module in {
            name: keras.optimizers,
            f"legacy-{name}": keras.optimizers.legacy,
        }.items():
            model = trained(small(), optimizer=getattr(module, kind)(**arguments))
            model.save_weights(f"optimizers/{label}")
            model.train_on_batch(ROWS, TARGETS)
            note(f"{label} after a step", model)

    save = keras.callbacks.ModelCheckpoint(
        "epochs/cp-{epoch:03d}.ckpt", save_weights_only=True, period=5
    )
    model = trained(small(), epochs=10, callbacks=[save])
    note("epochs", model)
    model.save_weights("stats/model")
    Path("stats/stats.json").write_text('{"epoch": 5}')
    model.save("saved_model")
    for file in Path("saved_model").glob("*.pb"):
        file.write_bytes(b"")  # Only their names matter, and they are large.
    model.save_weights("parts/encoder_#50")
    small(3).save_weights("parts/decoder_#50")
    state = tf.train.Checkpoint(step=tf.Variable(7), net=model, opt=model.optimizer, other=small(3))
    manager = tf.train.CheckpointManager(state, "manager", max_to_keep=2)
    for _ in range(3):
        manager.save()
    model.train_on_batch(ROWS, TARGETS)
    note("epochs after a step", model)

    def batches():
        return tf.data.Dataset.from_tensors((ROWS, TARGETS)).repeat()

    for name, style in {"estimator": "checkpoint", "estimator-by-name": "saver"}.items():
        keras.backend.clear_session()
        model = small()
        model.compile(keras.optimizers.legacy.Adam(0.05), "mse")
        estimator = tf.keras.estimator.model_to_estimator(
            model, model_dir=name, checkpoint_format=style
        )
        estimator.train(batches, max_steps=4)
        rows = estimator.predict(lambda: tf.data.Dataset.from_tensors(ROWS))
        expected[name] = [row["dense_1"].tolist() for row in rows]
        shutil.rmtree(f"{name}/keras")
        for pattern in ("*.meta", "*.pbtxt", "events.*"):
            for file in Path(name).glob(pattern):
                file.unlink()
    write_forked_and_hdf5(note)
    Path("predictions.json").write_text(json.dumps(expected) + "\n")


def write_forked_and_hdf5(note):
    keras.utils.set_random_seed(0)
    for name, arguments in FORKS.items():
        keras.backend.clear_session()
        model = forked(longer=0, **arguments)
        model.save_weights(f"forked/{name}")
        if "nested" not in name:
            model.save_weights(f"forked/{name}.hdf5")
        note(f"forked/{name}", model)

    model = small()
    model.compile("adam", "mse")
    save = keras.callbacks.ModelCheckpoint(
        "hdf5/weights.{epoch}.hdf5", save_weights_only=True, period=50
    )
    model.fit(ROWS, TARGETS, epochs=100, verbose=0, callbacks=[save])
    model.save("hdf5/whole.hdf5")
    note("hdf5", model)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    os.chdir(folder)  # TensorFlow writes the paths that it is given into its files.
    write_fixtures()
