"""Every kind of array and of label structure that `fit` takes, and models that take them."""

import collections

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from keras import ops

from tests.support import BACKEND, X, Y, bits

WEIGHTS = np.abs(X[:, 3])
TARGET = X[:, 1].astype("float64")
Pair = collections.namedtuple("Pair", ["left", "right"])


def long_tail(*values, id):
    return pytest.param(*values, id=id, marks=[pytest.mark.slow, pytest.mark.exhaustive])


def table(cases, quick):
    """Parameters for the names of `cases`. Those that aren't `quick` run only in a full run."""
    return [name if name in quick else long_tail(name, id=name) for name in cases]


class Reader(keras.Model):
    """Takes any structure of inputs as it comes, where a functional model would mend its ranks."""

    def __init__(self, outputs):
        super().__init__()
        self.dense, self.arrange = keras.layers.Dense(2), outputs

    def call(self, inputs):
        parts = [_dense(each) for each in keras.tree.flatten(inputs) if each is not None]
        scaled = [ops.cast(each, "float32") * len(each.shape) for each in parts]
        columns = [each if len(each.shape) == 2 else each[:, None] for each in scaled]
        outputs = self.dense(ops.concatenate(columns, axis=1))
        return self.arrange(outputs[:, :1], outputs[:, 1:])


def _dense(part):
    if hasattr(part, "row_splits"):
        return part.to_tensor(shape=(None, 4))
    return ops.convert_to_tensor(part, sparse=False)


class Squared(keras.losses.Loss):
    def call(self, labels, predictions):
        return ops.mean(ops.square(labels - predictions), axis=-1)


def reader(y=None, **compile_arguments):
    keras.utils.set_random_seed(0)
    if isinstance(y, dict):
        model, loss = Reader(lambda a, b: {"a": a, "b": b}), {"a": "mse", "b": "mae"}
    elif isinstance(y, list | tuple):
        model, loss = Reader(lambda a, b: type(y)([a, b])), type(y)(["mse", "mae"])
    else:
        model, loss = Reader(lambda a, b: a + b), Squared()
    model.compile(keras.optimizers.SGD(0.01, momentum=0.5), loss, **compile_arguments)
    return model


def trained(model):
    history = {name: values for name, values in model.history.history.items() if name != "cycle"}
    return bits(model), model.history.epoch, history


def _frame():
    columns = {"a": X[:, 0].astype("float64"), "b": X[:, 1] > 0, "c": Y}
    return pd.DataFrame(columns, index=np.arange(len(X))[::-1])


def _tensorflow():
    return pytest.importorskip("tensorflow")


def _torch():
    return pytest.importorskip("torch")


def _memory_map():
    np.save("x.npy", X.astype("float64"))
    return np.load("x.npy", mmap_mode="r")


def _ragged():
    if BACKEND == "jax":
        pytest.skip("JAX's `fit` takes no ragged rows.")
    return _tensorflow().RaggedTensor.from_tensor(X, lengths=[4, 2, 3] * 12 + [4])


def _optional():
    if tuple(map(int, keras.__version__.split(".")[:2])) < (3, 12):
        pytest.skip("This Keras takes no None among its arrays.")
    return {"given": X, "left_out": None}


# Each gives `x`, `y` and perhaps `sample_weight`.
ARRAYS = {
    "float64": lambda: (X.astype("float64"), TARGET),
    "float16": lambda: (X.astype("float16"), TARGET.astype("float16")),
    "integers": lambda: ((X * 9).astype("int64"), Y.astype("uint8")),
    "bool": lambda: (X > 0, Y > 0),
    "one column": lambda: (X[:, 0], Y[:, None]),
    "memory map": lambda: (_memory_map(), Y),
    "DataFrame and Series": lambda: (_frame(), pd.Series(TARGET)),
    "DataFrame of labels": lambda: (pd.DataFrame(X), pd.DataFrame(TARGET)),
    "dict of Series": lambda: (dict(_frame()), pd.Series(Y)),
    "Series of weights": lambda: (X, pd.Series(Y), pd.Series(WEIGHTS)),
    "own tensors": lambda: (ops.convert_to_tensor(X), ops.convert_to_tensor(Y)),
    "TensorFlow tensors": lambda: (_tensorflow().constant(X), _tensorflow().constant(Y)),
    "PyTorch tensors": lambda: (_torch().tensor(X), _torch().tensor(Y)),
    "SciPy sparse": lambda: (scipy.sparse.coo_matrix(X * (X > -1)), Y),
    "TensorFlow sparse": lambda: (_tensorflow().sparse.from_dense(X * (X > -1)), Y),
    "ragged": lambda: (_ragged(), Y),
    "list": lambda: ([X, X[:, 0]], Y),
    "nested": lambda: ({"b": (X, X[:, :1]), "a": {"c": Y}}, Y),
    "named tuple": lambda: (Pair(X, Y), Y),
    "ordered dict": lambda: (collections.OrderedDict(b=X, a=Y), Y),
    "optional input": lambda: (_optional(), Y),
    "weights": lambda: (X, Y, WEIGHTS.astype("float64")),
    "column of weights": lambda: (X, Y, WEIGHTS[:, None]),
    "tuple of labels": lambda: (X, (Y, TARGET), WEIGHTS),
    "list of labels": lambda: (X, [Y, TARGET], [WEIGHTS, WEIGHTS[::-1].copy()]),
    "dict of labels": lambda: (X, {"b": Y, "a": TARGET}, WEIGHTS),
    "dict of weights": lambda: (X, {"b": Y, "a": TARGET}, {"a": WEIGHTS, "b": 1 / (1 + WEIGHTS)}),
}
