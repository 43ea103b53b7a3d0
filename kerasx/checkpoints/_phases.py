"""Which part of its run a `fit` is, when a script calls `fit` several times on one `filepath`.

A phase has its own epochs and history. A leg is one `fit` within a phase. Nothing in a script names
either, so a process notes the fits that it has had, and meets the saved ones in their order.
"""

import dataclasses
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras

from kerasx import _keras
from kerasx._fit._clock import Clock, clock_of
from kerasx._model import _optimizers, _places
from kerasx._model._named_optimizers import leaves
from kerasx.checkpoints._state._fingerprint import fingerprint
from kerasx.checkpoints._storage._paths import AnyPath
from kerasx.checkpoints._storage._store import Store

_SETTING = bool | int | float | str
# Attributes whose names start like this depend on the process, or on how far training has come.
_NO_SETTINGS = ("_", "name", "built", "training", "stop_", "train_", "test_", "predict_")


class Signature(NamedTuple):
    """Fingerprints of what a `fit` trains, which are the same in every process."""

    model: int
    data: int

    @classmethod
    def of(cls, model: keras.Model, data: int) -> "Signature":
        """Fingerprints a model by its shapes, frozen set, layers' settings, optimizer and loss."""
        layers = _places.layer_places(model)
        variables = _places.variable_places(layers).items()
        parts: list[Any] = [(place, tuple(v.shape), v.trainable) for place, v in variables]
        parts += [(place, _settings(layer)) for place, layer in layers.items()]
        parts += [_settings(each) for each in leaves(getattr(model, "optimizer", None))]
        parts += [float(rate.numpy()) for rate in _optimizers.learning_rates(model)]
        parts += [_settings(each) for each in keras.tree.flatten(getattr(model, "loss", None))]
        return cls(fingerprint(repr(parts)), data)


def _settings(owner: Any) -> Any:
    if isinstance(owner, str | None) or inspect.isfunction(owner):
        return getattr(owner, "__name__", owner)
    public = {n: each for n, each in vars(owner).items() if not n.startswith(_NO_SETTINGS)}
    plain = (n for n in public if isinstance(public[n], _SETTING) or inspect.isfunction(public[n]))
    values = {name: getattr(public[name], "__name__", public[name]) for name in plain}
    return type(owner).__name__, sorted(values.items())


@dataclasses.dataclass
class Visit:
    """One `fit` of this process.

    Attributes:
        limits: What else than `epochs` can end it: its callbacks' classes, and their budgets.
        next_leg: The first leg of the phase that this process has not met yet.
        end_step: The run's step when it returned, if its model then was the run's newest.
    """

    signature: Signature
    epochs: float
    limits: list[Any]
    model: Callable[[], keras.Model | None]
    compilation: Callable[[], object]
    source: Callable[[], object]
    is_untrained: bool
    phase: int = 0
    next_leg: int = 0
    end_step: int | None = None
    has_returned: bool = False
    was_cut_short: bool = False
    is_behind: bool = False  # This says whether a run of format 1 or 2 is past this `fit`.

    @classmethod
    def of(
        cls, model: keras.Model, source: object, data: int, epochs: float, limits: list[Any]
    ) -> "Visit":
        compilation = _keras.compilation(model) if model.compiled else None
        signature = Signature.of(model, data)
        optimizers = leaves(getattr(model, "optimizer", None))
        updates = (keras.ops.convert_to_numpy(each.iterations) for each in optimizers)
        is_untrained = not (clock_of(model).step or any(updates))
        references = _weak(model), _weak(compilation), _weak(source)
        return cls(signature, epochs, limits, *references, is_untrained)

    def has_model_of(self, other: "Visit") -> bool:
        return self.model() is other.model()

    def has_source_of(self, other: "Visit") -> bool:
        return self.source() is not None and self.source() is other.source()

    def goes_on_from(self, last: "Visit") -> bool:
        is_same_data = self.signature.data == last.signature.data or self.has_source_of(last)
        return self.has_model_of(last) and self.compilation() is last.compilation() and is_same_data

    def asks_for_more_than(self, last: "Visit") -> bool:
        """Whether this is the last `fit` on a new model with a limit lifted, as in a rerun cell."""
        is_lifted = self.epochs > last.epochs or (last.was_cut_short and self.limits != last.limits)
        return is_lifted and self.signature == last.signature and self.is_untrained


