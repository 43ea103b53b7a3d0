"""A process that works for this one, and never outlives it.

The new process sets itself up before it imports Keras, so this module must not import it.
"""

import contextlib
import dataclasses
import importlib
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle
import loky.backend
import psutil

# A process that is told to end gets so many seconds for its exit handlers.
_EXIT_SECONDS = 30


@dataclasses.dataclass
class Share:
    """A process's part of the machine. Without `cores`, it may run on any."""

    cores: list[int]
    environment: dict[str, str]


class Channel:
    """One end of a pipe for messages, which may hold a script's own functions and classes."""

    def __init__(self, connection: Connection) -> None:
        self.connection, self._lock = connection, threading.Lock()

    def send(self, *message: Any) -> None:
        pickled = cloudpickle.dumps(message)
        with self._lock:
            self.connection.send_bytes(pickled)

    def receive(self) -> Any:
        return pickle.loads(self.connection.recv_bytes())


class WorkerProcess:
    """Calls `serve(channel, folder)` of a module. Unlike `spawn`, loky doesn't run the script."""

    def __init__(self, module: str, share: Share, folder: Path, log: Path) -> None:
        context = loky.backend.get_context("loky")
        own_end, other_end = context.Pipe()
        watched, self._lifeline = context.Pipe(duplex=False)
        start_method = multiprocessing.get_start_method(allow_none=True)
        self._process = context.Process(
            target=_main,
            args=(module, other_end, watched, share.cores, folder, log, start_method),
            env=share.environment,
            daemon=False,  # A daemon can't have data workers.
        )
        self._process.start()
        other_end.close()
        watched.close()
        self.channel = Channel(own_end)

    def tell(self, *message: Any) -> None:
        """If the process has died, `is_alive` will say so."""
        with contextlib.suppress(OSError):
            self.channel.send(*message)

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def memory(self) -> int:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._process.pid).memory_info().rss
        return 0

    def terminate(self) -> None:
        self._process.terminate()

    def end(self, is_patient: bool = True) -> str:
        """Ends the process and all that it has started. Returns how it has ended, in words."""
        self.channel.connection.close()
        # Its children have its end of every pipe, so only the system knows when it is gone.
        for _ in range(_EXIT_SECONDS * 20 * is_patient):
            if self._process.is_alive():
                self._process.join(0.05)
        _kill_group(self._process.pid)
        if self._process.is_alive():  # It may not have a group yet.
            psutil.Process(self._process.pid).kill()
        self._process.join()
        self._lifeline.close()
        code = self._process.exitcode
        return f"signal {signal.Signals(-code).name}" if code < 0 else f"exit code {code}"


def write_output_to(log: Path) -> None:
    """Sends all that the process prints to a file, also from C and from its children."""
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())


def _main(
    module: str,
    connection: Connection,
    lifeline: Connection,
    cores: list[int],
    folder: Path,
    log: Path,
    start_method: str | None,
) -> None:
    if sys.platform != "win32":
        os.setsid()  # Ctrl-C then reaches only the parent, and one call ends all the children.
    if cores and sys.platform == "linux":
        os.sched_setaffinity(0, cores)
    threading.Thread(target=_end_with_parent, args=(lifeline, folder), daemon=True).start()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    write_output_to(log)
    # loky has made its own method the default, but data workers must start as in the script.
    multiprocessing.set_start_method(start_method, force=True)
    importlib.import_module(module).serve(Channel(connection), folder)


def _end_with_parent(lifeline: Connection, folder: Path) -> None:
    with contextlib.suppress(EOFError, OSError):
        lifeline.recv_bytes()
    shutil.rmtree(folder, ignore_errors=True)
    _kill_group(os.getpid())
    os._exit(1)


def _kill_group(leader: int) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)
