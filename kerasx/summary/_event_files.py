"""A run's event files, from which a resume cuts what the stopped process logged after its state.

TensorBoard's own way, `SessionLog.START`, drops events by their step alone, and so can't tell the
abandoned epochs from those before them. So marks in each file say which state an event belongs to.
"""

import os
import re
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from kerasx import _keras
from kerasx._keras._tensorboard import make_folders
from kerasx.summary._encoding import Summary

_HEADER = struct.Struct("<QI")  # A header has a record's length, and the checksum of that number.
_FOOTER_SIZE = 4
_MARK_SIZE, _SCALAR_SIZE = 100, 500  # A mark's event and a scalar's event have at most these sizes.


class Moment(NamedTuple):
    """The clock of the earliest state that has a given event behind it."""

    step: int
    epoch: int


class EventFile:
    """What one `fit` writes to one folder."""

    def __init__(self, folder: str, run: str, first_step: int | None) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        make_folders(folder)
        # Readers take a folder's files in the order of their names. Other writers put a host's name
        # where the `~` is.
        seconds, rest = divmod(time.time_ns(), 10**9)
        path = f"{folder}/events.out.tfevents.{seconds}.~{rest:09}.{run}"
        self._records = RecordWriter(_keras.open_file(path, "wb"))
        self._is_remote = "://" in folder  # In a bucket, each flush uploads the whole file.
        self._moment: Moment | None = None
        self._write(file_version="brain.Event:2")
        # A start event makes a reader drop the abandoned steps that it already has. The event is
        # written twice, because a reader ignores the first start that it sees.
        for _ in range(0 if first_step is None else 2):
            self._write(step=first_step, session_log={"status": "START"})

    def write(self, summary: Summary, step: int, moment: Moment) -> None:
        self.write_event(step, moment, summary=summary)

    def write_event(self, step: int, moment: Moment, **content: Any) -> None:
        if moment != self._moment:
            self._moment = moment
            mark = f"kerasx step {moment.step} epoch {moment.epoch}"
            self._write(step=step, session_log={"status": "CHECKPOINT", "msg": mark})
        self._write(step=step, **content)
        if not self._is_remote:
            self.flush()

    def flush(self) -> None:
        self._records.flush()

    def close(self) -> None:
        self._records.close()

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())


def holds_run(folder: str) -> bool:
    """Whether the folder has the curves of some `fit`, and not only what a script has added."""
    for path in Path(folder).glob("events.out.tfevents.*"):
        with path.open("rb") as file:
            events = (event for _, event in read_events(file, longest=_SCALAR_SIZE) if event)
            tags = (value.tag for event in events for value in event.summary.value)
            if any(tag.startswith(("batch_", "epoch_", "evaluation_")) for tag in tags):
                return True
    return False


def cut_after(folder: str, run: str, last: Moment) -> None:
    """Cuts a run's event files back to a state. No other file is touched."""
    for path in sorted(Path(folder).glob(f"events.out.tfevents.*.{run}"), reverse=True):
        end, has_earlier_events = 0, False
        with path.open("rb") as file:
            for event_end, event in read_events(file, longest=_MARK_SIZE):
                if event and (mark := re.findall(r"\d+", event.session_log.msg)):
                    if Moment(*map(int, mark)) > last:
                        break
                    has_earlier_events = True
                end = event_end
        if end < path.stat().st_size:
            os.truncate(path, end)
        if has_earlier_events:
            return


def read_events(file: BinaryIO, longest: float = float("inf")) -> Iterator[tuple[int, Any]]:
    """Each whole record's end, and its event, or None if it is longer than `longest`."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    size, start = file.seek(0, os.SEEK_END), 0
    while start + _HEADER.size <= size:
        file.seek(start)
        length, _ = _HEADER.unpack(file.read(_HEADER.size))
        start += _HEADER.size + length + _FOOTER_SIZE
        if not length or start > size:  # A kill has cut the file short, or left zeros at its end.
            return
        try:
            event = Event.FromString(file.read(length)) if length <= longest else None
        except DecodeError:  # TensorBoard, too, reads no further than the first damage.
            return
        yield start, event
