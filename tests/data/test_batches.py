import gc
import tracemalloc
import types

import keras
import numpy as np
import pandas as pd
import pytest

from kerasx import KerasxWarning
from kerasx._keras import _stacked_batches
from kerasx.callbacks import ModelCheckpoint, StopAt
from kerasx.data import Batches
from tests.data.recorder import ROWS, recorder, rows_seen
from tests.drop_in.test_batches import Listed
from tests.support import BACKEND, X, Y, bits, classifier, linear, only_on, restart

pytestmark = pytest.mark.filterwarnings("error:Your input ran out of data", "error:`shuffle=True`")


def numbered(**arguments):
    return Batches(ROWS, ROWS, **{"batch_size": 4, "seed": 3, **arguments})


def passes(count, **arguments):
    """The batches of the first passes, read without Keras."""
    data, found = numbered(**arguments), []
    for number in range(count):
        data.load_state_dict({**data.state_dict(), "passes": number})
        found += [x.ravel().tolist() for x, _ in data]
    return found


def flat(batches):
    return [row for batch in batches for row in batch]


def test_each_pass_is_a_new_permutation_of_the_seed():
    first, second = flat(passes(2)[:5]), flat(passes(2)[5:])
    assert sorted(first) == sorted(second) == ROWS.ravel().tolist()
    assert len({tuple(first), tuple(second), tuple(flat(passes(1, seed=4)))}) == 3
    assert flat(passes(1, shuffle=False)) == ROWS.ravel().tolist()
    assert list(map(len, passes(1, drop_remainder=True))) == [4] * 4


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_fit_gets_that_order_whatever_its_own_shuffle(steps_per_execution):
    model, data = recorder(steps_per_execution), numbered()
    model.fit(data, epochs=2, shuffle=True, verbose=0)
    model.fit(data, epochs=1, shuffle=False, verbose=0)
    assert rows_seen(model) == flat(passes(3))


@pytest.mark.parametrize(("steps", "steps_per_execution"), [(3, 1), (5, 1), (7, 1), (4, 2)])
def test_steps_per_epoch_cuts_epochs_from_pass_after_pass(steps, steps_per_execution):
    model, data = recorder(steps_per_execution), numbered()
    model.fit(data, epochs=4, steps_per_epoch=steps, verbose=0)
    assert rows_seen(model) == flat(passes(6)[: 4 * steps])
    assert (data.state_dict()["passes"], data.state_dict()["batch"]) == divmod(4 * steps, 5)


@pytest.mark.slow
def test_training_equals_that_on_plain_arrays_with_class_weight():
    class_weight = {0: 0.2, 1: 3.0, 2: 1.5}
    ours, stock = classifier(), None
    data = Batches(X.astype("float64"), Y.tolist(), batch_size=8, shuffle=False)
    ours.fit(data, epochs=2, class_weight=class_weight, verbose=0)
    stock = classifier()
    stock.fit(X, Y, batch_size=8, epochs=2, shuffle=False, class_weight=class_weight, verbose=0)
    assert bits(ours) == bits(stock)


@only_on("tensorflow")
@pytest.mark.parametrize(
    ("width", "transform", "expected"),
    [(1, None, [32, 8, 1]), (40_000, None, [*[3] * 13, 1, 1]), (1, lambda batch, rng: batch, [])],
)
def test_keras_takes_small_batches_in_stacks(width, transform, expected, monkeypatch):
    sizes = []

    def stack(arrays):
        sizes.append(len(arrays))
        return np.stack(arrays)

    monkeypatch.setattr(_stacked_batches, "np", types.SimpleNamespace(stack=stack))
    x = np.arange(81 * width, dtype="float32").reshape(81, width)
    data = Batches(x, batch_size=2, shuffle=False, transform=transform)
    model = keras.Sequential([keras.Input((width,)), keras.layers.Identity()])
    np.testing.assert_array_equal(model.predict(data, verbose=0), x)
    assert sizes == expected


def test_nested_structures_and_sample_weights():
    def make_model():
        keras.utils.set_random_seed(0)
        inputs = [keras.Input((4,)), keras.Input((1,))]
        joined = keras.layers.Concatenate()(inputs)
        model = keras.Model(inputs, {n: keras.layers.Dense(1, name=n)(joined) for n in "ab"})
        model.compile("sgd", {"a": "mse", "b": "mae"})
        return model

    arrays = [X, X[:, :1]], {"a": X[:, 1], "b": X[:, 2]}
    weights = np.abs(X[:, 3])
    ours, stock = make_model(), make_model()
    ours.fit(Batches(*arrays, weights, batch_size=8, shuffle=False), verbose=0)
    stock.fit(*arrays, sample_weight=weights, batch_size=8, shuffle=False, verbose=0)
    assert bits(ours) == bits(stock)


def test_evaluate_and_predict_read_whole_passes_even_after_part_of_one():
    model, data = linear(), Batches(X, Y, batch_size=8, shuffle=False)
    history = model.fit(data, steps_per_epoch=3, verbose=0)
    assert history.params["steps"] == 3
    np.testing.assert_allclose(model.predict(data, verbose=0), model.predict(X, 8, verbose=0))
    for steps in (None, 2, 2):
        expected = model.evaluate(X, Y, batch_size=8, steps=steps, verbose=0)
        assert model.evaluate(data, steps=steps, verbose=0) == expected


