"""The state to which a rollback goes: one after which the loss was seen not to rise."""

import dataclasses
from typing import Any

import keras
import numpy as np

from kerasx import _keras
from kerasx._model import _optimizers, _processes
from kerasx._state import _model_state
from kerasx._storage import _pieces
from kerasx._storage._codec import Arrays

# A stretch has a tenth as many good batches as came before it, within these bounds.
_SHORTEST, _LONGEST = 10, 100
# A stretch is compared with this many before it. A higher level that outlasts them is the new one.
_COMPARED = 10
_TOLERANCE = 0.05


@dataclasses.dataclass
class Copy:
    """The model and its optimizers after a step, on the host."""

    step: int
    arrays: Arrays


class HealthyState:
    """Training goes in stretches, and the state at the start of a calm one is healthy.

    A stretch is calm if its mean loss is within the spread of each of the last few. So it takes two
    copies: the healthy one, and the one whose stretch isn't over.
    """

    def __init__(self) -> None:
        self._healthy: Copy | None = None
        self._candidate: Copy | None = None
        self._losses: list[float] = []
        self._ceilings: list[float] = []
        self._good_batches = 0
        self._variables: dict[str, Any] = {}

    @property
    def step(self) -> int:
        assert self._healthy
        return self._healthy.step

    @property
    def batches_left(self) -> int:
        """How many more good batches end this stretch."""
        before = self._good_batches - len(self._losses)
        return min(max(before // 10, _SHORTEST), _LONGEST) - len(self._losses)

    def follow(self, model: keras.Model, step: int) -> None:
        """Begins anew if the model has other variables than the copies, as after unfreezing."""
        _keras.sync_state(model)
        self._variables = _variables_of(model)
        if not self._healthy or self._healthy.arrays.keys() != self._variables.keys():
            self._healthy = self._candidate = None
            self._healthy = self._candidate = self._copy(model, step)
            self._losses = []

    def count(self, loss: float) -> None:
        if not self._ceilings:
            # The first stretch has only its first batch to be compared with.
            self._ceilings.append(loss + abs(loss))
        self._losses.append(loss)
        self._good_batches += 1

    def end_stretch(self, model: keras.Model, step: int) -> None:
        mean, spread = float(np.mean(self._losses)), float(np.std(self._losses))
        if mean <= min(self._ceilings):
            self._healthy = self._candidate
        self._ceilings = [*self._ceilings, mean + spread + _TOLERANCE * abs(mean)][-_COMPARED:]
        self.begin_stretch(model, step)

    def begin_stretch(self, model: keras.Model, step: int) -> None:
        self._candidate = None  # This makes room first.
        self._candidate, self._losses = self._copy(model, step), []

    def go_back(self, model: keras.Model) -> None:
        self._assign(model, self._healthy)

    def go_to_stretch_start(self, model: keras.Model) -> None:
        self._assign(model, self._candidate)

    def roll_back(self, model: keras.Model) -> None:
        assert self._healthy
        # A state has only the first process's copies, so all take its batch statistics.
        if _processes.count() > 1:
            own = self._healthy.arrays
            first, *others = _processes.gather({key: _pieces.digest(own[key]) for key in own})
            keys = [key for key in own if any(each[key] != first[key] for each in others)]
            [firsts, *_] = _processes.gather({key: own[key] for key in keys})
            own |= {key: self._kept(key, each) for key, each in firsts.items()}
        self.go_back(model)
        self._candidate, self._losses = self._healthy, []

    def state_dict(self) -> dict[str, Any]:
        candidate = None if self._candidate is self._healthy else self._candidate
        return {
            "copies": [vars(each) for each in (self._healthy, candidate) if each],
            "losses": list(self._losses),
            "ceilings": list(self._ceilings),
            "good_batches": self._good_batches,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._healthy = self._candidate = None
        for saved in state["copies"]:
            arrays = {
                key: self._kept(key, saved["arrays"].pop(key)) for key in list(saved["arrays"])
            }
            self._candidate = Copy(saved["step"], arrays)
            self._healthy = self._healthy or self._candidate
        self._losses, self._ceilings = list(state["losses"]), list(state["ceilings"])
        self._good_batches = state["good_batches"]

    def _assign(self, model: keras.Model, copy: Copy | None) -> None:
        assert copy
        _keras.sync_state(model)
        for key, variable in self._variables.items():
            _model_state.assign(variable, np.array(copy.arrays[key]))
        _keras.keep_assignments(model)

    def _copy(self, model: keras.Model, step: int) -> Copy:
        _keras.sync_state(model)
        held = self._variables.items()
        return Copy(step, {key: self._kept(key, _processes.whole(each)) for key, each in held})

    def _kept(self, key: str, values: np.ndarray) -> np.ndarray:
        """A copy in a `bytes` object, which a save needn't copy. Frozen weights share one."""
        raw, earlier = values.tobytes(), self._healthy.arrays.get(key) if self._healthy else None
        if earlier is not None and _bytes_of(earlier) == raw:
            return earlier
        return np.frombuffer(raw, values.dtype).reshape(values.shape)


def _bytes_of(kept: Any) -> bytes:
    return kept.base.base


def _variables_of(model: keras.Model) -> dict[str, Any]:
    """The rates stay as callbacks have set them, and random numbers go on, as the data does."""
    rates = set(map(id, _optimizers.learning_rates(model).values()))
    return {
        key: each
        for key, each in _model_state.variables_by_key(model).items()
        if not (id(each) in rates or _model_state.is_metric_key(key))
        if getattr(each, "name", None) != "seed_generator_state"
    }
