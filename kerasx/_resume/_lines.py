"""What a start tells the user."""

import re
from collections.abc import Sequence

from kerasx import _keras
from kerasx._fit._clock import Clock
from kerasx._resume._destination import Destination
from kerasx._resume._fits_so_far import FitsSoFar
from kerasx._resume._plan import CALLBACK, Action, Difference, Plan
from kerasx._resume._settings import FROZEN
from kerasx._state._mismatch import some

PASSING_OVER = (
    "Passing over the fits of this series whose ends are no longer kept. Each returns its own "
    "History, but the lines between them see later weights."
)


def listed(differences: Sequence[Difference]) -> str:
    """A callback that was added or removed stands for its arguments and its code.

    A layer that was frozen or freed stands for its variables.
    """
    names = {each.name for each in differences}
    differences = [n for n in differences if not _is_told_by_layer(n, names)]
    whole = {each.name for each in differences if CALLBACK in each}
    parts = (n for n in differences if CALLBACK in n or not whole & set(re.split(r"[ .]", n.name)))
    return some(list(map(_text, parts)), "; ")


def _is_told_by_layer(difference: Difference, names: set[str]) -> bool:
    name, old, new = difference
    before, now = (str(each).replace(f", {FROZEN}", "") for each in (old, new))
    return before == now and f"{name.rpartition('/')[0]}.trainable" in names


def _text(difference: Difference) -> str:
    name, old, new = difference
    if CALLBACK in (old, new):
        return f"{name}: {'removed' if new is None else 'added'}"
    if old is None and new is None:
        return name
    return f"{name}: changed" if str(old or new).startswith("#") else f"{name}: {old} -> {new}"


def resuming(plan: Plan, number: int, path: object, clock: Clock, missing: Sequence[str]) -> str:
    which = f"phase {number + 1} " if number or plan.has_later_phases else ""
    within = f" and {clock.batch} batches" if clock.batch else ""
    line = f"Resuming {which}from {path} after epoch {clock.epoch}{within}, at step {clock.step}."
    if plan.action is Action.PASS and plan.has_later_phases:
        line += " That phase is over."
    elif plan.action is Action.PASS:
        reached = "stopped early" if plan.phase and plan.phase.stop else "completed its epochs"
        line += f" The run has {reached}, so nothing is trained."
    if plan.differences:
        line += f" Changed since: {listed(plan.differences)}."
    return line + (f" Not restored: {', '.join(missing)}." if missing else "")


def new_run(destination: Destination, number: int, plan: Plan) -> str:
    """The plan's run is the one that is set aside."""
    since = f" from phase {number + 1} on" if number else ""
    why = f"Starting a new run{since}, as the script has changed: {listed(plan.differences)}."
    if plan.action is Action.GO_ON:
        why = f"Phase {number + 1} goes on, so the phases after it will be trained again."
    if any(each.name.endswith(" rows") for each in plan.differences):
        why += " If the rows are drawn or split at random, give that a seed."
    elif plan.action is Action.NEW_RUN and _keras.global_seed() is None:
        why += " If that is drawn at random, call `keras.utils.set_random_seed` first."
    return (
        f"{why} The earlier run is kept in {destination.store.folder_of(plan.run)}. To go on with "
        f"it, undo the edit, or run `kerasx rewind {destination.store.folder} --run {plan.run}`."
    )


def refusal(destination: Destination, fits: FitsSoFar, plan: Plan) -> str:
    done = fits.journal.phases
    kept = {path.name for path in destination.store.states()}
    last = max((number for number, each in enumerate(done, 1) if each.state in kept), default=1)
    return (
        f"Call {len(done) + 1} of `fit` differs from the saved run's: {listed(plan.differences)}. "
        "It would train from the end of the one before, which a long series doesn't keep. The run "
        "is unchanged. To train the series again, first run `kerasx rewind "
        f'{destination.store.folder} --phase {last}`. To go on as it is, pass `resume="always"`.'
    )
