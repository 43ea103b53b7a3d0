import functools
import itertools
import multiprocessing
import os
import random
import subprocess

import keras
import numpy as np
import pytest

from kerasx import KerasxWarning, checkpoints
from kerasx._fit import _replay_bar
from kerasx.callbacks import ModelCheckpoint, StopAt
from kerasx.data import Batches, Resumable
from tests.data.recorder import ROWS, recorder, rows_seen
from tests.support import (
    TERMINATED,
    At,
    Crash,
    X,
    Y,
    bits,
    in_process,
    linear,
    only_on,
    outcome,
    train,
)

pytestmark = [
    pytest.mark.filterwarnings("error:Your input ran out of data", "error:`shuffle=True`"),
    pytest.mark.filterwarnings("ignore:os.fork"),
]


def tf_rows():
    import tensorflow as tf

    tf.random.set_seed(0)  # A shuffle's order depends on this as well as on its own seed.
    return tf.data.Dataset.from_tensor_slices((ROWS, ROWS))


class Shuffling(keras.utils.PyDataset):
    """Written the usual way: it reshuffles in place, and augments, by the global generators."""

    def __init__(self, noise=0.1, **arguments):
        super().__init__(**arguments)
        self.order, self.noise, self.asked = np.arange(len(ROWS)), noise, []

    def __len__(self):
        return 5

    def __getitem__(self, index):
        self.asked.append(index)
        rows = ROWS[self.order[index * 4 : index * 4 + 4]]
        return rows + np.float32(self.noise and self.noise * random.random()), rows

    def on_epoch_end(self):
        np.random.shuffle(self.order)


class NoisyRows:
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        import torch

        return torch.tensor(ROWS[index]) + torch.rand(1) / 10, ROWS[index]


def loader(own_generator=False, **arguments):
    torch = pytest.importorskip("torch")
    generator = torch.Generator().manual_seed(5) if own_generator else None
    return torch.utils.data.DataLoader(NoisyRows(), 4, True, generator=generator, **arguments)


def iterable_loader():
    torch = pytest.importorskip("torch")

    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((ROWS[row], ROWS[row]) for row in torch.randperm(len(ROWS)))

    return torch.utils.data.DataLoader(Rows(), 4)


def grain_rows():
    import grain

    return grain.MapDataset.source(list(zip(ROWS, ROWS, strict=True))).shuffle(seed=1)


def generate(epoch):
    """Passes of 5, 6 and 4 batches."""
    for _ in range((5, 6, 4)[epoch % 3]):
        yield (rows := ROWS[np.random.choice(len(ROWS), 4)]), rows


SOURCES = {
    "tf.data": lambda: tf_rows().shuffle(18, seed=1).batch(4).prefetch(2),
    "tf.data repeated": lambda: tf_rows().shuffle(18, seed=1).repeat().batch(4),
    "tf.data twice over": lambda: tf_rows().take(9).shuffle(9, seed=1).repeat(2).batch(4),
    "tf.data filtered": lambda: (
        tf_rows().shuffle(18, seed=1).filter(lambda x, y: x[0] > 0).batch(4)
    ),
    "PyDataset": Shuffling,
    "PyDataset threads": lambda: Shuffling(noise=0, workers=2),
    "PyDataset processes": lambda: Shuffling(workers=2, use_multiprocessing=True),
    "Grain": lambda: grain_rows().batch(4),
    "Grain repeated": lambda: grain_rows().repeat().batch(4),
    "Grain stream": lambda: grain_rows().to_iter_dataset().batch(4),
    "DataLoader": loader,
    "DataLoader generator": lambda: loader(own_generator=True),
    "DataLoader workers": lambda: loader(num_workers=1, persistent_workers=True),
    "DataLoader stream": iterable_loader,
    "generator function": lambda: generate,
    "list function": lambda: lambda epoch: list(generate(epoch)),
    "Batches function": lambda: lambda epoch: Batches(ROWS, ROWS, batch_size=4),
    "tf.data function": lambda: lambda epoch: tf_rows().shuffle(18, seed=epoch).batch(4),
}


def rows_of(data, number, start=0):
    batches = itertools.islice(data.read_pass(number, start), 12 - start)
    return [keras.ops.convert_to_numpy(x).ravel().tolist() for x, _ in batches]


