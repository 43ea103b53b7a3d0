"""Datasets that shuffle many rows, and callbacks that hold a copy of the weights."""

import collections
import copy
import random
from pathlib import Path

import keras
import numpy as np
import pytest

from kerasx import KerasxWarning, checkpoints
from kerasx._state._attributes import Attributes
from kerasx._storage._copies import Copies
from tests.cloud.runs import mostly_frozen, size_of
from tests.drop_in.scripts import assert_drop_in, result_of, run
from tests.support import BACKEND, Crash, Scripted, X, Y, bits, linear

COUNT = 1024
# Each number comes twice, so there are equal rows.
NUMBERS = np.arange(COUNT) // 2
Sample = collections.namedtuple("Sample", "file label")

KINDS = {
    "pairs": lambda numbers: [(f"{n}.jpg", n) for n in numbers.tolist()],
    "lists": lambda numbers: [[f"{n}.jpg", n] for n in numbers.tolist()],
    "paths": lambda numbers: [Sample(Path(f"{n}.jpg"), n) for n in numbers],
    "array": lambda numbers: np.outer(numbers, np.ones(256)).astype("float32"),
    "columns": lambda numbers: np.outer(np.ones(256), numbers).T,
    "objects": lambda numbers: np.fromiter(KINDS["pairs"](numbers), object),
}


def shuffle_in_place(data):
    np.random.shuffle(data.rows)


def rebind(data):
    picks = np.random.permutation(COUNT)
    is_array = isinstance(data.rows, np.ndarray)
    data.rows = data.rows[picks] if is_array else [copy.deepcopy(data.rows[n]) for n in picks]


def edit_later(data):
    shuffle_in_place(data)
    if data.passes > 2 and isinstance(data.rows[0], tuple):
        data.rows[0] = ("new.jpg", data.passes)
    elif data.passes > 2:
        data.rows[0][1] += 7


class Shuffling(keras.utils.PyDataset):
    def __init__(self, rows, change):
        super().__init__()
        self.rows, self.change, self.passes = rows, change, 0

    def __len__(self):
        return 3

    def __getitem__(self, index):
        numbers = np.array([row[1] for row in self.rows[index * 4 : index * 4 + 4]], "float32")
        return np.outer(numbers, np.ones(4, "float32")) / COUNT, numbers / COUNT

    def on_epoch_end(self):
        self.passes += 1
        self.change(self)


def script_with(make_rows, change, fits=(4,), between=lambda data: None):
    def script(setup):
        model = linear(run_eagerly=BACKEND == "tensorflow")
        data = Shuffling(make_rows(), change)
        for epochs in fits:
            callbacks = [setup.interrupter, setup.checkpoint()]
            model.fit(data, epochs=epochs, verbose=0, callbacks=callbacks, shuffle=False)
            between(data)
        return result_of(model), [float(row[1]) for row in data.rows], type(data.rows[0])

    return script


@pytest.mark.later_cases("slow", "exhaustive")
@pytest.mark.parametrize("change", [shuffle_in_place, rebind])
@pytest.mark.parametrize("kind", KINDS)
def test_of_shuffled_rows_only_the_order_is_saved(kind, change):
    assert_drop_in(script_with(lambda: KINDS[kind](NUMBERS), change), 5, 3)
    state = checkpoints.latest("ours/best.keras").path
    assert "row orders" in (state / "state.json").read_text()
    assert sum(each.stat().st_size for each in state.rglob("*.*")) < 200_000


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["pairs", "lists", "array"])
def test_rows_that_change_too_are_saved_whole(kind):
    assert_drop_in(script_with(lambda: KINDS[kind](NUMBERS), edit_later), 5, 3, 3, 3)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("change", [shuffle_in_place, rebind, edit_later])
@pytest.mark.parametrize("kind", ["pairs", "array"])
def test_several_fits_shuffle_one_dataset(kind, change):
    assert_drop_in(script_with(lambda: KINDS[kind](NUMBERS), change, fits=(2, 2, 2)), 8, 4, 5)


def test_rows_that_the_script_changes_between_fits():
    def relabel(data):
        data.rows[:9] = 5

    script = script_with(lambda: KINDS["array"](NUMBERS), rebind, (2, 2), relabel)
    assert_drop_in(script, 8, 3)


