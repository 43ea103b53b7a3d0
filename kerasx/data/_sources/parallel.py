"""Makes batches in several threads or processes, which can be ended at any moment.

`multiprocessing.Pool` can't: its workers share locks, so it can hang when it is ended while a large
batch is under way, and it waits for ever for the batch of a worker that was killed.
"""

import collections
import itertools
import multiprocessing
import pickle
import queue
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

from kerasx.data._sources.workers import Shelter

Task = tuple[Any, ...]


def in_threads(
    functions: Sequence[Callable[..., Any]], tasks: Iterator[Task], ahead: int
) -> Iterator[Any]:
    """Yields the tasks' results in order. Each function has a thread, and takes the next task."""
    # The garbage collector may close this generator in any thread, so closing waits for none.
    work: queue.SimpleQueue[tuple[Future[Any], Task] | None] = queue.SimpleQueue()

    def serve(function: Callable[..., Any]) -> None:
        for future, task in iter(work.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*task))
                except BaseException as failure:
                    future.set_exception(failure)

    def submit(count: int) -> None:
        for task in itertools.islice(tasks, count):
            pending.append(Future())
            work.put((pending[-1], task))

    pending: collections.deque[Future[Any]] = collections.deque()
    try:
        for function in functions:
            threading.Thread(target=serve, args=(function,), daemon=True).start()
        submit(ahead)
        while pending:
            result = pending.popleft().result()
            submit(1)
            yield result
    finally:
        for future in pending:
            future.cancel()
        for _ in functions:
            work.put(None)


def in_processes(
    function: Callable[..., Any], count: int, tasks: Iterator[Task], ahead: int
) -> Iterator[Any]:
    """Yields the tasks' results in order, from `count` worker processes."""
    shelter = Shelter()
    workers: list[_Worker] = []

    def end_workers() -> None:
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.join()

    close = shelter.closer(end_workers)
    try:
        workers.extend(_Worker(function, shelter) for _ in range(count))
        yield from in_threads(workers, tasks, ahead)
    finally:
        close()


class _Worker:
    """Calls a function in a process of its own, through a pipe of its own."""

    def __init__(self, function: Callable[..., Any], shelter: Shelter) -> None:
        self._pipe, other_end = multiprocessing.Pipe()
        with other_end:
            arguments = function, other_end, shelter
            self.process = multiprocessing.Process(target=_answer, args=arguments, daemon=True)
            self.process.start()

    def __call__(self, *task: Any) -> Any:
        try:
            self._pipe.send(task)
            result, failure = self._pipe.recv()
        except (EOFError, OSError):
            self.process.join(1)
            raise RuntimeError(
                f"A data worker has ended with exit code {self.process.exitcode}. If the machine "
                "is out of memory, lower the dataset's `workers` or `max_queue_size`."
            ) from None
        if failure is not None:
            raise failure
        return result


def _answer(function: Callable[..., Any], pipe: Connection, shelter: Shelter) -> None:
    shelter.enter()
    while True:
        task = pipe.recv()
        try:
            pipe.send((function(*task), None))
        except Exception as failure:
            pipe.send((None, _portable(failure)))


def _portable(failure: Exception) -> Exception:
    """Returns the exception with its traceback as a note, or a stand-in if it can't be sent."""
    note = f"In a data worker:\n{''.join(traceback.format_exception(failure))}"
    try:
        failure = pickle.loads(pickle.dumps(failure))
    except Exception:
        failure = RuntimeError(f"{type(failure).__name__}: {failure}")
    failure.add_note(note)
    return failure