@pytest.mark.later_cases("slow")
@pytest.mark.parametrize("kind", SOURCES)
def test_a_new_object_jumps_to_the_batches_that_another_came_to(kind):
    whole = Resumable(SOURCES[kind](), seed=0)
    expected = [rows_of(whole, number) for number in range(3)]
    assert len(expected[0]) >= 5
    if not kind.startswith("Grain"):  # Its order is the same in each pass, as in Keras.
        assert expected[1] != expected[2]
    # Training never gets past the first pass of endless data.
    for number, start in [(0, 7)] if "repeated" in kind else [(0, 3), (2, 0), (2, 2)]:
        keras.utils.set_random_seed(start)
        resumed = Resumable(SOURCES[kind](), seed=0)
        resumed.sample(0)
        assert rows_of(resumed, number, start) == expected[number][start:]


@pytest.mark.slow
@pytest.mark.later_cases()
@pytest.mark.parametrize(
    ("kind", "steps_per_execution", "steps_per_epoch"),
    [
        ("tf.data", 1, None),
        ("tf.data repeated", 2, 4),
        ("PyDataset", 1, 3),
        ("Grain stream", 1, None),
        ("DataLoader", 2, None),
        ("generator function", 2, None),
        ("list function", 1, None),
    ],
)
def test_fit_resumes_within_an_epoch(kind, steps_per_execution, steps_per_epoch):
    def fit(filepath, seed, *crash):
        keras.utils.set_random_seed(0)
        data = Resumable(SOURCES[kind]())
        model = recorder(steps_per_execution, seed)
        saving = {"save_freq": steps_per_execution}
        train(
            model, filepath, data=data, after=crash, saving=saving, steps_per_epoch=steps_per_epoch
        )
        return model

    whole = fit("whole", 0)
    with pytest.raises(Crash):
        fit("run", 0, At(batch=7 if steps_per_execution == 1 else 5))
    assert outcome(fit("run", 1)) == outcome(whole)
    reference = Resumable(SOURCES[kind](), seed=whole_seed())
    batches = [batch for number in range(3) for batch in rows_of(reference, number)]
    expected = batches[: steps_per_epoch and 3 * steps_per_epoch]
    assert rows_seen(whole) == [row for batch in expected for row in batch]


def whole_seed():
    keras.utils.set_random_seed(0)
    return Resumable([]).seed


@pytest.mark.slow
def test_a_paused_fit_goes_on_in_the_same_process():
    def fit(filepath, *pauses):
        model, data = recorder(), Resumable(SOURCES["tf.data"](), seed=0)
        save = ModelCheckpoint(filepath, track=[data])
        for stop in [*([StopAt(steps=step)] for step in pauses), []]:
            model.fit(data, epochs=3, steps_per_epoch=4, callbacks=[save, *stop], verbose=0)
        return outcome(model)

    assert fit("run", 3, 6) == fit("whole")


def test_indexable_data_jumps_and_a_stream_shows_its_replay(capsys, monkeypatch):
    monkeypatch.setattr(_replay_bar, "QUIET_SECONDS", 0)
    source = Shuffling()
    assert len(rows_of(Resumable(source), 1000, 3)) == 2
    assert source.asked == [3, 4]
    assert not capsys.readouterr().out
    rows_of(Resumable(generate), 0, 3)
    assert "3/3" in capsys.readouterr().out
    with pytest.raises(ValueError, match="now has only 5"):
        rows_of(Resumable(generate), 0, 6)


def test_shuffle_reorders_the_batches_of_a_py_dataset():
    source = Shuffling()
    data = Resumable(source, shuffle=True, seed=0)
    for number in range(2):
        rows_of(data, number)
    assert sorted(source.asked[:5]) == sorted(source.asked[5:]) == list(range(5))
    assert source.asked[:5] != source.asked[5:]


@pytest.mark.parametrize("batch", [0, 2])
def test_a_source_that_gives_other_batches_is_named(batch):
    saved = Resumable(tf_rows().shuffle(18, seed=1).batch(4), seed=0)
    saved.load_state_dict({**saved.state_dict(), "passes": 1, "batch": batch})
    rows_of(saved, 0), rows_of(saved, 1)
    resumed = Resumable(tf_rows().shuffle(18, seed=2).batch(4), seed=0)
    resumed.load_state_dict(saved.state_dict())
    with pytest.warns(KerasxWarning, match="doesn't give the batches"):
        rows_of(resumed, 1, batch)


