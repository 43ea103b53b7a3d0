"""Data workers, the processes that they start, and how both end."""

import multiprocessing
import os
import signal
import subprocess
import time

import keras
import numpy as np
import pytest

from kerasx.data import Resumable
from tests.support import in_process

KINDS = pytest.mark.parametrize("kind", ["PyDataset", "DataLoader"])


class Calls(keras.utils.PyDataset):
    def __init__(self, function):
        super().__init__(workers=1, use_multiprocessing=True)
        self.function = function

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return np.array(self.function(index))


def in_a_worker(kind, function):
    multiprocessing.set_start_method("fork", force=True)  # As in a script's own process.
    source = Calls(function)
    if kind == "DataLoader":
        source = pytest.importorskip("torch").utils.data.DataLoader(source, None, num_workers=1)
    return iter(Resumable(source))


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
    batches = in_a_worker(kind, hang_after_the_first)
    [worker] = next(batches)[0].tolist()
    assert [each.pid for each in multiprocessing.active_children()] == [worker]
    if is_dropped:
        [process], batches = multiprocessing.active_children(), None
        process.join(20)
        assert process.exitcode is not None


@KINDS
def test_what_a_worker_starts_can_be_terminated(kind):
    assert in_process(read_children, kind) == 0


@KINDS
@pytest.mark.parametrize("is_dropped", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_hanging_worker_is_ended_with_its_pass_or_at_exit(kind, is_dropped):
    assert in_process(leave_a_hanging_worker, kind, is_dropped) == 0
