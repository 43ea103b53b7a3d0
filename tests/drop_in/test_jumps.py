"""Each kind of data goes on from a bookmark, with stock Keras's bits and few batches read again."""

import contextlib
import gc
import itertools
import multiprocessing
import random
import types
from pathlib import Path

import keras
import numpy as np
import pytest

from kerasx import KerasxWarning, checkpoints
from kerasx._position import _budget, _read_log
from kerasx.callbacks import ModelCheckpoint
from tests.drop_in import pipelines
from tests.drop_in.scripts import assert_drop_in, result_of, run
from tests.support import BACKEND, At, Crash, linear, only_on, restart, same_on_every_backend

pytestmark = pytest.mark.filterwarnings(
    "ignore:`shuffle=True`", "ignore:Your input ran out", "ignore:'set_vital'"
)

STEPS = 80
ROWS = np.random.default_rng(0).normal(size=(2 * STEPS, 4)).astype("float32")


@pytest.fixture(autouse=True)
def bookmarks_cost_nothing(monkeypatch):
    monkeypatch.setattr(_budget, "SHARE", 1e9)


def read(index, noise=0.0):
    """A file counts the rows, as workers read them too."""
    with Path("reads").open("a") as file:
        file.write(".")
    return ROWS[index] + np.float32(noise), ROWS[index, 0]


def stacked(rows):
    return tuple(map(np.stack, zip(*rows, strict=True)))


class Augmented(keras.utils.PyDataset):
    def __init__(self, length=STEPS, **arguments):
        super().__init__(**arguments)
        self.length, self.rng, self.order = length, np.random.default_rng(0), np.arange(len(ROWS))

    @property
    def num_batches(self):
        return self.length

    def noise(self):
        return random.random() + np.random.rand() + self.rng.random()

    def __getitem__(self, index):
        return stacked(
            [read(self.order[(2 * index + n) % len(ROWS)], self.noise()) for n in (0, 1)]
        )

    def on_epoch_end(self):
        np.random.shuffle(self.order)


class Endless(Augmented):
    def on_epoch_end(self):
        """On TensorFlow, a shuffle would race with the thread that reads on."""


class Threaded(Augmented):
    def noise(self):
        return 0


def with_outside_generator():
    rng = np.random.default_rng(1)

    class Outside(Augmented):
        def noise(self):
            return rng.random()

    return Outside()


class TorchRows:
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        import torch

        return read(index, float(torch.rand(())) + np.random.rand() + random.random())


def loader(is_stateful=False, rows=TorchRows, **arguments):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    kind = torch.utils.data.DataLoader
    if is_stateful:
        kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    return kind(rows(), 2, True, **arguments)


def grain_rows():
    import grain

    rows = grain.MapDataset.range(len(ROWS)).seed(1).shuffle()
    return rows.random_map(lambda index, rng: read(index, rng.random()))


def without_threads(rows):
    import grain

    return rows.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)).batch(2)


def tf_rows(change=lambda rows: rows, noise=lambda: 0):
    import tensorflow as tf

    def load(index):
        x, y = tf.numpy_function(lambda n: read(n, noise()), [index], (tf.float32, tf.float32))
        return tf.ensure_shape(x, (4,)), tf.ensure_shape(y, ())

    options = tf.data.Options()
    options.autotune.enabled = False
    return change(tf.data.Dataset.range(len(ROWS))).map(load).batch(2).with_options(options)


def tf_noise():
    return np.random.rand()


