"""A model that writes down the rows that it is trained on, in a variable that checkpoints keep."""

import keras
import numpy as np
from keras import ops

# 4 batches of 4 rows and one of 2.
ROWS = np.arange(18, dtype="float32")[:, None]
_ROOM = 256


class Record(keras.Layer):
    def build(self, input_shape):
        self.rows = self.add_weight(shape=(_ROOM,), initializer="zeros", trainable=False)
        self.count = self.add_weight(shape=(), dtype="int32", trainable=False)

    def call(self, x, training=False):
        if training:
            ranks = ops.cumsum(ops.ones_like(x[:, 0], "int32"))
            places = ops.one_hot(self.count + ranks - 1, _ROOM)
            self.rows.assign(self.rows + ops.sum(places * x, axis=0))
            self.count.assign(self.count + ranks[-1])
        return x / 20


def recorder(steps_per_execution=1, seed=0):
    keras.utils.set_random_seed(seed)
    layers = [Record(), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((1,)), *layers])
    model.compile("sgd", "mse", metrics=["mae"], steps_per_execution=steps_per_execution)
    return model


def rows_seen(model):
    record = model.layers[0]
    return record.rows.numpy()[: int(record.count.numpy())].tolist()
