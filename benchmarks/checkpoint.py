"""What ModelCheckpoint and Batches cost, beside Keras's own. Pick a backend with KERAS_BACKEND."""

import argparse
import contextlib
import functools
import gc
import io
import os
import statistics
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path

import keras
import numpy as np
import s3fs
from measure import Stalls, epoch_time, in_turns, report, seconds, small_cnn

import kerasx
from kerasx._model._arrays import view
from kerasx._resume._fits_so_far import by_folder
from kerasx._storage import _paths
from kerasx._storage._writer import Writer
from kerasx.callbacks import ModelCheckpoint, StopAt
from kerasx.data import Batches

sys.path.append(str(Path(__file__).parent.parent))
from tests.cloud.servers import Minio, Relay


class OwnHook(keras.callbacks.Callback):
    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        """It may read the Keras file, so it waits for that."""


def wide_model(layers: int, width: int = 1000, frozen: int = 0) -> keras.Model:
    """With Adam's moments, each layer has 12 MB of state. A frozen one has 4 MB."""
    stack = [keras.layers.Dense(width, trainable=n >= frozen) for n in range(layers)]
    model = keras.Sequential([keras.Input((width,)), *stack])
    model.compile(keras.optimizers.Adam(1e-6), "mse")
    return model


def small_model() -> keras.Model:
    layers = [keras.layers.Dense(128, activation="relu"), keras.layers.Dense(10)]
    model = keras.Sequential([keras.Input((64,)), *layers])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def fit_with(
    model: keras.Model, save: keras.callbacks.Callback, stalls: Stalls, epochs: int, *later: object
) -> None:
    x = np.ones((2, model.input_shape[1]), "float32")
    if isinstance(save, ModelCheckpoint):
        save.ignore.append(stalls)
    model.fit(x, x, epochs=epochs, callbacks=[stalls, save, *later], verbose=0)


def settle(save: keras.callbacks.Callback) -> None:
    Writer.settle()
    if isinstance(save, ModelCheckpoint):
        _paths.await_uploads(_paths.to_path("filepath", save.filepath, save.storage_options))


def stall(
    model: keras.Model, make: Callable[[str], keras.callbacks.Callback], *later: object
) -> float:
    """The median of a few saves. As in real training, each has ended before the next is due."""
    with tempfile.TemporaryDirectory() as folder:
        save = make(folder)
        fit_with(model, save, stalls := Stalls(lambda: settle(save)), 5, *later)
    return statistics.median(stalls.times[1:])


def plain_copy(model: keras.Model) -> float:
    variables = [*model.variables, *model.optimizer.variables]
    copies = (seconds(lambda: [np.array(view(each)) for each in variables]) for _ in range(3))
    return statistics.median(copies)


def stalls() -> None:
    model, stock = wide_model(24), keras.callbacks.ModelCheckpoint
    frozen = wide_model(70, frozen=69)
    makers = {
        "folder": ModelCheckpoint,
        "kerasx .keras": lambda folder: ModelCheckpoint(f"{folder}/m.keras"),
        "Keras .keras": lambda folder: stock(f"{folder}/m.keras"),
        "kerasx .h5": lambda f: ModelCheckpoint(f"{f}/m.weights.h5", save_weights_only=True),
        "Keras .h5": lambda f: stock(f"{f}/m.weights.h5", save_weights_only=True),
    }
    contenders = {name: functools.partial(stall, model, make) for name, make in makers.items()}
    for suffix in (".keras", ".h5"):
        make = makers[f"kerasx {suffix}"]
        contenders[f"with a hook {suffix}"] = functools.partial(stall, model, make, OwnHook())
    contenders["frozen"] = functools.partial(stall, frozen, ModelCheckpoint)
    contenders["plain copy"] = functools.partial(plain_copy, model)
    with bucket() as options:
        contenders["bucket"] = functools.partial(
            stall, model, lambda f: ModelCheckpoint(f"s3://runs{f}", storage_options=options)
        )
        contenders["bucket .keras"] = functools.partial(
            stall,
            model,
            lambda f: ModelCheckpoint(f"s3://runs{f}/m.keras", storage_options=options),
        )
        results = in_turns(contenders, 2, warm_up=False)
    for suffix in (".keras", ".h5"):
        report("stall, 288 MB", results, f"kerasx {suffix}", f"Keras {suffix}")
        report("stall, 288 MB", results, f"with a hook {suffix}", f"Keras {suffix}")
    for name in ("folder", "bucket", "frozen"):
        report("stall, 288 MB", results, name, "plain copy")
    report("stall, 288 MB", results, "frozen", "folder")
    report("stall, 288 MB", results, "bucket", "folder")
    report("stall, 288 MB", results, "bucket .keras", "kerasx .keras")


def uploads() -> None:
    """All that ten saves and a restart send, to the size of the frozen weights."""
    with bucket() as options, Relay(int(options["endpoint_url"].rpartition(":")[2])) as relay:
        for epochs in (5, 10):
            by_folder.clear()  # The `fit` is as a new process's.
            model = wide_model(6, frozen=5)
            model.layers[-1].kernel.trainable = False
            save = ModelCheckpoint(
                "s3://runs/frozen", storage_options=relay.options, background=False
            )
            fit_with(model, save, Stalls(), epochs)
    results = {"uploaded": [relay.sent], "frozen": [4 * model.count_params()]}
    report("10 saves to a bucket", results, *results, "MB")