def test_one_object_can_validate_too_unless_an_epoch_is_not_a_pass():
    model, data = linear(), Batches(X, Y, batch_size=8, shuffle=False)
    history = model.fit(data, epochs=2, validation_data=data, verbose=0)
    assert history.history["val_loss"][-1] == model.evaluate(X, Y, batch_size=8, verbose=0)
    with pytest.raises(RuntimeError, match="an object of their own"):
        model.fit(data, epochs=2, steps_per_epoch=2, validation_data=data, verbose=0)


def test_the_progress_bar_knows_the_length(capsys):
    linear().fit(Batches(X, Y, batch_size=8), epochs=2, verbose=2)
    assert capsys.readouterr().out.count("5/5 - ") == 2


def test_a_transform_has_a_generator_for_each_batch_and_can_not_touch_the_arrays():
    def jitter(x, rng):
        x += rng.random()
        return x

    zeros = np.zeros((4, 1), "float32")
    data = Batches(zeros, batch_size=2, shuffle=False, seed=0, transform=jitter)
    first = [x[0, 0] for (x,) in data]
    assert first == [data[0][0][0, 0], data[-1][0][0, 0]]
    data.load_state_dict({**data.state_dict(), "passes": 1})
    assert len({*first, *(x[0, 0] for (x,) in data)}) == 4
    assert not zeros.any()


def test_a_memory_map_is_not_copied():
    np.save("big.npy", np.zeros((4000, 1000)))
    mapped = np.load("big.npy", mmap_mode="r")
    tracemalloc.start()
    assert sum(len(batch[0]["x"]) for batch in Batches({"x": mapped})) == 4000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < mapped.nbytes / 20


def test_the_default_seed_follows_keras_and_a_saved_one_wins():
    seeds = []
    for seed in (1, 1, 2):
        keras.utils.set_random_seed(seed)
        seeds.append((data := Batches(X)).seed)
    assert seeds[0] == seeds[1] != seeds[2]
    data.load_state_dict(Batches(X, seed=9).state_dict())
    assert data.seed == 9
    with pytest.warns(KerasxWarning, match="goes on with the saved run's seed=9"):
        Batches(X, seed=1).load_state_dict(data.state_dict())
    with pytest.warns(KerasxWarning, match="batch_size was 32 and is now 8"):
        Batches(X, batch_size=8).load_state_dict(data.state_dict())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": Y[:5]}, "same number of rows. Received: x: 37, y: 5"),
        ({"x": X[:0]}, "`x` must be an array with at least one row"),
        ({"x": {"a": 1}}, r"`x\['a'\]` must be"),
        ({"x": {"a": None}}, "`x` must hold an array"),
        ({"sample_weight": Y}, "needs labels"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"batch_size": 64, "drop_remainder": True}, "batch_size=64"),
        ({"seed": -1}, "seed=-1"),
        ({"shuffle": "rows"}, "shuffle='rows'"),
        ({"transform": 3}, "transform=3"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Batches(**{"x": X, **arguments})


@only_on("tensorflow")
def test_text_is_served():
    import tensorflow as tf

    model = keras.Sequential([keras.Input((1,), dtype="string"), keras.layers.Hashing(100)])
    for text in (np.array([["a"], ["é"]], object), np.array([["a"], ["é"]])):
        hashes = model.predict(Batches(text, shuffle=False), verbose=0)
        np.testing.assert_array_equal(hashes, model(tf.constant(text)))


def test_a_transform_gets_file_names_as_they_are():
    def load(batch, rng):
        return np.array([[len(name)] for name in batch], "float32")

    names = ["a", "bb", "ccc"]
    for column in (pd.Series(names), pd.Series(names, dtype="category"), np.array(names, object)):
        if BACKEND == "tensorflow":
            assert Batches(column)[0][0].shape == (3,)
        else:
            assert Batches(column, shuffle=False, transform=load)[0][0].tolist() == [[1], [2], [3]]


def test_shuffling_within_batches():
    first, second = passes(2, shuffle="batch")[:5], passes(2, shuffle="batch")[5:]
    assert [*map(sorted, first)] == [*map(sorted, second)] == passes(1, shuffle=False)
    assert first != second


@pytest.mark.later_cases("slow")
@only_on("tensorflow")
@pytest.mark.parametrize("is_served", [False, True])
def test_a_stop_leaves_no_iterator_for_tensorflow_to_complain_of(is_served, capfd):
    def fit(*callbacks, **arguments):
        rows = X.repeat(30, axis=0), Y.repeat(30)
        data = Batches(*rows) if is_served else Listed(*rows)
        linear().fit(data, callbacks=[*callbacks], verbose=0, **arguments)

    gc.collect()
    capfd.readouterr()
    for steps in (2, 3):
        fit(StopAt(steps=steps), ModelCheckpoint("run"))
        restart()
    fit(ModelCheckpoint("steps"), steps_per_epoch=2)
    gc.collect()
    assert "finalizing GeneratorDataset" not in capfd.readouterr().err


@pytest.mark.parametrize("dtype", ["int64", "Int64"])
def test_a_series_becomes_a_column_only_after_a_transform(dtype):
    import pandas as pd

    x, labels = np.ones((4, 2)), pd.Series([0, 1, 1, 0], dtype=dtype)

    def labels_of(transform):
        return Batches(x, labels, shuffle=False, transform=transform)[0][1].tolist()

    assert labels_of(None) == [[0], [1], [1], [0]]
    assert labels_of(lambda b, rng: (b[0], b[1] - b[0][:, 0])) == [[-1], [0], [0], [-1]]
    assert labels_of(lambda b, rng: (b[0], np.eye(2)[b[1]])) == [[1, 0], [0, 1], [0, 1], [1, 0]]
