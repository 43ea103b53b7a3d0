"""What a sweep of learning rates has found."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

_SMOOTHING = 0.9
# The rate with the lowest loss is about to diverge, so the suggestion is this much below it.
_MARGIN = 10
_PASSES = 5  # With fewer passes than this, their means are too few to judge by.


@dataclasses.dataclass(frozen=True, repr=False)
class RateSweep:
    """The result of `find_learning_rate`.

    Examples:
        >>> sweep = kerasx.RateSweep(rates=[0.01, 0.1, 1.0], losses=[2.0, 1.0, 50.0])
        >>> sweep
        3 rates from 0.01 to 1. Suggestion: 0.01

    Attributes:
        rates: The rates that were tried, rising.
        losses: For each, the loss of the batch that it was applied to.
        pass_length: How many of them one pass over the data took, if there were several passes.
    """

    rates: list[float]
    losses: list[float]
    pass_length: int = 1

    @property
    def smoothed(self) -> list[float]:
        """The losses' exponential moving average."""
        return _smoothed(self.losses)

    @property
    def suggestion(self) -> float | None:
        """A tenth of the rate at which the smoothed loss bottoms out. None if it hardly falls."""
        # The first few losses have too little smoothing to count.
        first = len(self.losses) // 10
        # The differences among a few batches are no noise: they cancel out in each pass.
        length = self.pass_length if len(self.losses) >= _PASSES * self.pass_length else 1
        means = [np.mean(self.losses[n : n + length]) for n in range(0, len(self.losses), length)]
        smoothed = np.array(_smoothed(np.repeat(means, length))[first : len(self.losses)])
        if not (lowest := int(np.argmin(smoothed)) if len(smoothed) else 0):
            return None
        # Second differences leave out the trend. Their median is about 1.65 standard deviations.
        bends = np.abs(np.diff(means[: (first + lowest) // length + 1], 2)) * length**0.5
        noise = max(np.median(bends) if len(bends) else 0, 1e-5 * abs(smoothed[0]))
        has_fallen = smoothed[0] - smoothed[lowest] > 0.75 * noise
        # On a noisy floor the very lowest point may come long after the fall has ended.
        bottom = int(np.argmax(smoothed <= 0.05 * smoothed[0] + 0.95 * smoothed[lowest]))
        return self.rates[first + bottom] / _MARGIN if has_fallen else None

    def plot(self, path: str | os.PathLike[str] | None = None, axes: Any = None) -> Any:
        """Draws the loss over the rate, with matplotlib, and returns the axes.

        Args:
            path: A file to save the picture to.
            axes: Where to draw. By default, a new figure.
        """
        from matplotlib import pyplot

        axes = axes or pyplot.subplots(layout="constrained")[1]
        axes.plot(self.rates, self.losses, color="C0", alpha=0.3, label="loss")
        axes.plot(self.rates, self.smoothed, color="C0", label="smoothed")
        if self.suggestion:
            label = f"suggestion: {self.suggestion:.2g}"
            axes.axvline(self.suggestion, color="C1", linestyle="--", label=label)
        if self.losses:
            # A loss that has diverged would flatten the rest.
            low, high = min(self.losses), max(self.losses[: len(self.losses) // 2 + 1])
            axes.set_ylim(low - 0.1 * (high - low) - 1e-9, high + 0.5 * (high - low) + 1e-9)
        axes.set(xscale="log", xlabel="learning rate", ylabel="loss")
        axes.legend()
        if path is not None:
            axes.figure.savefig(path)
        return axes

    def __repr__(self) -> str:
        span = f" from {self.rates[0]:.2g} to {self.rates[-1]:.2g}" if self.rates else ""
        suggestion = "none" if self.suggestion is None else f"{self.suggestion:.2g}"
        return f"{len(self.rates)} rates{span}. Suggestion: {suggestion}"


def _smoothed(losses: Iterable[float]) -> list[float]:
    total, weight, means = 0.0, 0.0, []
    for loss in losses:
        total, weight = _SMOOTHING * total + loss, _SMOOTHING * weight + 1
        means.append(total / weight)
    return means
