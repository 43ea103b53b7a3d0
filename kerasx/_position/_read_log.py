"""What Keras's loops have done with the data, so that `_replay.py` can do it again."""

import base64
import collections
import dataclasses
import functools
import json
import time
import zlib
from collections.abc import Callable, Collection
from typing import Any, Literal

import keras
import numpy as np
import safetensors.numpy

from kerasx import _keras
from kerasx._fit._fit import Fit
from kerasx._model import _generators
from kerasx._position._bookmarks import Bookmarks, checksum_of
from kerasx._position._sources import Bookmark, Source, source_of
from kerasx._position._sources.py_dataset import GeneratorSource
from kerasx._position._sources.tf_data import TFDataSource
from kerasx._state._fingerprint import fingerprint
from kerasx._storage import _codec

TRAINING, VALIDATION = 0, 1
LONG_RESTART = 60  # A restart that has so many seconds of reading to do is worth a line.

Generators = dict[str, Any]


@dataclasses.dataclass
class LoopEvent:
    """One thing that a loop did, and all that its outcome depended on.

    Attributes:
        kind: The loop was "made", "opened" an iterator for its next epoch, or ran an "epoch".
        opened: How many iterators each loop had opened before. `tf.data` shuffles by that count.
        counters: Those of Keras's loop.
        generators: The global random generators, packed, as far as a replay needs to be told them.
        objects: The state of the data's own objects. None where earlier events lead up to it.
        begins_pass: Whether the epoch's first batch was its iterator's first.
        has_leftovers: Whether the epoch began with batches that were made for the one before.
        first_batch_checksum: The fingerprint of the epoch's first batch.
        memory: The source's. With it, the event doesn't depend on earlier ones.
        fills_cache: Whether it belongs to the pass that has filled a cache with random values.
    """

    loop: int
    kind: Literal["made", "opened", "epoch"]
    opened: list[int]
    generators: str | None
    counters: dict[str, Any] | None = None
    objects: list[Any] | None = None
    begins_pass: bool = False
    has_leftovers: bool = False
    executions: int = 0
    is_over: bool = False
    first_batch_checksum: int | None = None
    memory: Any = None
    fills_cache: bool = False


