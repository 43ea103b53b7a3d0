"""Data workers, the processes that they start, and how both end."""

import _thread
import gc
import importlib.util
import itertools
import multiprocessing
import os
import queue
import signal
import subprocess
import threading
import time
from pathlib import Path

import keras
import numpy as np
import pytest

from kerasx import checkpoints
from kerasx.data import Resumable
from kerasx.data._sources import parallel
from tests.data import spawned
from tests.support import TERMINATED, X, Y, in_process, kill, linear, same_on_every_backend, train

# The test must skip in its own process: in a child, a skip is only a failure.
NEEDS_TORCH = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
KINDS = pytest.mark.parametrize(
    "kind", ["PyDataset", pytest.param("DataLoader", marks=NEEDS_TORCH)]
)


class Calls(keras.utils.PyDataset):
    def __init__(self, function, workers, use_multiprocessing=True):
        super().__init__(workers=workers, use_multiprocessing=use_multiprocessing)
        self.function = function

    def __len__(self):
        return 12

    def __getitem__(self, index):
        batch = self.function(index)
        return np.array(batch) if isinstance(batch, list) else batch


def in_a_worker(*arguments, **keywords):
    return iter(with_workers(*arguments, **keywords))


def with_workers(kind, function, workers=1):
    multiprocessing.set_start_method("fork", force=True)  # As in a script's own process.
    source = Calls(function, workers)
    if kind == "DataLoader":
        import torch

        source = torch.utils.data.DataLoader(source, None, num_workers=workers)
    return Resumable(source)


def terminate_children(index):
    program = subprocess.Popen(["sleep", "2"])
    program.terminate()
    if not (fork := os.fork()):
        time.sleep(2)
        os._exit(0)
    os.kill(fork, signal.SIGTERM)
    return [program.wait(), os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])]


def hang_after_the_first(index):
    time.sleep(600 * index)
    return [os.getpid()]


def read_children(kind):
    assert next(in_a_worker(kind, terminate_children))[0].tolist() == [-signal.SIGTERM] * 2


def leave_a_hanging_worker(kind, is_dropped):
    global batches
    parallel._GRACE = 0.5
    batches = in_a_worker(kind, hang_after_the_first)
    [worker] = next(batches)[0].tolist()
    assert [each.pid for each in multiprocessing.active_children()] == [worker]
    if is_dropped:
        [process], batches = multiprocessing.active_children(), None
        process.join(20)
        assert process.exitcode is not None


def leave_while_a_worker_starts(kind):
    global batches
    # A worker that is still starting has its parent's handler, which swallows the signal.
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    delays, forks = [], itertools.count()
    os.register_at_fork(
        before=lambda: delays.append(next(forks)), after_in_child=lambda: time.sleep(delays[-1])
    )
    batches = in_a_worker(kind, lambda index: [index], workers=2)
    assert next(batches)[0].tolist() == [0]


def leave_with_large_batches_under_way():
    for _ in range(10):
        assert next(in_a_worker("PyDataset", lambda index: np.ones(1 << 19), workers=4))[0].all()
    assert not multiprocessing.active_children()


class Unreadable(Exception):
    """Can be pickled but not unpickled, as any exception with arguments of its own."""

    def __init__(self, file, cause):
        super().__init__(f"{file}: {cause}")


def read_failing_batches():
    def fail(error):
        raise error

    for fault, kind, message in [
        (lambda: fail(KeyError("no such row")), KeyError, "(?s)no such row.*in fail"),
        (lambda: fail(Unreadable("1.png", "cut short")), RuntimeError, "1.png: cut short"),
        (threading.Lock, TypeError, "cannot pickle"),
        (kill, RuntimeError, "worker .* exit code -9"),
    ]:
        batches = in_a_worker("PyDataset", lambda index, fault=fault: [fault() if index else 0], 2)
        assert next(batches)[0].tolist() == [0]
        with pytest.raises(kind, match=message):
            next(batches)
        assert not multiprocessing.active_children()


def count_workers_in_fit(kind):
    gc.disable()
    counts, (data, validation) = [], [with_workers(kind, lambda index: (X, Y)) for _ in range(2)]
    count = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: counts.append(len(multiprocessing.active_children()))
    )
    linear().fit(data, None, None, 3, 0, [count], validation_data=validation, validation_steps=2)
    # The validation's pass is not read to its end, so its worker lasts until the next begins.
    assert counts == [1, 1, 1]


def read_under_a_lock():
    lock = multiprocessing.Lock()

    def locked(index):
        with lock:
            time.sleep(0.05)
        return [index]

    with_workers("PyDataset", locked, workers=2).sample(0)
    assert lock.acquire(block=False)


