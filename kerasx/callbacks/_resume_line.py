"""What a `fit` says when it finds a run."""

from collections.abc import Sequence

from kerasx import _keras
from kerasx._fit._clock import Clock
from kerasx._messages import warn
from kerasx.checkpoints._start import Start


def announce(start: Start, clock: Clock, missing: Sequence[str], is_live: bool = False) -> None:
    path = start.foreign.path if start.foreign else start.state
    which = f"phase {start.phase + 1} " if start.phase or start.has_later_phases else ""
    within = f" and {clock.batch} batches" if clock.batch else ""
    weights = ", with the live weights" if is_live else ""
    done = " That phase is over." if start.has_later_phases else ""
    lost = f" Not restored: {', '.join(missing)}." if missing else ""
    _keras.print_message(
        f"Resuming {which}from {path} after epoch {clock.epoch}{within}, at step {clock.step}"
        f"{weights}.{done}{lost}"
    )


def warn_that_phase_is_over(start: Start, clock: Clock, epochs: float) -> None:
    warn(
        f"Phase {start.phase + 1} ended after epoch {clock.epoch}, and a later one has begun, so "
        f'`epochs={epochs}` has no effect. `resume="overwrite"` starts afresh.'
    )


def warn_that_run_has_stopped(clock: Clock) -> None:
    warn(
        f"This run stopped early after epoch {clock.epoch}, and its callback would stop it again, "
        "so nothing is trained."
    )


def warn_that_run_is_complete(clock: Clock, epochs: float) -> None:
    warn(
        f"This run has completed {clock.epoch} epochs, and `epochs={epochs}` is the total, so "
        "nothing is trained. Raise `epochs` to go on. For a new phase of training, call `compile` "
        "again first."
    )