IN_STEPS = {"steps_per_epoch": STEPS}
CASES = {
    "PyDataset": lambda: {"x": Augmented()},
    "PyDataset with a generator outside": lambda: {"x": with_outside_generator()},
    "PyDataset without an end": lambda: {"x": Endless(None), **IN_STEPS},
    "PyDataset with workers": lambda: {"x": Threaded(workers=2, max_queue_size=2)},
    "DataLoader": lambda: {"x": loader()},
    "DataLoader in steps": lambda: {"x": loader(), **IN_STEPS},
    "DataLoader with workers": lambda: {"x": loader(num_workers=2)},
    "StatefulDataLoader": lambda: {"x": loader(True)},
    "StatefulDataLoader with workers": lambda: {"x": loader(True, num_workers=2)},
    "Grain": lambda: {"x": without_threads(grain_rows())},
    "Grain without an end": lambda: {"x": without_threads(grain_rows().repeat()), **IN_STEPS},
    "tf.data": lambda: {"x": tf_rows(lambda rows: rows.shuffle(9), tf_noise).prefetch(2)},
    "tf.data without an end": lambda: {
        "x": tf_rows(lambda rows: rows.cache().shuffle(50).repeat()),
        **IN_STEPS,
    },
    "tf.data with nested shuffles": lambda: {
        "x": tf_rows(lambda rows: rows.shuffle(9).shuffle(500))
    },
    "tf.data with a shuffled cache": lambda: {
        "x": tf_rows(lambda rows: rows.shuffle(9).cache().shuffle(500).repeat()),
        **IN_STEPS,
    },
}
USUAL = {"PyDataset", "DataLoader", "Grain", "tf.data without an end"}


def script_of(arguments, executions=1):
    def script(setup):
        model = linear(0, steps_per_execution=executions)
        # This spares the data Keras's first look, at which a prefetch races.
        model.fit(ROWS[:2], ROWS[:2, 0], verbose=0)
        save = setup.checkpoint("m.weights.h5", save_weights_only=True, save_freq=25)
        vars(save).update(every_seconds=None)
        model.fit(**arguments(), epochs=2, callbacks=[save, setup.interrupter], verbose=0)
        return result_of(model)

    return script


def reads_of(script, folder, **arguments):
    Path("reads").write_text("")
    result, _ = run(script, folder, **arguments)
    return result, len(Path("reads").read_text()) // 2


def assert_jumps(script, executions=1):
    """The last state is that of step 150, so 10 batches are left."""
    expected, _ = reads_of(script, "stock", library=keras.callbacks.ModelCheckpoint)
    with pytest.raises(Crash):
        run(script, "ours", batch=158 // executions)
    found, reads = reads_of(script, "ours")
    assert found == expected
    return reads


@pytest.mark.later_cases("slow")
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(n, marks=[] if n in USUAL else [pytest.mark.slow, pytest.mark.exhaustive])
        for n in CASES
    ],
)
def test_a_restart_reads_only_a_few_of_the_trained_batches(kind, capsys):
    assert assert_jumps(script_of(CASES[kind])) < 60
    assert "Not restored" not in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.later_cases()
@pytest.mark.parametrize("kind", ["PyDataset", "tf.data without an end"])
def test_steps_per_execution(kind):
    assert assert_jumps(script_of(CASES[kind], 2), 2) < 60


@same_on_every_backend
def test_workers_that_give_other_batches_after_a_jump_are_read_from_the_start(capsys):
    class Counting(TorchRows):
        count = 0

        def __getitem__(self, index):
            self.count += 1
            return read(index, self.count / 100)

    assert assert_jumps(script_of(lambda: {"x": loader(rows=Counting, num_workers=2)})) > STEPS
    assert "Not restored" not in capsys.readouterr().out


@same_on_every_backend
def test_a_dataset_that_counts_in_a_closure_is_read_from_its_start():
    def counting():
        count = itertools.count()

        class Counting(Augmented):
            def noise(self):
                return next(count) / 1000

        return {"x": Counting()}

    assert_drop_in(script_of(counting), 26)


@pytest.mark.parametrize("kind", ["tf.data without an end", "tf.data with nested shuffles"])
@same_on_every_backend
def test_a_finished_script_reads_nothing(kind):
    script = script_of(
        lambda: {**CASES[kind](), "validation_data": CASES["tf.data with nested shuffles"]()["x"]}
    )
    expected, _ = run(script, "run")
    assert reads_of(script, "run") == (expected, 0)


