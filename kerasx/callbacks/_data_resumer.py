"""Takes the data of a `fit` to a saved place, and says where it can't."""

from collections.abc import Sequence
from typing import Any

import keras

from kerasx._fit._fit import Fit
from kerasx._model import _processes
from kerasx.checkpoints._phases import Signature
from kerasx.checkpoints._state import _replay
from kerasx.checkpoints._state._replay import Replay
from kerasx.checkpoints._state._snapshot import Snapshot
from kerasx.checkpoints._state._trail import TRAINING, VALIDATION
from kerasx.data._feed import Feed


class DataResumer:
    def __init__(self, fit: Fit, snapshot: Snapshot, state: dict[str, Any], is_used: bool) -> None:
        """`is_used` says whether this process has read on from where the saved `fit` began."""
        assert snapshot.trail
        self._fit, self._snapshot, self._trail = fit, snapshot, snapshot.trail
        self._state, self._is_used = state, is_used
        self._replay: Replay | None = None

    @property
    def drawn(self) -> set[str]:
        """The global generators that must be left to a thread that reads the data."""
        return self._replay.drawn if self._replay else set()

    def in_brief(self, saved: dict[str, Any] | None) -> dict[str, Any] | None:
        """Returns the part of a finished `fit`'s data position that later fits depend on."""
        if saved is None:
            return None
        lasting = {each["index"] for each in saved["loops"] if each["remembers"]}
        marks = [
            each for each in saved["marks"] if each["loop"] in lasting or each["kind"] == "made"
        ]
        return {**saved, "marks": marks, "loops": [{**n, "objects": None} for n in saved["loops"]]}

    def restore(self, saved: dict[str, Any] | None, goes_on: bool) -> list[str]:
        """Restores the position of data in Keras's own adapters. Returns what is not restored."""
        data, clock = self._trail.data.get(TRAINING), self._fit.clock
        if saved is None:
            if not goes_on or not data:
                return []
            if clock.batch:
                _replay.skip_into_epoch(self._trail, clock.batch)
            return ["the data's order (kerasx 0.1.0 saved it only for data in `track`)"]
        self._replay = replay = Replay(self._trail, saved)
        changes = replay.changes()
        if data and not changes:
            changes = self._changes_of_machine()
        is_spent = bool(data and self._is_used and data.remembers)
        lost = {TRAINING, VALIDATION} if is_spent else {TRAINING} if changes else set()
        if self._fit.running and self._fit.running.arguments["validation_data"] is None:
            lost.add(VALIDATION)
        replay.run(goes_on, lost)
        if goes_on and changes:
            return [self._start_epoch_again(f"the {', the '.join(changes)}")]
        if goes_on and data and is_spent:
            if clock.batch:
                _replay.skip_into_epoch(self._trail, clock.batch)
            return [f"the data's order (this {data.name} has been read from: make it anew)"]
        if goes_on and clock.batch and id(self._fit.source) in self._snapshot.ignored:
            return [self._start_epoch_again("the data is in `ignore`")]
        if data and data.loop.is_arrays and "signature" in self._state and self._has_other_values():
            return ["the data (the arrays' values are not the saved run's)", *replay.problems]
        return replay.problems

    def restore_feeds(self, restored: Sequence[Any]) -> list[str]:
        """Makes the `restored` feeds go on from their states. Returns what is not restored."""
        source, clock = self._fit.source, self._fit.clock
        for feed in (each for each in restored if isinstance(each, Feed) and each is not source):
            feed.start_at_whole_pass()
        if not (isinstance(source, Feed) and any(each is source for each in restored)):
            return []
        if clock.batch and source.has_other_batches:
            source.go_to(source.position.passes)
            return [self._start_epoch_again("its batches are others")]
        source.go_on(clock.batch, self._snapshot.tracked.name_of(source) in self._state["tracked"])
        return []

    def reenter(self) -> None:
        """Restores the data's objects again, which a repeated `on_epoch_begin` may have changed."""
        if self._replay:
            self._replay.set_objects()

    def _has_other_values(self) -> bool:
        saved, now = self._state["signature"], self._snapshot.header["signature"]
        return Signature(*saved).data != Signature(*now).data and _processes.count() == 1

    def _changes_of_machine(self) -> list[str]:
        state = self._state
        sizes = {
            "backend": (state["model"]["backend"], keras.backend.backend()),
            "number of processes": (len(state.get("processes", [None])), _processes.count()),
        }
        return [
            f"{name} was {old} and is now {new}" for name, (old, new) in sizes.items() if old != new
        ]

    def _start_epoch_again(self, reason: str) -> str:
        clock = self._fit.clock
        again = f", so epoch {clock.epoch + 1} starts again" if clock.batch else ""
        clock.batch = 0
        return f"the data's order ({reason}{again})"
