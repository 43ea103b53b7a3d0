import concurrent.futures
import copy
import dataclasses
import re
import sys
import threading
import types
from pathlib import Path

import keras
import numpy as np
import pytest

import kerasx
from kerasx import KerasxWarning, checkpoints
from kerasx.callbacks import ModelCheckpoint
from tests.cloud.runs import mostly_frozen, new_machine, run, size_of, stock
from tests.cloud.servers import KEY, SECRET, free_port, options_for
from tests.drop_in.scripts import files_in
from tests.drop_in.test_data import Reshuffling
from tests.support import (
    At,
    Crash,
    Scripted,
    X,
    Y,
    bits,
    linear,
    outcome,
    same_on_every_backend,
    stop_at,
)
from tests.tuning import searches


def downloaded(s3, url, folder="copy"):
    s3.get(url, folder, recursive=True)
    return Path(folder)


@pytest.mark.later_cases("slow")
@pytest.mark.parametrize(
    ("name", "saving"),
    [
        ("best.keras", {"save_best_only": True}),
        ("{epoch}-{score:.0f}.weights.h5", {"save_weights_only": True}),
    ],
)
def test_a_run_goes_on_on_a_new_machine_and_leaves_keras_s_files(
    minio, s3, bucket, capsys, name, saving
):
    expected = stock(f"stock/{name}", **saving)
    s3.pipe({f"{bucket}/run/a.damaged/notes.txt": b"mine", f"{bucket}/run-2/other": b"mine"})
    assert checkpoints.current_epoch(f"{bucket}/run", storage_options=minio.options) == 0
    for stop in (5, 4):
        with pytest.raises(Crash):
            run(f"{bucket}/run/{name}", minio.options, At(batch=stop), **saving)
        new_machine()
    assert run(f"{bucket}/run/{name}", minio.options, **saving) == expected
    assert re.search(f"Resuming from {bucket}/run/.* after epoch 3", capsys.readouterr().out)
    folder = downloaded(s3, f"{bucket}/run")
    assert files_in(folder) == files_in(Path("stock"))
    assert s3.cat(f"{bucket}/run/a.damaged/notes.txt") == s3.cat(f"{bucket}/run-2/other") == b"mine"
    assert [each.epoch for each in checkpoints.list_checkpoints(folder)] == [4, 5, 6]
    stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert KEY.encode() not in stored and SECRET.encode() not in stored


def test_the_functions_take_urls(minio, bucket):
    url, given = f"{bucket}/run/m.keras", {"storage_options": minio.options}
    assert checkpoints.current_epoch(url, **given) == 0
    run(url, minio.options, model=(trained := linear()))
    for path in (url, f"{bucket}/run", f"{bucket}/run/", f"{url}.state"):
        new_machine()
        assert checkpoints.current_epoch(path, **given) == 6
    assert [each.epoch for each in checkpoints.list_checkpoints(url, **given)] == [4, 5, 6]
    assert checkpoints.best(url, **given).path == f"{url}.state/epoch-0004-step-00000008"
    latest = checkpoints.latest(url, **given)
    new_machine()
    model = linear(1)
    assert checkpoints.restore(model, latest) == latest
    assert bits(model) == bits(trained)
    assert SECRET not in repr([latest, dataclasses.asdict(latest), copy.deepcopy(latest)])
    with pytest.raises(checkpoints.CheckpointError, match=f"no checkpoint at '{bucket}/typo'"):
        checkpoints.restore(model, f"{bucket}/typo", **given)


@same_on_every_backend
def test_a_run_of_keras_s_callback_is_taken_over(minio, s3, bucket):
    stock("stock/{epoch}.keras", epochs=2)
    s3.put("stock", f"{bucket}/run", recursive=True)
    run(f"{bucket}/run/{{epoch}}.keras", minio.options, model=(model := linear(1)), epochs=3)
    run("stock/{epoch}.keras", None, model=(local := linear(1)), epochs=3)
    assert outcome(model) == outcome(local) and model.history.epoch == [2]


@same_on_every_backend
def test_a_restarted_script_finds_each_phase_s_file(minio, s3, bucket):
    def script(filepath, options, *others):
        model, seen = linear(), []
        for rate in (0.05, 0.01):
            model.compile(keras.optimizers.SGD(rate), "mse")
            run(filepath, options, *others, model=model, epochs=2, save_weights_only=True)
            s3.get(filepath, "got.weights.h5") if options else None
            model.load_weights("got.weights.h5" if options else filepath)
            seen.append(bits(model))
        return seen

    expected, url = script("m.weights.h5", None), f"{bucket}/m.weights.h5"
    with pytest.raises(Crash):
        script(url, minio.options, At(batch=7))
    new_machine()
    assert script(url, minio.options) == expected
    s3.put("m.weights.h5.state", f"{bucket}/local/m.weights.h5.state", recursive=True)
    s3.put("m.weights.h5", f"{bucket}/local/m.weights.h5")
    new_machine()
    assert script(f"{bucket}/local/m.weights.h5", minio.options) == expected