@same_on_every_backend
def test_many_epochs_of_a_shuffle_are_passed_over_by_its_count():
    def script(setup):
        callbacks = [setup.checkpoint("m.weights.h5", save_weights_only=True), setup.interrupter]
        data = tf_rows(lambda rows: rows.take(4).shuffle(4))
        (model := linear(0)).fit(data, epochs=14, callbacks=callbacks, verbose=0)
        return result_of(model)

    assert_drop_in(script, 22)


class Rare:
    """It seldom changes a row, so one batch doesn't show that its generator is elsewhere."""

    def __init__(self):
        self.rng = np.random.default_rng(0)


class Transformed(TorchRows):
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __getitem__(self, index):
        return read(index, self.transforms[0].rng.random() < 0.05)


def give_transform(worker):
    import torch

    torch.utils.data.get_worker_info().dataset.transforms = [Rare()]


def in_a_subset():
    torch = pytest.importorskip("torch")
    return loader(rows=lambda: torch.utils.data.Subset(Transformed(Rare()), range(len(ROWS))))


def csv_with_header():
    import tensorflow as tf

    np.savetxt("rows.csv", ROWS, delimiter=",", header="a,b,c,d")
    rows = tf.data.experimental.CsvDataset("rows.csv", [0.0] * 4, header=True)
    return rows.map(lambda *values: (tf.stack(values), values[0])).batch(2)


def sampled():
    import tensorflow as tf

    parts = [tf.data.Dataset.from_tensor_slices((n, n[:, 0])) for n in (ROWS[:4], ROWS[4:])]
    return tf.data.Dataset.sample_from_datasets(parts, seed=1).batch(2)


class Growing(Augmented):
    def on_epoch_end(self):
        self.length += 1


AWKWARD = {
    "a transform's generator in a Subset": in_a_subset,
    "a generator that a worker makes": lambda: loader(
        rows=Transformed, num_workers=2, worker_init_fn=give_transform
    ),
    "a CSV file with a header": csv_with_header,
    "a choice among finite datasets": sampled,
    "a length that changes": Growing,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", AWKWARD)
@same_on_every_backend
def test_data_with_a_hidden_state_goes_on_exactly(kind, capsys):
    assert_jumps(script_of(lambda: {"x": AWKWARD[kind]()}))
    assert "Not restored" not in capsys.readouterr().out


@same_on_every_backend
def test_a_stateful_loader_needs_no_length():
    torch = pytest.importorskip("torch")
    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(read, range(len(ROWS)))

    assert_jumps(script_of(lambda: {"x": kind(Stream(), 2)}))


@pytest.mark.parametrize("crash", [5, 7])
@same_on_every_backend
def test_a_callback_may_read_a_pipeline_and_move_its_variable(crash):
    import tensorflow as tf

    def script(setup):
        shift = tf.Variable(0.0)
        data = tf_rows(lambda rows: rows.take(8).shuffle(8)).map(lambda x, y: (x + shift, y))
        meddler = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, logs: shift.assign_add(0.1),
            on_epoch_end=lambda epoch, logs: next(iter(data)),
        )
        callbacks = [meddler, setup.checkpoint("m.weights.h5", save_weights_only=True)]
        (model := linear(0)).fit(
            data, epochs=3, callbacks=[*callbacks, setup.interrupter], verbose=0
        )
        return result_of(model)

    assert_drop_in(script, crash)


@pytest.mark.parametrize("steps", [None, 3])
@only_on("torch")
def test_a_loader_s_workers_end_with_the_fit(steps):
    data, before = loader(num_workers=1), multiprocessing.active_children()
    gc.disable()
    try:
        linear().fit(data, steps_per_epoch=steps, callbacks=[ModelCheckpoint("run")], verbose=0)
        assert set(multiprocessing.active_children()) <= set(before)
    finally:
        gc.enable()


def batches():
    while True:
        yield np.random.rand(2, 4).astype("float32"), np.ones(2, "float32")


