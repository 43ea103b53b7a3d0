"""The one line that tells how a search is getting on."""

import collections
import datetime
import sys
import time

import keras_tuner
from keras_tuner.engine.trial import TrialStatus


class StatusLine:
    """A terminal or a notebook has it rewritten. A log gets it once for each trial that ends."""

    def __init__(self, oracle: keras_tuner.Oracle, is_shown: bool) -> None:
        self._oracle, self._is_shown, self._start = oracle, is_shown, time.monotonic()
        self._is_rewritten = sys.stdout.isatty() or "ipykernel" in sys.modules
        self._line, self._ended = "", -1

    def update(self, running: int) -> None:
        has_news = self._ended != len(self._oracle.end_order)
        if not (self._is_shown and (self._is_rewritten or has_news)):
            return
        self._ended = len(self._oracle.end_order)
        if not self._is_rewritten:
            print(self._text(running), flush=True)
        elif (line := self._text(running)) != self._line:
            print("\r" + line.ljust(len(self._line)), end="", flush=True)
            self._line = line

    def leave(self) -> None:
        """Ends the line, so that something else can be printed."""
        if self._line:
            print(flush=True)
        self._line = ""

    def _text(self, running: int) -> str:
        oracle = self._oracle
        counts = collections.Counter(oracle.trials[each].status for each in oracle.end_order)
        total = f"/{oracle.max_trials}" if oracle.max_trials else ""
        parts = [f"Trials {self._ended}{total}"]
        parts += [f"{running} running"] * bool(running)
        parts += [f"{counts[TrialStatus.FAILED]} failed"] * bool(counts[TrialStatus.FAILED])
        for best in oracle.get_best_trials() if counts[TrialStatus.COMPLETED] else ():
            parts.append(f"best {oracle.objective.name} {best.score:.4g} (trial {best.trial_id})")
        elapsed = datetime.timedelta(seconds=int(time.monotonic() - self._start))
        return " - ".join([*parts, str(elapsed)])
