"""All that a state holds, taken from a running `fit`."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import keras

from kerasx._fit._fit import Fit
from kerasx._messages import warn
from kerasx._model import _generators, _optimizers
from kerasx.checkpoints._state import _model_state, _tracking, _workers
from kerasx.checkpoints._state._history import History, storable
from kerasx.checkpoints._state._tracking import Tracked
from kerasx.checkpoints._state._trail import Trail
from kerasx.checkpoints._storage import _codec
from kerasx.checkpoints._storage._codec import Arrays
from kerasx.data._feed import Feed

# These callbacks aren't saved: the run keeps the history itself, and a progress bar belongs to one
# process.
_NEVER_TRACKED = keras.callbacks.History | keras.callbacks.ProgbarLogger
_MUCH_DATA = 64 << 20


class Snapshot:
    """Gathers a state from the `fit`, and holds the parts of it that the `fit` doesn't.

    Attributes:
        header: The run's identifier, and the phase's number and signature.
        legs: For each earlier `fit` of the phase, its `epochs` and how far it moved the data on.
        restarts: The clocks at which the phase has gone on from a state.
    """

    def __init__(self, fit: Fit, listed: Sequence[Any], ignored: Sequence[Any]) -> None:
        """Within a class, the `listed` objects are numbered before those that `fit` has."""
        self.header: dict[str, Any] = {}
        self.legs: list[dict[str, Any]] = []
        self.restarts: list[dict[str, int]] = []
        self.history, self._saved_at = History(), time.monotonic()
        self.first_rates = [float(rate.numpy()) for rate in _optimizers.learning_rates(fit.model)]
        self.trail: Trail | None = None
        self._has_warned_of_size = False
        self._fit, self._named = fit, set[str]()
        sources = [fit.source, fit.running and fit.running.validation_source]
        found = [each for each in fit.callbacks if not isinstance(each, _NEVER_TRACKED)]
        found += [each for each in sources if isinstance(each, Feed)]
        self.ignored = set(map(id, ignored))
        items = [*listed, *(each for each in found if id(each) not in self.ignored)]
        self._known = {*map(id, [*items, *sources, *fit.callbacks, *ignored])}
        self._known |= _tracking.ids_in(fit.model)
        self.tracked = Tracked(items, self._known)

    def follow_data(self) -> None:
        if self._fit.running:
            self.trail = Trail(self._fit, self._known, self.ignored)

    def begin(self) -> None:
        """Starts to count changes of attributes as part of the run's state."""
        self._known |= _tracking.ids_in(self._fit.model)
        self.tracked.begin()
        for data in self.trail.data.values() if self.trail else ():
            data.begin()

    def capture(self, end: str | None, arrays: Arrays) -> dict[str, Any]:
        """Returns the JSON of a state, and adds its arrays to `arrays`.

        `end` is "paused" or "finished" if the `fit` ends with this state.
        """
        fit, before, self._saved_at = self._fit, self._saved_at, time.monotonic()
        stopper = self.tracked.name_of(fit.watch.stopper)
        stop = fit.watch.stop and {**vars(fit.watch.stop), "logs": storable(fit.watch.stop.logs)}
        content = {
            **self.header,
            "clock": dataclasses.asdict(fit.clock),
            "epochs": fit.epochs if fit.running else None,
            "saving": {"time": time.time(), "interval": self._saved_at - before, "end": end},
            "restarts": list(self.restarts),
            "logs": _codec.encode(storable(fit.logs), "logs"),
            "first_rates": self.first_rates,
            "model": _model_state.capture(fit.model, arrays),
            "history": _codec.encode(self.history.state_dict(), "history", arrays),
            "tracked": self.tracked.capture(arrays),
            "stop": stopper and _codec.encode({"by": stopper, "call": stop}, "stop"),
            "legs": _codec.encode(self.legs, "legs", arrays),
            "data": _codec.encode(self.trail and self.trail.state_dict(), "data", arrays),
            "generators": _codec.encode(_generators.capture(), "generators", arrays),
            "unsaved": self.tracked.unsaved() + (self.trail.unsaved() if self.trail else []),
        }
        self.name_unsaved(content["unsaved"])
        self._warn_of_saved_data(arrays)
        _workers.gather_own(fit.model, content, arrays)
        return content

    def _warn_of_saved_data(self, arrays: Arrays) -> None:
        size = sum(each.nbytes for key, each in arrays.items() if key.startswith("data"))
        if size > _MUCH_DATA and not self._has_warned_of_size:
            self._has_warned_of_size = True
            warn(
                f"Each state holds {size >> 20} MB of the dataset's attributes, since training "
                "changes them. Shuffle indices in place of the rows, and keep a cache out of the "
                "state with `state_dict()` and `load_state_dict(state)`."
            )

    def name_unsaved(self, names: list[str], is_told: bool = False) -> None:
        if (new := [name for name in names if name not in self._named]) and not is_told:
            warn(
                f"A checkpoint can't hold {', '.join(new)}, which training has changed, so a "
                "restart won't restore it. Give its owner `state_dict()` and "
                "`load_state_dict(state)`, or, if it doesn't matter, pass that in `ignore`."
            )
        self._named.update(new)
