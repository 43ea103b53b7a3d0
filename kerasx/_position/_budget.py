"""How much of the training time may go into keeping the position in the data."""

import contextlib
import time
from collections.abc import Iterator

SHARE = 0.012


class Budget:
    """Lets work be done as soon as the time since the start pays for it.

    So a restart has at most a fixed multiple of one bookmark's cost to read again.
    """

    def __init__(self) -> None:
        self._paid_until, self._longest = time.perf_counter(), 0.2

    def allows(self, seconds: float, credit: float = 0) -> bool:
        return (time.perf_counter() - self._paid_until) * SHARE + credit >= seconds

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        # Work costs at most the longest so far, or one stall would end the bookmarks for hours.
        due, self._longest = sorted([time.perf_counter() - start, self._longest])
        self._paid_until += due / SHARE
