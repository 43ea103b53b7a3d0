"""What a worker's process does: it runs the trials that it is sent, one by one."""

import functools
import gc
import threading
import traceback
import warnings
from pathlib import Path
from typing import Any

from keras_tuner.engine.trial import Trial

from kerasx._worker_process import Channel, write_output_to
from kerasx.tuning import _memory
from kerasx.tuning._parallel import _parcel


class RemoteOracle:
    """Has the public attributes and methods of the oracle in the script's process."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._lock = channel, threading.Lock()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        is_method, value = self._ask("get", name)
        return functools.partial(self._call, name) if is_method else value

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self._ask("call", name, args, kwargs)

    def _ask(self, *question: Any) -> Any:
        with self._lock:
            self._channel.send(*question)
            answer, error = self._channel.receive()
        if error:
            raise error
        return answer


def serve(channel: Channel, folder: Path) -> None:
    def forward(message: Any, category: type, filename: str, lineno: int, *_: Any) -> None:
        channel.send("warning", str(message), category, filename, lineno)

    # The file stays open, as a cleaner may empty the temporary folder during a long search.
    with (folder / _parcel.NAME).open("rb") as parcel, _memory.quick_collections():
        warnings.showwarning = forward  # type: ignore[assignment]
        channel.send("ready")
        while True:
            try:
                trial, log = channel.receive()
            except (EOFError, ConnectionError):
                return
            write_output_to(log)
            try:
                _run(trial, channel, *_parcel.read(parcel, RemoteOracle(channel)))
            except Exception as error:
                error.add_note(
                    f"In the worker of trial {trial.trial_id}:\n{traceback.format_exc()}"
                )
                return channel.send("error", error)
            gc.collect()
            channel.send("done", trial)


def _run(trial: Trial, channel: Channel, tuner: Any, args: Any, kwargs: Any) -> None:
    def report(place: tuple[int, ...]) -> None:
        channel.send("training", place, trial.hyperparameters)

    tuner.run_as_worker(trial, report, args, kwargs)