def read_tensors_after_threads_have_run():
    import torch

    torch.set_num_threads(2)
    assert torch.ones(1 << 20).sum() == 1 << 20
    batches = in_a_worker("PyDataset", lambda index: torch.ones(1 << 20) * index)
    assert [int(each[0]) for [each] in batches] == list(range(12))


def signal_while_workers_start():
    os.setsid()
    forks = []
    # The first worker gives Keras its samples, so the third is the second epoch's.
    os.register_at_fork(
        before=lambda: forks.append(None),
        after_in_child=lambda: len(forks) == 3 and os.killpg(0, signal.SIGTERM),
    )
    train(linear(), data=with_workers("PyDataset", lambda index: (X, Y)))


def exit_while_threads_read():
    global batches
    first_two = threading.Barrier(2)

    def slow(index):
        if index < 2:
            first_two.wait()
        time.sleep(0.3 * index)
        Path(f"made-{index}").touch()
        return [index]

    batches = iter(Resumable(Calls(slow, workers=2, use_multiprocessing=False)))
    next(batches)


@pytest.mark.slow
@pytest.mark.later_cases()
@KINDS
def test_workers_end_with_their_pass(kind):
    assert in_process(count_workers_in_fit, kind) == 0


def test_a_worker_finishes_its_batch_and_releases_its_lock():
    assert in_process(read_under_a_lock) == 0


def test_a_thread_finishes_its_batch_before_the_exit():
    assert in_process(exit_while_threads_read) == 0
    assert Path("made-1").exists() and not Path("made-9").exists()


@pytest.mark.slow
@NEEDS_TORCH
def test_a_worker_can_use_pytorch():
    assert in_process(read_tensors_after_threads_have_run) == 0


def test_a_signal_that_ends_a_starting_worker_costs_no_save():
    assert in_process(signal_while_workers_start) == TERMINATED
    assert checkpoints.latest("run").step == 13


@pytest.mark.later_cases("slow")
@KINDS
def test_a_worker_that_is_still_starting_is_ended(kind):
    assert in_process(leave_while_a_worker_starts, kind) == 0


def test_workers_are_ended_while_they_send_large_batches():
    assert in_process(leave_with_large_batches_under_way) == 0


def test_a_worker_s_failure_or_death_is_raised_at_its_batch():
    assert in_process(read_failing_batches) == 0


def test_threads_keep_the_order_and_their_lead_and_end_with_the_pass():
    asked, before = [], set(threading.enumerate())

    def slow_at_first(index):
        asked.append(index)
        time.sleep(0.1 * (index == 0))
        return [index]

    source = Calls(slow_at_first, workers=3, use_multiprocessing=False)
    source.max_queue_size = 4
    batches = iter(Resumable(source))
    assert [next(batches)[0].item() for _ in range(3)] == [0, 1, 2]
    threads, batches = set(threading.enumerate()) - before, None
    for thread in threads:
        thread.join(20)
    assert threads and not any(thread.is_alive() for thread in threads)
    assert max(asked) < 3 + 4


@KINDS
def test_what_a_worker_starts_can_be_terminated(kind):
    assert in_process(read_children, kind) == 0


@pytest.mark.later_cases("slow")
@KINDS
@pytest.mark.parametrize("is_dropped", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_hanging_worker_is_ended_with_its_pass_or_at_exit(kind, is_dropped):
    assert in_process(leave_a_hanging_worker, kind, is_dropped) == 0


def test_a_worker_that_a_foreign_thread_has_forked_ends_cleanly():
    def fork():
        threading.current_thread()  # Any line of logging does this.
        (worker := multiprocessing.get_context("fork").Process(daemon=True)).start()
        worker.join()
        exit_codes.put(worker.exitcode)

    exit_codes = queue.SimpleQueue()
    _thread.start_new_thread(fork, ())
    assert exit_codes.get(timeout=60) == 0


def read_with_persistent_workers():
    import torch

    def passes(**arguments):
        data = Resumable(torch.utils.data.DataLoader(spawned.Rows(), 3, True, **arguments), seed=0)
        next(data.read_pass(0, 1))  # A pass is given up with batches under way.
        rows = [batch for number in range(3) for [batch] in data.read_pass(number, number)]
        return np.concatenate(rows)

    gc.disable()
    found = passes(num_workers=2, persistent_workers=True, multiprocessing_context="spawn")
    assert len(set(found[:, 0])) == 2 and not found[:, 1].any()
    np.testing.assert_array_equal(found[:, 2:], passes()[:, 2:])
    gc.collect()
    assert not multiprocessing.active_children()


@NEEDS_TORCH
@same_on_every_backend
def test_persistent_workers_last_import_no_keras_and_give_the_same_batches():
    assert in_process(read_with_persistent_workers) == 0
