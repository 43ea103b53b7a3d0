"""The variables that `Combined` losses need in a model."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from kerasx.losses import _balancing
from kerasx.losses.combined import Combined, Drive
from kerasx.models import _backend


@dataclasses.dataclass
class TrainingBatch:
    """What balancing needs to know of a batch, on this replica."""

    rows: Any
    earlier_rows: Any  # These are the rows that the epoch has had so far.


class LossState(keras.Layer):
    """What a `Combined` needs in the model's own state. It has no variable that isn't needed."""

    def __init__(self) -> None:
        super().__init__(name="loss_state", dtype="float32")
        self.step: keras.Variable | None = None
        self.log_variances: keras.Variable | None = None
        self.balances: list[keras.Variable] | None = None
        self.built = True

    def reset(self, loss: Any) -> None:
        found, listed = _combined_in(loss), keras.tree.flatten(loss)
        for each in _balanced_in(loss):
            if (count := sum(other is each for other in listed)) > 1:
                raise ValueError(
                    f"With `weighting={each.weighting!r}`, each output needs a `Combined` of its "
                    f"own. Received: one for {count} outputs"
                )
        for variable in list(self.balances or ()):
            self.balances.remove(variable)  # type: ignore[union-attr]
        for name in ("step", "log_variances", "balances"):
            if getattr(self, name) is not None:
                delattr(self, name)
                setattr(self, name, None)
        untrained = {"trainable": False, "aggregation": "only_first_replica"}
        if any(each.has_schedules for each in found):
            self.step = self.add_weight((), "zeros", "int32", name="step", **untrained)
        if count := sum(len(each.names) for each in found if each.weighting == "uncertainty"):
            self.log_variances = self.add_weight((count,), "zeros", name="log_variances")
        if states := [_balancing.first_state(len(each.names)) for each in _balanced_in(loss)]:
            self.balances = [
                self.add_weight(s.shape, lambda *_, s=s, **__: s, name=f"balance_{n}", **untrained)
                for n, s in enumerate(states)
            ]

    @contextlib.contextmanager
    def driving(self, loss: Any, batch: TrainingBatch | None = None) -> Iterator[dict[int, Drive]]:
        """Lends the variables to each `Combined` in `loss`. Yields what each got, by its `id`."""
        drives, start, balances = {}, 0, iter(self.balances or ())
        with contextlib.ExitStack() as stack:
            for combined in _combined_in(loss):
                drives[id(combined)] = drive = Drive(self.step, is_supervised=True)
                if combined.weighting == "uncertainty":
                    end = start + len(combined.names)
                    drive.log_variances = ops.convert_to_tensor(self.log_variances)[start:end]
                    start = end
                elif combined.weighting:
                    drive.balance = next(balances)
                    if batch:
                        drive.rebalance = functools.partial(
                            _advance, combined, drive.balance, batch
                        )
                stack.enter_context(combined.driven_by(drive))
            yield drives


def _advance(combined: Combined, state: keras.Variable, batch: TrainingBatch, terms: Any) -> Any:
    """Takes a batch's terms in, and returns the factors for them."""
    terms, rows, earlier = (
        ops.stop_gradient(ops.cast(terms, "float32")),
        batch.rows,
        batch.earlier_rows,
    )
    if _backend.replicas() > 1:
        own = [ops.where(rows > 0, terms * rows, 0), ops.copy(rows), ops.copy(earlier)]
        sums, rows, earlier = _backend.sum_over_replicas(own)
        terms = sums / rows
    if combined.weighting == "dwa":
        advanced = _balancing.dwa(state.value, terms, rows, earlier == 0)
    else:
        advanced = _balancing.normalized(state.value, terms)
    state.assign(advanced)
    return advanced[0]


def _balanced_in(loss: Any) -> list[Combined]:
    return [each for each in _combined_in(loss) if each.weighting in _balancing.METHODS]


def _combined_in(loss: Any) -> list[Combined]:
    """Lists each `Combined` once, though it may serve several outputs."""
    found = (each for each in keras.tree.flatten(loss) if isinstance(each, Combined))
    return list({id(each): each for each in found}.values())
