"""`Batches` and `Resumable` beside `fit` on the same arrays and datasets."""

import functools

import keras
import numpy as np
import pandas as pd
import pytest

from kerasx import KerasxWarning
from kerasx.callbacks import ModelCheckpoint
from kerasx.data import Batches, Resumable
from tests.data.recorder import ROWS, recorder, rows_seen
from tests.drop_in.arrays import ARRAYS, WEIGHTS, long_tail, reader, table, trained
from tests.support import At, Crash, X, Y, restart


@pytest.mark.slow
@pytest.mark.parametrize("kind", table(ARRAYS, ["DataFrame and Series"]))
def test_each_kind_of_array_trains_and_validates_as_in_fit(kind):
    x, y, weights = keras.utils.unpack_x_y_sample_weight(arrays := ARRAYS[kind]())
    common = {"epochs": 2, "shuffle": False, "verbose": 0}
    stock = reader(y)
    stock.fit(x, y, 8, sample_weight=weights, validation_data=arrays, **common)
    ours, served = reader(y), functools.partial(Batches, *arrays, batch_size=8, shuffle=False)
    ours.fit(served(), validation_data=served(), **common)
    assert trained(ours) == trained(stock)


def test_a_series_of_labels_does_not_broadcast():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    model.compile(loss=lambda labels, outputs: keras.ops.square(labels - outputs))
    data = Batches(pd.DataFrame(ROWS), pd.Series(ROWS[:, 0]))
    assert data[0][1].shape == (18, 1)
    assert model.evaluate(data, verbose=0) == 0


@pytest.mark.parametrize("kind", ["SciPy sparse", "dict of Series"])
def test_shuffled_rows_stay_with_their_labels(kind):
    data = Batches(ARRAYS[kind]()[0], np.arange(len(X)), batch_size=len(X), seed=0)
    [(x, rows)] = data
    assert rows.tolist() != sorted(rows)
    if kind == "dict of Series":
        np.testing.assert_array_equal(x["c"], Y[rows, None])
    else:
        dense = keras.ops.convert_to_numpy(keras.ops.convert_to_tensor(x, sparse=False))
        np.testing.assert_array_equal(dense, (X * (X > -1))[rows])


FITS = {
    "class_weight": {"class_weight": {0: 0.2, 2: 3.0}},
    "initial_epoch": {"initial_epoch": 1},
    "steps_per_epoch": {"steps_per_epoch": 5},
    "part of a pass": {"steps_per_epoch": 2, "epochs": 2},
    "validation_freq": {"validation_freq": 2},
    "listed validation_freq": {"validation_freq": [1, 3]},
    "validation_steps": {"validation_steps": 2},
    "steps_per_execution": {"compile": {"steps_per_execution": 2}},
    "long execution": {"compile": {"steps_per_execution": 8}},
    "run_eagerly": {"compile": {"run_eagerly": True}},
    "metrics": {"compile": {"metrics": ["mae"], "weighted_metrics": ["mse"]}},
    "one batch": {"batch_size": 64},
    "no short batch": {"batch_size": 1},
}


@pytest.mark.parametrize("case", table(FITS, []))
def test_each_argument_of_fit_acts_as_on_arrays(case):
    arguments = {"epochs": 3, "shuffle": False, "verbose": 0, **FITS[case]}
    size, compiling = arguments.pop("batch_size", 8), arguments.pop("compile", {})
    held_out = X[::-1], Y, WEIGHTS
    stock = reader(**compiling)
    stock.fit(X, Y, size, validation_data=held_out, **arguments)
    ours, served = reader(**compiling), functools.partial(Batches, batch_size=size, shuffle=False)
    ours.fit(served(X, Y), validation_data=served(*held_out), **arguments)
    assert trained(ours) == trained(stock)
    assert ours.history.params == stock.history.params
    expected = stock.predict(X, size, verbose=0)
    np.testing.assert_array_equal(ours.predict(served(X), verbose=0), expected)