@same_on_every_backend
def test_a_pause_within_an_epoch_and_an_overwrite(minio, s3, bucket):
    url, saving = f"{bucket}/{{epoch}}.keras", {"max_to_keep": 1}
    run(url, minio.options, stop_at(batch=5), ignore=[], **saving)
    new_machine()
    assert run(url, minio.options, **saving) == stock("m.keras")
    assert s3.glob(f"{bucket}/*.keras") == [f"{bucket[5:]}/{n}.keras" for n in (4, 6)]
    new_machine()
    run(url, minio.options, epochs=1, resume="overwrite")
    names = [name.partition("/")[2] for name in s3.find(bucket)]
    assert [name for name in names if "epoch-0001" not in name] == [
        *("1.keras", "epoch.keras.state/kerasx.json", "epoch.keras.state/kerasx.lock"),
        "epoch.keras.state/written.json",
    ]


@pytest.mark.parametrize(
    "damaged", ["epoch-0003*/arrays.*", "epoch-0003*/state.json", "pieces-a/*"]
)
@same_on_every_backend
def test_a_damaged_object_leaves_a_state_to_fall_back_to(minio, s3, bucket, damaged):
    expected = run("whole", None, model=mostly_frozen())
    run(f"{bucket}/run", minio.options, model=mostly_frozen(), epochs=3, background=False)
    key = max(s3.glob(f"{bucket}/run/{damaged}"), key=s3.size)
    s3.pipe(key, s3.cat(key)[:-9] + b"123456789")
    with pytest.warns(KerasxWarning, match=f"damaged checkpoint: s3://{key}"):
        new_machine()
        assert run(f"{bucket}/run", minio.options, model=mostly_frozen()) == expected
    new_machine()
    listed = checkpoints.list_checkpoints(f"{bucket}/run", storage_options=minio.options)
    assert [each.epoch for each in listed] == [4, 5, 6]


@same_on_every_backend
def test_frozen_weights_are_uploaded_twice_and_a_copy_of_the_bucket_is_whole(relay, s3, bucket):
    sent, model = [], mostly_frozen()
    note = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: sent.append(relay.sent))
    run(f"{bucket}/run", relay.options, note, model=model, epochs=4, background=False)
    new_machine()
    run(f"{bucket}/run", relay.options, note, model=(model := mostly_frozen()), background=False)
    shares = np.diff([*sent, relay.sent]) / size_of(model)
    assert min(shares[:2]) > 1 and max(shares[[2, 4, 5]]) < 0.02
    assert s3.du(bucket) < 2.1 * size_of(model)
    checkpoints.restore(copied := mostly_frozen(), downloaded(s3, f"{bucket}/run"))
    assert bits(copied) == bits(model)
    run("copy", None, model=mostly_frozen(), epochs=8, max_to_keep=1)
    assert len(list(Path("copy").glob("pieces-*"))) == 1, "that of the best state"


@same_on_every_backend
def test_readers_in_the_training_process_disturb_nothing(place):
    url, other, is_over, epochs = place("run"), place("other"), threading.Event(), []
    run(f"{other}/m.keras", None, epochs=2)

    pause = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: checkpoints.latest(url))

    def poll():
        while not is_over.wait(0.002):
            epochs.append((checkpoints.current_epoch(url), checkpoints.current_epoch(other)))

    with concurrent.futures.ThreadPoolExecutor() as pool:
        polling = pool.submit(poll)
        try:
            run(f"{url}/{{epoch}}.weights.h5", None, pause, epochs=20, save_weights_only=True)
        finally:
            is_over.set()
    polling.result()
    assert len(files_in(place.pull("run"))) == 20
    assert len(set(epochs)) > 2 and {other for _, other in epochs} == {2}


@same_on_every_backend
def test_a_subclass_can_read_the_best_file_on_a_new_machine(place):
    class LoadsBest(ModelCheckpoint):
        def on_train_end(self, logs=None):
            self.model.load_weights(path := self._get_file_path(0, None, {}))
            Path(path).with_suffix(".txt").write_text("loaded")

    url = place("run/best.keras")
    run(url, None, model=(best := linear()), epochs=4, save_best_only=True)
    new_machine()
    assert run(url, None, library=LoadsBest, save_best_only=True)[0] == bits(best)
    assert place.read("run/best.txt") == b"loaded"