class ReadLog:
    """Follows the data that stays in Keras's own adapters. A feed knows its own position.

    Attributes:
        sizes: Those of each loop when it was made, since training may change them.
        bookmark: The last one that training has passed, with its epoch.
        suspended: The rest of an epoch whose first batches a resume has skipped.
        drawn: The global generators that a pipeline's threads have drawn from in this pass.
    """

    def __init__(self, fit: Fit, known: Collection[int], ignored: Collection[int]) -> None:
        assert fit.running
        self.events: list[LoopEvent] = []
        self.sources: dict[int, Source] = {}
        self.loops: dict[int, _keras.EpochLoop] = {}
        self.sizes: dict[int, dict[str, Any]] = {}
        self.opened, self.drawn = [0, 0], list[str]()
        self.bookmark: tuple[LoopEvent, Bookmark] | None = None
        self.suspended: _keras.Epoch | None = None
        self.bookmarks: Bookmarks | None = None
        self._fit, self._running, self._known, self._ignored = fit, fit.running, known, ignored
        self._current: dict[int, LoopEvent] = {}
        # These are the generators at the start of each loop's epoch, and as a replay leaves them.
        self._at_start: dict[int, Generators] = {}
        self._replayed: dict[int | None, dict[str, int]] = {}
        self._has_validation = self._has_told = False
        if self._follow(TRAINING, loop := fit.running.training) and not loop.is_arrays:
            self.bookmarks = Bookmarks(self.sources[TRAINING], loop)
            fit.on_close(self.bookmarks.close)
        self._restart_point = self._reading_time()

    def make_validation(self) -> None:
        if self._has_validation:
            return
        self._has_validation = True
        made = LoopEvent(VALIDATION, "made", list(self.opened), _pack(self._generators()))
        loop = self._running.validation()
        if not loop.is_arrays and self._follow(VALIDATION, loop):
            self.sources[VALIDATION].begin()
            self.events.append(made)

    def end_batches(self, is_stopped: bool) -> None:
        if event := self._current.get(TRAINING):
            event.is_over = not is_stopped
            if event.is_over:
                self._drop_needless_generators(event)

    def is_read_ahead(self) -> bool:
        """Whether a thread may be using the training data, and the global generators, right now."""
        source, event = self.sources.get(TRAINING), self._current.get(TRAINING)
        if not (source and event) or (loop := self.loops[TRAINING]).is_arrays:
            return False
        is_threaded = source.is_threaded or keras.backend.backend() == "tensorflow"
        return is_threaded and (loop.is_within_pass or not event.is_over)

    def state_dict(self, is_last: bool = False) -> dict[str, Any]:
        """`is_last` says that the `fit` will read no more."""
        self._bookmark_for_save()
        loops = []
        for index, source in self.sources.items():
            loop, is_training = self.loops[index], index == TRAINING
            now = {"counters": loop.counters(), "sizes": self.sizes[index], "index": index}
            now["goes_on"] = is_training and (loop.is_within_pass or loop.has_leftovers)
            now["is_busy"] = is_busy = is_training and self.is_read_ahead()
            has_objects = not is_busy or (is_last and isinstance(source, TFDataSource))
            now["objects"] = source.state_dict() if has_objects else None
            now["settings"] = source.settings()
            # With `steps_per_epoch`, the next pass's iterator is open before its epoch.
            now["is_at_rest"] = not (is_training and (is_busy or loop.steps_per_epoch))
            now["memory"] = source.memory(is_last) if is_last or now["is_at_rest"] else None
            loops.append(now)
        state: dict[str, Any] = {
            "marks": list(map(vars, self.events)),
            "loops": loops,
            "keras": _keras.RELEASE,
        }
        for number, each in enumerate(self.events):
            if self.bookmark and each is self.bookmark[0]:
                state["bookmark"] = {"event": number, **vars(self.bookmark[1])}
        return {**state, "opened": list(self.opened), "drawn": self.drawn}

    def unsaved(self) -> dict[str, bool]:
        return {name: each for n in self.sources.values() for name, each in n.unsaved().items()}

    def record(self, event: LoopEvent, epoch: _keras.Epoch) -> _keras.Epoch:
        """Returns the epoch, and notes in `event` how it goes."""
        self._current[event.loop] = event
        # Only TensorFlow opens a `tf.data` iterator before its first batch is wanted.
        self.opened[event.loop] += event.begins_pass and not _opens_at_once()
        return self._recorded(event, epoch)

    def _recorded(self, event: LoopEvent, epoch: _keras.Epoch) -> _keras.Epoch:
        loop = self.loops[event.loop]
        bookmarks = self.bookmarks if event.loop == TRAINING else None
        for execution in epoch:
            event.executions += 1
            before = loop.batches_given - loop.steps_per_execution
            if event.executions > 1 or loop.can_seek or event.has_leftovers:
                yield execution
            else:
                see = functools.partial(self._note_first_batch, event)
                with loop.watching(execution, see) as watched:
                    yield watched
            if bookmarks:
                self._after_execution(event, bookmarks.trained_past(before))
        if event.loop == VALIDATION:
            self._drop_needless_generators(event)

    def _note_first_batch(self, event: LoopEvent, batch: Any) -> None:
        if event.first_batch_checksum is not None:
            return
        event.first_batch_checksum = checksum_of(batch)
        source, before = self.sources[event.loop], self._at_start.get(event.loop)
        if event.loop == TRAINING and before and source.is_threaded and source.may_remember:
            self.drawn = sorted(moved(before, _generators.capture()))

    def _after_execution(self, event: LoopEvent, bookmark: Bookmark | None) -> None:
        if bookmark:
            self._keep(bookmark, event, event.executions - 1)
        elif not self._has_told and self._reading_time() - self._restart_point > LONG_RESTART:
            self._tell_of_long_restart()

    def _bookmark_for_save(self) -> None:
        event = self._current.get(TRAINING)
        if not (self.bookmarks and event and event.executions and self.is_read_ahead()):
            return
        if bookmark := self.bookmarks.for_save(self.loops[TRAINING].batches_given):
            bookmark.is_at_save = True
            self._keep(bookmark, event, event.executions)

    def _keep(self, bookmark: Bookmark, event: LoopEvent, executions: int) -> None:
        bookmark.executions, bookmark.opened = executions, self.opened[TRAINING]
        bookmark.fills_cache, self.bookmark = event.fills_cache, (event, bookmark)
        self._restart_point = self._reading_time()

    def _reading_time(self) -> float:
        """Where threads read the data, the whole time is the most that they can have taken."""
        seconds = self.bookmarks.seconds_read if self.bookmarks else None
        return time.perf_counter() if seconds is None else seconds

    def _tell_of_long_restart(self) -> None:
        if not (source := self.sources[TRAINING]).will_get_bookmarks():
            _keras.print_message(
                f"\nA restart would read this {source.name}'s trained batches again, which may "
                "take over a minute by now. To spare that, pass `kerasx.data.Resumable` a function "
                "that makes one epoch's data."
            )
        self._has_told = True

    def _follow(self, index: int, loop: _keras.EpochLoop) -> bool:
        source = source_of(loop.source, self._known)
        if source.keeps_own_position or id(loop.source) in self._ignored:
            return False
        self.loops[index], self.sources[index] = loop, source
        self.sizes[index] = {
            "kind of data": "arrays" if loop.is_arrays else source.name,
            **loop.sizes(),
        }
        running, is_validation = self._running, index == VALIDATION
        other = running.training.source if is_validation else running.validation_source
        source.beside(other, is_validation and bool(loop.steps_per_epoch))
        self._fit.on_close(loop.wrap_epochs(functools.partial(self.begin_epoch, index)))
        self._fit.on_close(loop.before_opening(functools.partial(self._opening, index)))
        return True

    def begin_epoch(self, index: int, begin: Callable[[], _keras.Epoch]) -> _keras.Epoch:
        if index == TRAINING and (suspended := self.suspended):
            self.suspended = None
            if self._fit.clock.batch:
                return suspended
            # A stop at the last batch has kept Keras from ending that epoch's loop.
            collections.deque(suspended, maxlen=0)
            self.end_batches(is_stopped=False)
        loop = self.loops[index]
        event = self._add_event(index, "epoch", begins_pass=not loop.is_within_pass)
        event.is_over = index == VALIDATION
        return self.record(event, begin())

    def _opening(self, index: int) -> None:
        event, loop = self._current.get(index), self.loops[index]
        if index == TRAINING and event and event.executions and loop.steps_per_epoch:
            self._add_event(index, "opened")
        if index == TRAINING and self.bookmarks:
            self.bookmarks.begin_pass()
        self.opened[index] += _opens_at_once()

    def _add_event(
        self, index: int, kind: Literal["opened", "epoch"], begins_pass: bool = False
    ) -> LoopEvent:
        source, loop = self.sources[index], self.loops[index]
        own = [each for each in self.events if each.loop == index and each.kind != "made"]
        event = LoopEvent(index, kind, list(self.opened), None, loop.counters(), None, begins_pass)
        event.has_leftovers = kind == "epoch" and loop.has_leftovers
        is_opened = bool(own) and own[-1].kind == "opened"
        is_at_rest = kind == "opened" or (begins_pass and not is_opened)
        event.fills_cache = source.has_random_cache and (
            not own or (own[-1].fills_cache and not is_at_rest)
        )
        if is_at_rest:
            event.memory = source.memory()
        is_fresh = event.memory is not None or (
            not source.remembers and (begins_pass or is_at_rest)
        )
        if is_fresh or not own:
            event.objects = source.state_dict()
        if generators := self._generators(loop.is_arrays):
            event.generators = _pack(generators)
        self._at_start[index] = generators
        if is_fresh:
            self._replayed.pop(index, None)
        if is_fresh and (begins_pass or source.remembers):
            is_last_needed = is_opened or event.has_leftovers
            forgotten = {id(n) for n in own[: len(own) - is_last_needed] if not n.fills_cache}
            self.events = [each for each in self.events if id(each) not in forgotten]
            if index == TRAINING:
                self._restart_point = self._reading_time()
        self.events.append(event)
        return event

    def _generators(self, is_arrays: bool = False) -> Generators:
        found = {} if self.is_read_ahead() else _generators.capture()
        # Keras shuffles arrays with one of these two.
        return {n: v for n, v in found.items() if not is_arrays or n in ("numpy", "torch")}

    def _drop_needless_generators(self, event: LoopEvent) -> None:
        """A replay needs none that the epoch hasn't drawn from, or that its own reading has set.

        Else the states of a run on a Python generator would grow by 11 kB with each epoch.
        """
        before, source = self._at_start.pop(event.loop, {}), self.sources[event.loop]
        # A replay reads all the epochs of all the generators, but only some passes of other data.
        key = None if isinstance(source, GeneratorSource) else event.loop
        known = self._replayed.pop(key, {})
        is_arrays = self.loops[event.loop].is_arrays
        if (is_arrays and event.objects is not None) or not (
            before and (after := self._generators())
        ):
            return
        drawn = moved(before, after)
        if event.objects is None:
            needed = (name for name in drawn if known.get(name) != fingerprint(before[name]))
            event.generators = _pack({name: before[name] for name in needed})
        if not source.is_threaded:
            self._replayed[key] = known | {name: fingerprint(after[name]) for name in drawn}


def moved(before: Generators, now: Generators) -> set[str]:
    return {name for name, old in before.items() if fingerprint(now.get(name)) != fingerprint(old)}


def _pack(generators: Generators) -> str | None:
    if not generators:
        return None
    arrays: _codec.Arrays = {}
    text = json.dumps(_codec.encode(generators, "generators", arrays))
    arrays["json"] = np.frombuffer(text.encode(), np.uint8)
    return base64.b64encode(zlib.compress(safetensors.numpy.save(arrays), 1)).decode()


def unpack_generators(packed: str) -> Generators:
    arrays = safetensors.numpy.load(zlib.decompress(base64.b64decode(packed)))
    return _codec.decode(json.loads(arrays["json"].tobytes()), arrays)


def _opens_at_once() -> bool:
    return keras.backend.backend() == "tensorflow"
