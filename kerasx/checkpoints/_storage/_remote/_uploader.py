"""Sends a mirror's changes in the background, and sits out outages."""

import collections
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath as Key

from kerasx._messages import warn
from kerasx.checkpoints._storage import _store
from kerasx.checkpoints._storage._remote._bucket import Bucket, BucketError
from kerasx.checkpoints._storage._remote._contents import Contents
from kerasx.checkpoints._storage._remote._round import Change, Claim, Round, Step, discard

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 10.0


class Uploader:
    """Uploads changes to a bucket in the background.

    One round is under way, and one waits. In the waiting round, a later change to a file replaces
    an earlier one.
    """

    def __init__(self, bucket: Bucket, contents: Contents) -> None:
        self._bucket, self._contents = bucket, contents
        self._round = Round(bucket, contents, {}, [])
        self._waiting: dict[Key, Change] = {}
        self._claims: Sequence[Claim] = []
        self._lock = threading.Lock()
        self._is_idle, self._is_urgent = threading.Event(), threading.Event()
        self._is_idle.set()
        self._failure: Exception | None = None
        self._warnings: collections.deque[str] = collections.deque()

    def add(self, changes: dict[Key, Change], claims: Sequence[Claim]) -> None:
        with self._lock:
            self._claims, self._waiting = claims, _merged(self._waiting, changes)
            if self._waiting and self._is_idle.is_set() and not self._failure:
                self._is_idle.clear()
                # The thread is a daemon, since the process must be able to end at its deadline.
                threading.Thread(target=self._run, name="kerasx-upload", daemon=True).start()

    def is_sending(self, key: Key) -> bool:
        with self._lock:
            return key in self._waiting or key in self._round.changes

    def withdraw(self, key: Key) -> bool:
        """Cancels a file's upload, and returns whether the file was still waiting."""
        with self._lock:
            discard(source := self._waiting.pop(key, None))
            return source is not None

    def wait(self, stopped_at: Callable[[], float | None]) -> None:
        while not self._is_idle.wait(0.05):
            self.report()
            if (stopped := stopped_at()) is None:
                continue
            self._is_urgent.set()
            deadline = min(each.limits.deadline for each in self._claims)
            if time.monotonic() > stopped + deadline:
                self._warn_of_unsent(deadline)
                return
        self.report()

    def _warn_of_unsent(self, deadline: float) -> None:
        unsent, limit = list(self._round.unsent), f"the `upload_deadline` of {deadline:g} seconds"
        if self._waiting or any(_store.is_state_name(key.name) for key in unsent):
            warn(
                f"The last checkpoint did not reach {self._bucket.url()} within {limit}. A restart "
                "goes on from an earlier one."
            )
        elif unsent:
            names = ", ".join(key.name for key in unsent)
            warn(f"The last checkpoint is uploaded, but {limit} has left out {names}.")

    def report(self) -> None:
        while self._warnings:
            warn(self._warnings.popleft())
        if self._failure and self._is_idle.is_set():
            with self._lock:
                failure, self._failure = self._failure, None
                # The next refresh must not take these files for the bucket's.
                for key, change in self._waiting.items():
                    discard(change)
                    self._contents.objects.pop(key, None)
                self._waiting = {}
            raise failure

    def _run(self) -> None:
        while self._begin_round():
            try:
                for step in self._round.steps(lambda: bool(self._waiting)):
                    if self._is_outdated() or not self._take(step):
                        break
            except Exception as failure:
                self._failure = failure

    def _begin_round(self) -> bool:
        with self._lock:
            changes, self._waiting = _merged(self._round.changes, self._waiting), {}
            if self._failure or not changes:
                self._round, self._waiting = Round(self._bucket, self._contents, {}, []), changes
                self._is_urgent.clear()
                self._is_idle.set()
                return False
            self._round = Round(
                self._bucket, self._contents, changes, self._claims, self._is_urgent.is_set()
            )
            return True

    def _is_outdated(self) -> bool:
        """Returns whether the round under way should give way to a newer one.

        Before the process ends there may be time for only one state, which must be the last.
        """
        return self._is_urgent.is_set() and bool(self._waiting or not self._round.is_urgent)

    def _take(self, step: Step) -> bool:
        """Tries a step until it works. Returns False if a newer round should go first."""
        limit = min(each.limits.outage for each in self._claims)
        pause, outage = _FIRST_PAUSE, None
        while True:
            try:
                self._round.check_claims()
                with self._contents.lock:
                    step()
                return True
            except BucketError as error:
                if outage is None:
                    outage = time.monotonic()
                    self._warnings.append(
                        f"{error} Training goes on, and uploads are tried again for up to "
                        f"{limit:g} seconds."
                    )
                if time.monotonic() - outage >= limit:
                    raise BucketError(
                        f"{error} That has lasted for the `outage_limit` of {limit:g} seconds. The "
                        "checkpoints that were uploaded before are whole."
                    ) from None
            if self._is_urgent.wait(min(pause, limit)):
                if self._is_outdated():
                    return False
                time.sleep(_FIRST_PAUSE)
            pause = min(2 * pause, _LONGEST_PAUSE)


def _merged(earlier: dict[Key, Change], later: dict[Key, Change]) -> dict[Key, Change]:
    for key in earlier.keys() & later.keys():
        discard(earlier[key])
    return {**earlier, **later}
