"""The base of kerasx's datasets: a `PyDataset` that keeps its own order and knows its place."""

import abc
import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasx import _keras_compat as compat
from kerasx import _processes
from kerasx._messages import check_int, warn
from kerasx.data._reading import Position, Reading
from kerasx.data._share import Share


class Feed(keras.utils.PyDataset, abc.ABC):
    """Serves passes over some data, in order, whatever `fit`'s own `shuffle` says.

    An epoch is one pass. With `steps_per_epoch`, epochs are cut from an endless run of passes.
    """

    def __init__(self, seed: int | None) -> None:
        super().__init__()
        self._seed_was_given = seed is not None
        # `keras.utils.set_random_seed` seeds Python's generator.
        self.seed = random.getrandbits(32) if seed is None else check_int("seed", seed, minimum=0)
        self.reading: Reading | None = None
        # Called once, between the callbacks' `on_epoch_begin` and the next epoch's first batch.
        self.before_next_epoch: Callable[[], None] | None = None
        self._share = Share()
        self._position = Position()
        self._restored = False
        self._epoch_starting = False

    @abc.abstractmethod
    def pass_length(self, number: int) -> int | None:
        """The number of batches in a pass, if it is known and finite."""

    @abc.abstractmethod
    def read_pass(self, number: int, start: int) -> Iterator[Any]:
        """The batches of a pass, less the first `start`."""

    @abc.abstractmethod
    def sample(self, index: int) -> Any:
        """A batch for a look at the data. It doesn't move the position."""

    @abc.abstractmethod
    def identity(self) -> dict[str, Any]:
        """What the order depends on, to be compared on resume."""

    def read_share(self, number: int, start: int) -> Iterator[Any]:
        """This process's rows of the batches of `read_pass`."""
        return map(self._share.of_batch, self.read_pass(number, start))

    def take_share(self, share: Share) -> None:
        if share.shares > 1 and share != self._share and not self._seed_was_given:
            self.seed = int(_processes.gather(b"%d" % self.seed)[0])  # Or the shares would overlap.
        if _processes.count() > 1 and keras.distribution.distribution() is None:
            warn("Each process gets all the data. Call `fit` inside `kerasx.distribute.scope`.")
        self._share = share

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was trained on."""
        return {**self.position._asdict(), "seed": self.seed, **self.identity()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes the next `fit` go on from a saved position."""
        self.stop_reading()
        self._position = Position(state["passes"], state["batch"])
        self._restored = True
        if self._seed_was_given and state["seed"] != self.seed:
            warn(
                f"The tracked {type(self).__name__} has seed={self.seed}, but goes on with the "
                f"saved run's seed={state['seed']}."
            )
        self.seed = state["seed"]
        for name, value in self.identity().items():
            if state.get(name, value) != value:
                warn(
                    f"The {name} of the tracked {type(self).__name__} was {state[name]} and is now "
                    f"{value}, so its batches are not those that the saved run would have had."
                )

    @property
    def position(self) -> Position:
        return self.reading.position() if self.reading else self._position

    def announced_length(self) -> int | None:
        """The length of an epoch that Keras is told. It must be the same after a restart."""
        return self.pass_length(0) or None

    def go_to(self, passes: int) -> None:
        self.stop_reading()
        self._position = Position(passes)

    def stop_reading(self) -> None:
        if self.reading and (self.reading.taken or self.reading.has_ended):
            self._position = self.reading.position()
            self._restored = False
        self.reading = None
        self._epoch_starting = False

    def start_at_whole_pass(self) -> None:
        """Rounds a restored position up to the next pass, as any new loop over the data does."""
        self._restored = False

    def start_reading(self, one_pass: bool) -> Reading:
        self.stop_reading()
        passes, batch = self._position
        if batch and (not self._restored or batch == self.pass_length(passes)):
            self._position = self._position.next_pass()
        self.reading = reading = Reading(self, self._position, one_pass)
        reading.read_ahead(1)  # A replay, or an error, is best had on the main thread.
        return reading

    # Keras's side

    @property
    def workers(self) -> int:
        # Keras reads this as it takes the data on, which ends what an aborted loop left open.
        self.stop_reading()
        self.take_share(Share.current())
        return 1

    @property
    def num_batches(self) -> int | None:
        shares = self._share.shares  # Keras deals the indices out among the processes.
        if self.reading and not (self.reading.served or self.reading.has_ended):
            return self.reading.length and self.reading.length * shares  # Keras opens its iterator.
        if self._epoch_starting:
            return None
        length = self.announced_length()
        return compat.judged_length(length and length * shares, lambda: Judge(self, length), shares)

    def on_epoch_begin(self) -> None:
        hook, self.before_next_epoch = self.before_next_epoch, None
        if hook:
            hook()
        self._epoch_starting = True

    def on_epoch_end(self) -> None:
        if self.reading and self.reading.one_pass:
            # It stays current: on PyTorch, this can come before the last execution is trained.
            self.reading.has_ended = True

    def __getitem__(self, index: int) -> Any:
        if self._share != Share() and keras.distribution.distribution() is None:
            return self.sample(index)  # The scope has ended.
        reading, index = self.reading, index // self._share.shares
        # Keras shuffles the indices of a finite iterator, and counts those of an endless one.
        if not reading or reading.has_ended or (reading.length is None and index != reading.served):
            return self._share.of_batch(self.sample(index))
        batch = reading.serve()
        if batch is not None:
            return batch
        if reading.length is None:
            # Prefetched past the end of a stream, and never trained on.
            return self._share.of_batch(self.sample(0))
        raise IndexError(
            f"{type(self).__name__} ran out before the {reading.length} batches of this epoch. "
            "Its length must be right, and it can't be indexed while `fit` reads an epoch from it."
        )

    def __iter__(self) -> Iterator[Any]:
        return self.read_pass(self.position.passes, 0)

    def __len__(self) -> int:
        length = self.pass_length(self.position.passes)
        if length is None:
            raise TypeError(f"This {type(self).__name__} has no known length.")
        return length

    def __bool__(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, Any]:
        idle = {"reading": None, "before_next_epoch": None, "_epoch_starting": False}
        return {**vars(self), **idle, "_position": self.position}