@contextlib.contextmanager
def bucket() -> Iterator[dict]:
    """The tests' MinIO server, with the bucket "runs". The variable MINIO names its program."""
    with tempfile.TemporaryDirectory() as folder:
        (server := Minio(os.environ["MINIO"], folder)).start()
        try:
            s3fs.S3FileSystem(**server.options).mkdir("runs")
            yield server.options
        finally:
            server.stop()


def restores() -> None:
    model = wide_model(24)
    with tempfile.TemporaryDirectory() as folder:
        filepath = f"{folder}/m.weights.h5"
        fit_with(model, ModelCheckpoint(filepath, save_weights_only=True), Stalls(), epochs=1)

        def timed(load: Callable[[], object]) -> float:
            # JAX copies in the background.
            return seconds(
                lambda: (load(), keras.ops.convert_to_numpy(model.optimizer.variables[-1]))
            )

        contenders = {
            "restore": lambda: timed(lambda: kerasx.checkpoints.restore(model, folder)),
            "load_weights": lambda: timed(lambda: model.load_weights(filepath)),
        }
        report("restore, 288 MB", in_turns(contenders, 9), *contenders)


def checkpointed_epoch(run: Callable[..., float], folder: str) -> float:
    return run(callbacks=(ModelCheckpoint(folder, resume="overwrite", every_n_epochs=100),))


def steps() -> None:
    rng = np.random.default_rng(0)
    for name, model, count in (("dense", small_model(), 100), ("convolutional", small_cnn(), 25)):
        x = rng.normal(size=(32 * count, *model.input_shape[1:])).astype("float32")
        y = rng.integers(0, 10, 32 * count)
        plain = functools.partial(epoch_time, model, x, y, epochs=3)
        with_bar = functools.partial(plain, verbose=1)
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            stock = keras.callbacks.ModelCheckpoint(f"{folder}/m.keras", save_freq=10**9)
            contenders = {
                "Keras's": functools.partial(plain, callbacks=(stock,)),
                "callback": functools.partial(checkpointed_epoch, plain, folder),
                "plain": plain,
                "Batches": functools.partial(plain.func, model, Batches(x, y), epochs=3),
                "callback and bar": functools.partial(checkpointed_epoch, with_bar, folder),
                "bar": with_bar,
                "Keras's and bar": functools.partial(with_bar, callbacks=(stock,)),
            }
            results = in_turns(contenders, 11)
        for pair in (
            ("callback", "plain"),
            ("callback", "Keras's"),
            ("callback and bar", "bar"),
            ("callback and bar", "Keras's and bar"),
            ("Batches", "plain"),
        ):
            report(f"epoch of {count} steps, {name}", results, *pair)


class FirstBatch(keras.callbacks.Callback):
    """Ends the `fit` after one batch, with nothing saved."""

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        raise InterruptedError


def timed_fit(like: keras.Model, data: tuple, folder: str, last: object) -> float:
    """The time from `on_train_begin` on, for a new model: as in a new process."""
    by_folder.clear()
    model, marks = keras.models.clone_model(like), []
    model.compile_from_config(like.get_compile_config())
    began = keras.callbacks.LambdaCallback(
        on_train_begin=lambda logs: marks.append(time.perf_counter())
    )
    with contextlib.suppress(InterruptedError), contextlib.redirect_stdout(io.StringIO()):
        model.fit(*data, callbacks=[began, ModelCheckpoint(folder), last], verbose=0)
    return time.perf_counter() - marks[0]


def resumes(count: int = 4000) -> None:
    """Going on at a late batch costs the time that it takes beyond going on at the second."""
    rng, model = np.random.default_rng(0), small_model()
    rows = 32 * (count + 3)
    data = rng.normal(size=(rows, 64)).astype("float32"), rng.integers(0, 10, rows)
    fit = functools.partial(timed_fit, model, data)
    with tempfile.TemporaryDirectory() as early, tempfile.TemporaryDirectory() as late:
        start = fit(early, StopAt(steps=1))
        trained = fit(late, StopAt(steps=count + 1)) - start
        times = in_turns({n: functools.partial(fit, n, FirstBatch()) for n in (early, late)}, 7)
    results = {"going past": [min(times[late]) - min(times[early])], "training": [trained]}
    report(f"{count} batches of arrays, dense", results, *results)


def growth() -> None:
    times, peaks = {}, {}
    for name, layers in (("720 MB", 60), ("72 MB", 6)):
        model = wide_model(layers)
        times[name] = [stall(model, ModelCheckpoint)]
        tracemalloc.start()
        stall(model, ModelCheckpoint)
        peaks[name] = [tracemalloc.get_traced_memory()[1]]
        tracemalloc.stop()
        del model
        gc.collect()
    report("stall", times, *times)
    report("extra memory", peaks, *peaks, "MB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (stalls, uploads, restores, steps, resumes, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    for name in parser.parse_args().only:
        parts[name]()
