import itertools
import signal
import threading
import time
from pathlib import Path

import pytest

from kerasx import KerasxWarning, checkpoints
from kerasx.checkpoints._storage import _seam
from kerasx.checkpoints._storage._remote import _mirror
from kerasx.checkpoints._storage._writer import Writer
from tests.cloud.runs import new_machine, on_own_machine, run, stock
from tests.distribute.test_distribute import results_of, start_pair
from tests.drop_in.scripts import files_in
from tests.support import (
    At,
    Crash,
    crash,
    exit_code_of,
    in_process,
    names_in,
    only_on,
    start_process,
)

# These faults are the same on every backend.
pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]


def epochs_in(url, options):
    new_machine()
    return [each.epoch for each in checkpoints.list_checkpoints(url, storage_options=options)]


def test_a_kill_within_any_upload_or_deletion_loses_nothing(minio, relay, s3, bucket, tmp_path):
    saving = {"save_best_only": True, "background": False}
    expected, first_epochs = stock("stock/best.keras", save_best_only=True), []
    for number in (2, 3, 4, 5, 6, 9, 13, 14, 15):
        url, count = f"{bucket}/{number}/best.keras", itertools.count(1)
        process = start_process(on_own_machine, tmp_path, url, relay.options, **saving)

        def kill_at_request(data, process=process, count=count, number=number):
            if data.startswith((b"PUT", b"DELETE")) and next(count) == number:
                process.kill()

        relay.on_data = kill_at_request
        assert exit_code_of(process) == -signal.SIGKILL
        first_epochs.append(max(epochs_in(url, minio.options), default=0))
        assert run(url, minio.options, save_best_only=True) == expected
        s3.get(f"{bucket}/{number}", f"copy-{number}", recursive=True)
        assert files_in(Path(f"copy-{number}")) == files_in(Path("stock"))
        assert len(names_in(f"copy-{number}", "*.state/epoch-*/*")) == 3 * 2
    assert first_epochs == sorted(first_epochs) and first_epochs[-1] >= 2
    # Each process has cleared away the mirror of the one before.
    assert len(names_in(tmp_path, "kerasx-mirror-*")) == 1


def test_sigterm_uploads_the_last_state_within_the_deadline(minio, relay, bucket, tmp_path):
    relay.on_data = lambda data: time.sleep(0.02)
    arguments = tmp_path, f"{bucket}/m.keras", relay.options, signal.SIGTERM
    assert in_process(on_own_machine, *arguments, batch=5) == -signal.SIGTERM
    assert checkpoints.latest(bucket, storage_options=minio.options).step == 6

    is_over = threading.Event()
    relay.on_data = lambda data: b"safetensors HTTP" in data and b"PUT" in data and is_over.wait()
    assert in_process(on_own_machine, *arguments, batch=1, upload_deadline=0.5) == -signal.SIGTERM
    is_over.set()
    assert "`upload_deadline` of 0.5 seconds" in Path("warning").read_text()
    assert checkpoints.latest(bucket, storage_options=minio.options).step == 6
    assert run(f"{bucket}/m.keras", minio.options) == stock("m.keras")


def test_training_goes_on_while_the_uplink_stands_still(relay, s3, bucket, monkeypatch):
    monkeypatch.setattr(_mirror, "_BACKLOG_BYTES", 0)
    new_machine()
    is_open, counts = threading.Event(), []

    def stall():
        relay.on_data = lambda data: is_open.wait(120)

    def count_and_open():
        Writer.settle()
        [mirror] = _seam.mirrors
        counts.append(len({n.stat().st_ino for n in mirror.parent.rglob("*") if n.is_file()}))
        is_open.set()

    steps = At(stall, batch=1), At(count_and_open, epoch=29)
    with pytest.warns(KerasxWarning, match=f"far behind the saves, so {bucket}/\\d+.weights.h5"):
        run(
            f"{bucket}/{{epoch}}.weights.h5",
            relay.options,
            *steps,
            epochs=30,
            save_weights_only=True,
        )
    assert counts[0] < 20
    assert epochs_in(bucket, relay.options) == [4, 29, 30]
    assert all(s3.exists(f"{bucket}/{epoch}.weights.h5") for epoch in (4, *range(26, 31)))


def test_before_the_deadline_the_last_state_overtakes_old_keras_files(relay, bucket):
    is_open, is_over = threading.Event(), threading.Event()

    def stall():
        relay.on_data = lambda data: is_open.wait(120)

    def open_and_crash():
        # From here on, the fifth epoch's file is the one that takes too long.
        relay.on_data = lambda data: b"/5.weights.h5" in data and is_over.wait(120)
        threading.Timer(0.2, is_open.set).start()
        crash()

    saving = {"save_weights_only": True, "upload_deadline": 6}
    with pytest.warns(KerasxWarning, match="uploaded, but .* left out .*5.w"), pytest.raises(Crash):
        steps = At(stall, batch=1), At(open_and_crash, epoch=7)
        run(f"{bucket}/{{epoch}}.weights.h5", relay.options, *steps, epochs=8, **saving)
    assert epochs_in(bucket, relay.options) == [4, 7]
    is_over.set()


def test_a_short_outage_costs_a_warning(minio, bucket):
    def come_back():
        time.sleep(0.5)
        minio.start()

    with pytest.warns(KerasxWarning, match="Training goes on, and uploads are tried again"):
        found = run(
            f"{bucket}/m.keras", minio.options, At(minio.stop, epoch=1), At(come_back, epoch=5)
        )
    assert found == stock("m.keras")
    assert epochs_in(bucket, minio.options) == [4, 5, 6]


def test_a_long_outage_ends_the_fit_and_the_next_goes_on(minio, bucket):
    saving = {"outage_limit": 0.2, "background": False}
    try:
        with (
            pytest.warns(KerasxWarning, match="tried again"),
            pytest.raises(checkpoints.CheckpointError, match=r"`outage_limit` of 0\.2 seconds"),
        ):
            run(f"{bucket}/m.keras", minio.options, At(minio.stop, epoch=2), **saving)
    finally:
        minio.start()
    assert checkpoints.current_epoch(bucket, storage_options=minio.options) == 2
    assert run(f"{bucket}/m.keras", minio.options) == stock("m.keras")
    assert epochs_in(bucket, minio.options) == [4, 5, 6]


def test_of_two_writers_the_earlier_stops_and_changes_nothing(minio, s3, bucket, tmp_path):
    url, objects = f"{bucket}/m.keras", []

    def start_another():
        assert in_process(on_own_machine, tmp_path, url, minio.options) == 0
        objects.append(s3.find(bucket, detail=True))

    with pytest.raises(checkpoints.CheckpointError, match="Another process has taken over"):
        run(url, minio.options, At(start_another, epoch=2), background=False)
    assert [s3.find(bucket, detail=True)] == objects
    assert epochs_in(url, minio.options) == [4, 5, 6]


@only_on("jax", "torch")
def test_two_processes_go_on_from_a_bucket(minio, bucket):
    whole = results_of(start_pair("in_a_bucket", "whole/m.keras", None))
    arguments = "in_a_bucket", f"{bucket}/m.keras", minio.options
    assert all(map(exit_code_of, start_pair(*arguments, signal.SIGTERM)))
    assert checkpoints.latest(bucket, storage_options=minio.options).step == 4
    assert results_of(start_pair(*arguments)) == whole