class Judge:
    """Follows one loop of Keras's over a feed: a `fit`, an `evaluate` or a `predict`."""

    def __init__(self, feed: Feed, length: int | None) -> None:
        feed.stop_reading()
        self.length = length
        self._feed = feed
        self._announced = length or compat.UNBOUNDED
        self._reading: Reading | None = None
        self._short_epoch = contextlib.ExitStack()

    def take_one_pass(self) -> bool:
        if not self._feed._epoch_starting:
            return self.length is not None  # A progress bar, asking if there is a total.
        self._reading = self._feed.start_reading(one_pass=True)
        length = self._feed.pass_length(self._feed.position.passes)
        if length is None and self.length is not None:
            raise ValueError("Either every pass of the data has a known length, or none has.")
        return (length or 0) <= self._announced

    def is_over(self, batches_taken: int) -> bool:
        feed = self._feed
        if self._reading is None:
            self._reading = feed.start_reading(one_pass=False)
        feed._epoch_starting = False
        reading = self._reading
        if feed.reading is not reading:
            if reading.has_ended:
                return batches_taken >= self._announced  # The loop is over; a callback asks.
            raise RuntimeError(
                f"This {type(feed).__name__} was used for something else while `fit` was reading "
                "from it. Give validation and evaluation an object of their own."
            )
        if reading.one_pass:
            return self._is_pass_over(reading, batches_taken)
        reading.taken = batches_taken
        self._short_epoch.close()
        if reading.cut_at is None or batches_taken < reading.cut_at:
            return False
        reading.cut_at = None
        self._short_epoch.enter_context(compat.planned_short_epoch())
        return True

    def _is_pass_over(self, reading: Reading, batches_taken: int) -> bool:
        if reading.length is not None:
            reading.taken = max(reading.taken, min(batches_taken, reading.length))
            return batches_taken >= reading.length
        wanted = batches_taken - reading.taken
        available = reading.available(wanted)
        if available < wanted and not reading.trimmed:
            raise ValueError(
                "A stream of unknown length can only end within an execution of several batches "
                "(`steps_per_execution`) when it is trained on and tracked by a ModelCheckpoint. "
                "Otherwise give it a length, or give the number of steps."
            )
        reading.taken += available
        return not reading.available(1)