def loaded(rows, *states):
    adapter = Attributes(data := Shuffling(rows, None))
    adapter.begin()
    for state in states:
        adapter.load_state_dict(copy.deepcopy(state))
        yield data


@pytest.mark.parametrize("kind", ["pairs", "lists", "array"])
def test_states_load_in_any_sequence_into_rows_in_any_order(kind):
    adapter, states, expected = (
        Attributes(data := Shuffling(KINDS[kind](NUMBERS), edit_later)),
        [],
        [],
    )
    adapter.begin()
    for _ in range(4):
        data.on_epoch_end()
        states.append(copy.deepcopy(adapter.state_dict()))
        expected.append(np.array(data.rows))
    rows, picks = KINDS[kind](np.random.permutation(NUMBERS)), [1, 0, 3, 1, 2, 0]
    for pick, restored in zip(picks, loaded(rows, *(states[n] for n in picks)), strict=True):
        assert restored.rows is rows and np.array_equal(rows, expected[pick])


@pytest.mark.later_cases("slow", "exhaustive")
@pytest.mark.parametrize("numbers", [NUMBERS + 1, NUMBERS[1:], NUMBERS[:9]], ids=len)
@pytest.mark.parametrize("kind", ["pairs", "array"])
def test_other_rows_are_named_and_keep_their_labels(kind, numbers):
    def shuffle_both(data):
        picks = np.random.permutation(len(data.rows))
        data.rows[:], data.labels = [copy.copy(data.rows[n]) for n in picks], data.labels[picks]

    def script(setup):
        data = Shuffling(KINDS[kind](given), shuffle_both)
        data.labels = given
        callbacks = [setup.interrupter, setup.checkpoint()]
        linear().fit(data, epochs=3, verbose=0, callbacks=callbacks, shuffle=False)
        assert [row[1] for row in data.rows] == list(data.labels)

    given = NUMBERS
    with pytest.raises(Crash):
        run(script, "run", batch=5)
    given = numbers
    with pytest.warns(KerasxWarning) as caught:
        run(script, "run")
    assert any("Shuffling.rows has other rows" in str(each.message) for each in caught)


def test_blank_masks_of_one_size_keep_their_shapes():
    masks = [np.zeros((2, 3) if n % 2 else (3, 2)) for n in range(COUNT)]
    adapter = Attributes(data := Shuffling(list(masks), None))
    adapter.begin()
    random.shuffle(data.rows)
    (restored,) = loaded(masks, adapter.state_dict())
    assert [each.shape for each in restored.rows] == [each.shape for each in data.rows]


def stopping(setup, *others):
    model = mostly_frozen(None)
    model.layers[1].trainable = True
    model.compile(keras.optimizers.SGD(1e-3), "mse", run_eagerly=BACKEND == "tensorflow")
    best = keras.callbacks.EarlyStopping("score", 0, 9, mode="min", restore_best_weights=True)
    callbacks = [Scripted([5, 3, 4, 4, 2, 6]), best, *(each(best) for each in others)]
    callbacks += [setup.interrupter, setup.checkpoint()]
    model.fit(X, Y, 20, 6, verbose=0, callbacks=callbacks)
    return model


def test_best_weights_that_are_changed_in_place_are_saved():
    class Shrink(keras.callbacks.Callback):
        def __init__(self, best):
            super().__init__()
            self.best = best

        def on_train_batch_end(self, batch, logs=None):
            for each in self.best.best_weights or ():
                each *= 0.9

    assert_drop_in(lambda setup: bits(stopping(setup, Shrink)), 6, 6)


def test_best_weights_and_the_model_have_one_copy_between_saves(monkeypatch):
    take, held, copied = Copies.take, [], []

    def noting(copies, arrays, *others, **keywords):
        held.append(sum({id(n): n.nbytes for n in copies.arrays.values()}.values()))
        before = dict(copies.arrays)
        take(copies, arrays, *others, **keywords)
        best = [key for key in arrays if "best_weights" in key and arrays[key].nbytes > 1e5]
        is_new = any(before.get(key) is not copies.arrays[key] for key in best)
        copied.extend([is_new] * bool(best))

    monkeypatch.setattr(Copies, "take", noting)
    sizes = []
    run(lambda setup: sizes.append(size_of(stopping(setup))), "run")
    assert max(held) < 1.1 * sizes[0] and 0 < sum(copied) <= 3 < len(copied)