def test_the_states_of_a_generator_that_draws_stay_small():
    def size(epochs):
        fit = {"steps_per_epoch": 1, "epochs": epochs, "validation_data": (ROWS[:2], ROWS[:2, 0])}
        linear().fit(batches(), **fit, callbacks=[ModelCheckpoint(str(epochs))], verbose=0)
        return sum(n.stat().st_size for n in checkpoints.latest(str(epochs)).path.rglob("*"))

    assert size(22) - size(2) < 20 * 700


@same_on_every_backend
def test_a_long_restart_is_told_of_once(monkeypatch, capsys):
    monkeypatch.setattr(_read_log, "LONG_RESTART", 0)
    linear().fit(
        batches(), steps_per_epoch=3, epochs=2, callbacks=[ModelCheckpoint("run")], verbose=0
    )
    assert capsys.readouterr().out.count("kerasx.data.Resumable") == 1


@same_on_every_backend
def test_a_random_map_in_parallel_is_named_as_a_race(capsys):
    import tensorflow as tf

    def racing():
        rows = tf_rows().map(lambda x, y: (x + tf.random.uniform(()), y), num_parallel_calls=2)
        return {"x": rows}

    with pytest.raises(Crash):
        run(script_of(racing), "run", batch=26)
    run(script_of(racing), "run")
    assert "no two runs of the script agree" in capsys.readouterr().out


def noisy_script(is_eager):
    import tensorflow as tf

    class Noisy(keras.Sequential):
        def train_step(self, data):
            noise = tf.random.normal(())
            return {**super().train_step((data[0] + noise, data[1])), "noise": noise}

    def script(setup):
        model = Noisy([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", run_eagerly=is_eager)
        callbacks = [setup.checkpoint("m.weights.h5", save_weights_only=True), setup.interrupter]
        model.fit(ROWS[:2], ROWS[:2, 0], epochs=4, callbacks=callbacks, verbose=0)
        return model.history.history["noise"]

    return script


@only_on("tensorflow")
def test_tf_random_in_an_eager_step_goes_on_exactly():
    assert_drop_in(noisy_script(is_eager=True), 3)


@only_on("tensorflow")
def test_tf_random_in_a_graph_is_named_and_does_not_repeat(capsys):
    with pytest.warns(KerasxWarning, match="SeedGenerator"), pytest.raises(Crash):
        run(noisy_script(is_eager=False), "run", batch=3)
    restart()
    (noise, _), _ = run(noisy_script(is_eager=False), "run")
    assert len(set(noise)) == 4
    assert "`tf.random` in the step" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.later_cases()
@pytest.mark.parametrize("seed", {"torch": range(6), "jax": [6, 7], "tensorflow": [8, 9]}[BACKEND])
def test_a_generated_pipeline_ends_with_stock_keras_s_bits(seed, tmp_path):
    pipelines.check(seed, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("crashes", [False, True])
def test_no_iterator_is_left_to_run_python_code_at_the_exit(crashes, request):
    import tensorflow as tf

    def iterators():
        return {id(each) for each in gc.get_objects() if issubclass(type(each), tf.data.Iterator)}

    data = tf.data.Dataset.from_tensor_slices((ROWS, ROWS[:, 0])).batch(2).prefetch(2)
    callbacks, before = [ModelCheckpoint("run", save_freq=2), At(batch=3 * crashes)], iterators()
    request.addfinalizer(gc.enable)
    gc.disable()
    with contextlib.suppress(Crash):
        linear().fit(data, steps_per_epoch=4, callbacks=callbacks, verbose=0)
    assert iterators() <= before


def test_one_stall_does_not_end_the_bookmarks(monkeypatch):
    monkeypatch.setattr(_budget, "SHARE", 0.01)
    clock = iter([0, 1, 61, 62, 62, 122, 123])
    monkeypatch.setattr(_budget, "time", types.SimpleNamespace(perf_counter=clock.__next__))
    budget = _budget.Budget()
    for is_first in (True, False):
        with budget.spending():
            pass
        assert budget.allows(0.1) == is_first