# For each run and store, this lists in order the process's last `fit` of each phase.
_visits: dict[tuple[str, AnyPath], list[Visit]] = {}


def visits_to(run: str, stores: Sequence[Store]) -> list[Visit]:
    """Returns this process's list of visits, which all the stores of the run share."""
    # After a rewind, the fits that this process has had are no longer the run's.
    rewind = max((name for store in stores for name in store.rewinds()), default="")
    keys = [(run + rewind, store.folder.resolve()) for store in stores]
    visits = next((_visits[key] for key in keys if key in _visits), [])
    _visits.update(dict.fromkeys(keys, visits))
    return visits


def place(
    visit: Visit, earlier: Sequence[Visit], saved: Callable[[int], Signature | None], count: int
) -> None:
    """Sets the phase and the leg at which a `fit` comes in. The disk has `count` phases."""
    if earlier and (last := earlier[-1]):
        if visit.goes_on_from(last) or last.is_behind:
            visit.phase, visit.next_leg = last.phase, last.next_leg
            # A phase is identified by the model that it began with, whatever the script set since.
            visit.signature = visit.signature._replace(model=last.signature.model)
            return
        if again := _tried_again(visit, earlier):
            visit.phase = again.phase
            return
    first = earlier[-1].phase + 1 if earlier else 0
    # A script may leave out the phases that it knows to be done.
    matching = (phase for phase in range(first, count) if saved(phase) == visit.signature)
    visit.phase = next(matching, first)


class Leg(NamedTuple):
    """The place of one `fit` among the fits of its phase.

    Attributes:
        is_new: Whether it comes after all the saved legs.
        is_passed: Whether the saved run is past it.
        is_met: Whether it is a saved leg, and not a `fit` that trained nothing.
    """

    number: int = 0
    is_new: bool = False
    is_passed: bool = False
    is_met: bool = False


def leg_of(visit: Visit, ended: Sequence[float], clock: Clock) -> Leg:
    """Returns which `fit` of its phase the visit is.

    `ended` has the `epochs` of the legs before the one in which the state at `clock` is.
    """
    number = min(visit.next_leg, len(ended) + 1)
    while number < len(ended) and visit.epochs > ended[number]:
        number += 1
    visit.next_leg = number
    if number < len(ended):
        return Leg(number, is_passed=True, is_met=visit.epochs == ended[number])
    if number > len(ended):
        return Leg(number, is_new=True)
    is_passed = (clock.epoch, clock.batch) > (visit.epochs, 0)
    return Leg(number, is_passed=is_passed, is_met=not is_passed)


def _tried_again(visit: Visit, earlier: Sequence[Visit]) -> Visit | None:
    """Returns the earlier visit that this one repeats, if any.

    In a notebook, a cell is run again after an interrupt, or with a limit lifted.
    """
    last = earlier[-1]
    if last.has_returned:
        return last if visit.asks_for_more_than(last) else None
    candidates = [last] if visit.has_model_of(last) else earlier
    return next((each for each in candidates if each.signature == visit.signature), None)


def _weak(value: object) -> Callable[[], Any]:
    """Returns a weak reference to a data object, or a function that returns None.

    Arrays get no reference: they count by their values, which the script may change in place.
    """
    is_object = not (
        value is None or hasattr(value, "shape") or isinstance(value, list | tuple | dict)
    )
    return weakref.ref(value) if is_object and type(value).__weakrefoffset__ else lambda: None