class Listed(keras.utils.PyDataset):
    def __init__(self, *arrays):
        super().__init__()
        self.arrays = arrays

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return keras.tree.map_structure(lambda part: part[index * 8 : index * 8 + 8], self.arrays)


def tf_batches(*arrays):
    return pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices(arrays).batch(8)


def loader(subclass=lambda base: base):
    data = pytest.importorskip("torch").utils.data
    return subclass(data.DataLoader)(list(zip(X, Y, strict=True)), 8)


def doubling(base):
    class Doubling(base):
        def __iter__(self):
            return ((2 * x, y) for x, y in super().__iter__())

    return Doubling


def shortened(base):
    class Shortened(doubling(base)):
        def __len__(self):
            return 3

    return Shortened


def grain_batches():
    return pytest.importorskip("grain").MapDataset.source(list(zip(X, Y, strict=True))).batch(8)


DATASETS = {
    "DataLoader with its own __iter__": lambda: loader(doubling),
    "DataLoader with its own length": lambda: loader(shortened),
    "DataLoader": loader,
    "PyDataset": lambda: Listed(X.astype("float64"), Y, WEIGHTS),
    "PyDataset of dicts": lambda: Listed({"b": X, "a": Y}, Y),
    "PyDataset of lists": lambda: Listed([X, Y], Y),
    "PyDataset of tables": lambda: Listed(pd.DataFrame(X), pd.Series(Y)),
    "tf.data": lambda: tf_batches(X, Y, WEIGHTS),
    "tf.data of dicts": lambda: tf_batches({"b": X, "a": Y}, Y),
    "tf.data of unknown length": lambda: tf_batches(X, Y).filter(lambda x, y: True),
    "Grain": grain_batches,
}


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize("kind", table(DATASETS, ["DataLoader with its own __iter__"]))
def test_a_resumable_dataset_trains_as_the_dataset_even_when_stopped(kind):
    def fit(data, *callbacks):
        restart()
        model = reader()
        common = {"epochs": 2, "shuffle": False, "verbose": 0, "validation_data": data()}
        model.fit(data(), callbacks=list(callbacks), **common)
        return trained(model)

    def wrapped():
        return Resumable(DATASETS[kind](), seed=0)

    expected = fit(DATASETS[kind])
    with pytest.raises(Crash):
        fit(wrapped, ModelCheckpoint("run", save_freq=1), At(batch=2))
    assert fit(wrapped, ModelCheckpoint("run", save_freq=1)) == expected


@pytest.mark.parametrize(
    ("wrap", "rows", "size", "steps", "named"),
    [
        (False, 18, 9, None, "batch_size was 4 and is now 9"),
        long_tail(False, 18, 2, None, "batch_size was 4 and is now 2", id="smaller batches"),
        long_tail(False, 8, 4, None, "number of rows was 18 and is now 8", id="fewer rows"),
        long_tail(False, 18, 9, 2, "batch_size was 4 and is now 9", id="between epochs"),
        long_tail(True, 17, 4, None, "number of rows was 18 and is now 17", id="in a Resumable"),
    ],
)
def test_other_batches_are_named_and_the_pass_starts_again(wrap, rows, size, steps, named):
    def fit(rows, size, *crash):
        restart()
        model, data = recorder(), Batches(ROWS[:rows], ROWS[:rows], batch_size=size, shuffle=False)
        listed = [ModelCheckpoint("run", save_freq=1, resume="always"), *crash]
        data = Resumable(data) if wrap else data
        model.fit(data, epochs=2, steps_per_epoch=steps, callbacks=listed, verbose=0)
        return rows_seen(model)

    with pytest.raises(Crash):
        fit(18, 4, At(epoch=1) if steps else At(batch=3))
    with pytest.warns(KerasxWarning, match=named):
        seen = fit(rows, size)
    assert seen == ([*range(8), *range(18)] if steps else [*range(12), *range(rows), *range(rows)])