def test_reading_leaves_the_global_generators_alone():
    keras.utils.set_random_seed(0)
    expected = random.random(), np.random.random()
    keras.utils.set_random_seed(0)
    rows_of(Resumable(Shuffling(), seed=0), 1)
    assert (random.random(), np.random.random()) == expected


def test_training_equals_that_on_the_source_with_class_weight():
    import tensorflow as tf

    source = tf.data.Dataset.from_tensor_slices((X, Y)).filter(lambda x, y: x[0] < 9).batch(8)
    results = []
    for data in (source, Resumable(source)):
        model = linear()
        model.fit(data, epochs=2, class_weight={0: 0.2, 1: 3.0}, shuffle=False, verbose=0)
        results.append(bits(model))
    assert results[0] == results[1]


@only_on("tensorflow")
def test_open_dimensions_and_strings():
    import tensorflow as tf

    lengths = tf.data.Dataset.from_tensor_slices([2, 2, 3])
    source = lengths.map(lambda n: (tf.fill([2, n], "a"), tf.ones([2, 1])))
    layers = [keras.layers.Hashing(3, output_mode="count"), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((None,), dtype="string"), *layers])
    model.compile("sgd", "mse")
    model.fit(Resumable(source), verbose=0)
    assert model.optimizer.iterations.numpy() == 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (functools.partial(Resumable, generate(0)), "able to start over"),
        (functools.partial(Resumable, (X, Y)), "Arrays go in"),
        (functools.partial(Resumable, [(X, Y)], shuffle=True), "is for a PyDataset"),
        (lambda: Resumable(lambda epoch: None).sample(0), "NoneType"),
        (lambda: Resumable([]).sample(0), "has no batches"),
    ],
)
def test_bad_sources(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_an_endless_source_and_a_fresh_model():
    """To build the model, Keras lists every index that the data claims to have."""
    data = Resumable(lambda epoch: itertools.repeat((X, Y)))
    assert data.num_batches < 100
    model = linear()
    model.fit(data, steps_per_epoch=3, verbose=0)
    assert model.optimizer.iterations.numpy() == 3


def test_a_failure_in_a_stream_is_not_taken_for_its_end():
    def failing(epoch):
        yield from [(X, Y)] * 3
        raise OSError("The disk is gone")

    with pytest.raises(Exception, match="The disk is gone"):
        linear().fit(Resumable(failing), verbose=0)


def test_a_dataset_with_a_generator_of_its_own_is_named():
    class Drifting(Shuffling):
        def __getitem__(self, index):
            return super().__getitem__(index)[0] + len(self.asked), ROWS[:1]

    saved, resumed = Resumable(Drifting(), seed=0), Resumable(Drifting(), seed=0)
    rows_of(saved, 0)
    saved.load_state_dict({**saved.state_dict(), "passes": 1})
    resumed.load_state_dict(saved.state_dict())
    with pytest.warns(KerasxWarning, match="doesn't give the batches"):
        rows_of(resumed, 1)


def test_worker_init_fn_sees_the_dataset():
    torch = pytest.importorskip("torch")

    class Offset(NoisyRows):
        offset = 1

        def __getitem__(self, index):
            return ROWS[0] + self.offset, ROWS[0]

    def start(worker):
        torch.utils.data.get_worker_info().dataset.offset += 6

    source = torch.utils.data.DataLoader(Offset(), 18, num_workers=1, worker_init_fn=start)
    assert rows_of(Resumable(source), 0) == [[7] * 18]


def signal_the_group(folder, kind):
    os.setsid()
    multiprocessing.set_start_method("fork", force=True)  # As in a script's own process.
    group = At(lambda: subprocess.run(["sh", "-c", "kill -TERM 0"]), batch=1)
    source = Shuffling(workers=2, use_multiprocessing=True, max_queue_size=1)
    data = Resumable(source if kind == "PyDataset" else loader(num_workers=1, prefetch_factor=1))
    train(recorder(), folder, data=data, after=[group])


@pytest.mark.slow
@pytest.mark.later_cases()
@pytest.mark.parametrize("kind", ["PyDataset", "DataLoader"])
def test_workers_outlast_a_signal_to_the_whole_group(kind, tmp_path):
    if kind == "DataLoader":
        pytest.importorskip("torch")
    assert in_process(signal_the_group, tmp_path / "run", kind) == TERMINATED
    assert checkpoints.latest("run").step == 2
