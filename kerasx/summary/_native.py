"""Catches calls of `tf.summary`, whose step is only known after the execution that makes them."""

import contextlib
import io
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kerasx.summary import _event_files

UNKNOWN_STEP = -1


class Catcher:
    """A writer of TensorFlow's own, on a scratch file that is read back."""

    def __init__(self) -> None:
        import tensorflow as tf

        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.writer = tf.summary.create_file_writer(self._folder.name)
        [self._path] = Path(self._folder.name).iterdir()
        self._read = 0

    @contextlib.contextmanager
    def as_default(self, should_record: Callable[[], bool]) -> Iterator[None]:
        import tensorflow as tf

        with self.writer.as_default(UNKNOWN_STEP), tf.summary.record_if(should_record):
            yield

    def events(self) -> list[Any]:
        """Returns the events with a summary or a graph that have come since the last call."""
        with contextlib.suppress(RuntimeError):  # Code that borrowed the writer may have closed it.
            self.writer.flush()
        with self._path.open("rb") as file:
            file.seek(self._read)
            new = file.read()
        self._read += len(new)
        found = (event for _, event in _event_files.read_events(io.BytesIO(new)))
        return [event for event in found if event.HasField("summary") or event.graph_def]