@same_on_every_backend
def test_a_long_log_and_best_weights_are_read_after_fit_and_in_the_next_phase(place, command):
    def script(library, where, log):
        model, results = mostly_frozen(), []
        for phase in range(2):
            model.compile(keras.optimizers.SGD(1e-3), "mse")
            callbacks = [
                Scripted([n * "text " for n in range(400, 404)], "note"),
                library(f"{where}/best.keras", "loss", save_best_only=True),
                keras.callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True),
                keras.callbacks.CSVLogger(log, append=bool(phase)),
            ]
            model.fit(X, Y, 20, 4, 0, callbacks)
            results.append(outcome(model))
            if library is ModelCheckpoint:
                assert checkpoints.history(where) == model.history.history
                assert checkpoints.best(where).logs["loss"] == min(model.history.history["loss"])
        return results, Path(log).read_text()

    expected = script(keras.callbacks.ModelCheckpoint, "stock", "stock.csv")
    assert script(ModelCheckpoint, place("run"), "run.csv") == expected
    new_machine()
    command("verify", place("run"))
    Path("run.csv").unlink()
    assert script(ModelCheckpoint, place("run"), "run.csv") == expected


@same_on_every_backend
def test_any_driver_of_fsspec_s_will_do(tmp_path):
    url = f"memory://bucket{tmp_path}/m.keras"
    run(url, None, epochs=3)
    new_machine()
    assert run(url, None) == stock("m.keras")


@same_on_every_backend
def test_a_store_that_can_not_be_used_is_an_error_before_training(minio, bucket):
    for url, options, cause in [
        (bucket, options_for(minio.port, "wrong-secret"), "Could not list.*[Ss]ignature"),
        ("s3://no-such-bucket", minio.options, "s3://no-such-bucket does not exist"),
        (bucket, options_for(free_port()), "Could not list.*connect"),
    ]:
        with pytest.raises(checkpoints.CheckpointError, match=cause) as error:
            run(f"{url}/run", options, At(batch=1))
        assert options["secret"] not in str(error.value) and not error.value.__cause__
        with pytest.raises(checkpoints.CheckpointError, match=cause):
            checkpoints.current_epoch(f"{url}/run", storage_options=options)


def test_a_missing_driver_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(ImportError, match=r"kerasx\[gcs\]"):
        ModelCheckpoint("gs://bucket/run")


def test_a_local_and_a_remote_checkpoint_do_not_share_a_fit():
    with pytest.raises(ValueError, match=r"must be local.*memory://bucket/run"):
        linear().fit(
            X, Y, callbacks=[ModelCheckpoint("run"), ModelCheckpoint("memory://bucket/run")]
        )


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize(
    "kind", ["RandomSearch", pytest.param("Hyperband", marks=pytest.mark.lengthy)]
)
@same_on_every_backend
def test_a_search_goes_on_on_a_new_machine(place, kind):
    def interrupt():
        raise KeyboardInterrupt

    def search(folder, name, at=()):
        tuner, tally = searches.tuner_in(folder, kind), searches.Tally(name, at, interrupt)
        own = ModelCheckpoint(f"{folder}/own/best.keras", save_best_only=True)
        tuner.search(X, Y, epochs=2, validation_data=(X, Y), callbacks=[tally, own], verbose=0)
        return searches.result_of(tuner)

    expected, url = search("whole", "whole"), place("tuning")
    stops = (2, searches.epochs_begun("whole") // 2 + 3)
    for _ in stops:
        with pytest.raises(KeyboardInterrupt):
            search(url, "parts", stops)
        new_machine()
    assert search(url, "parts") == expected
    assert searches.epochs_begun("parts") == searches.epochs_begun("whole") + 2
    assert not [name for name in place.names("tuning") if "/resume/" in name]
    new_machine()
    assert searches.result_of(searches.tuner_in(url, kind)) == expected
    searches.tuner_in(url, kind, overwrite=True)
    assert not [name for name in place.names("tuning/p[{0}]") if "trial_" in name]


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@same_on_every_backend
def test_a_promoted_trial_carries_its_state_and_a_tuner_s_own_files_are_kept(place):
    class Noting(kerasx.tuning.Hyperband):
        def run_trial(self, trial, *arguments, **keywords):
            result = super().run_trial(trial, *arguments, **keywords)
            Path(self.get_trial_dir(trial.trial_id), "note.txt").write_text(trial.trial_id)
            return result

    def tuner_in(folder):
        library = types.SimpleNamespace(Hyperband=Noting)
        return searches.tuner_in(folder, "Hyperband", library=library, carry_state=True)

    for folder in ("whole", place("tuning")):
        tuner_in(folder).search(Reshuffling(), validation_data=(X, Y), verbose=0)
    new_machine()
    assert searches.result_of(tuner_in(place("tuning"))) == searches.result_of(tuner_in("whole"))
    assert Path(tuner_in(place("tuning")).get_trial_dir("0001"), "note.txt").read_text() == "0001"
