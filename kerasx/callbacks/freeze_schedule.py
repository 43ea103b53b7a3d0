"""Changes the frozen set at given epochs."""

from collections.abc import Mapping
from typing import Any

from kerasx._fit._callback import FitCallback
from kerasx._fit._hooks import Logs
from kerasx._messages import check_int, warn
from kerasx.freezing import _patterns, _trainability
from kerasx.freezing._patterns import Patterns


class FreezeSchedule(FitCallback):
    """Freezes and unfreezes in stages, within one `fit`.

    Examples:
        >>> layers = [keras.layers.Dense(2, name="body"), keras.layers.Dense(1, name="head")]
        >>> network = keras.Sequential([keras.Input((4,)), *layers])
        >>> network.compile("adam", "mse")
        >>> stages = kerasx.callbacks.FreezeSchedule({0: ["body"], 1: []})
        >>> network.fit(x, y, epochs=2, callbacks=[stages], verbose=0).epoch
        [0, 1]

    Args:
        stages: For an epoch, counted from 0, the patterns of all that is frozen from its start on.
            They are as in `kerasx.freeze`. Until the first stage, the model stays as it is.
        batch_norm: Whether frozen batch normalization trains again when a stage doesn't name it.
    """

    def __init__(self, stages: Mapping[int, Patterns], *, batch_norm: bool = False) -> None:
        super().__init__()
        if not isinstance(stages, Mapping) or not stages:
            raise ValueError(f"`stages` must map epochs to patterns. Received: stages={stages!r}")
        checked = {
            check_int("epoch", epoch, minimum=0): _patterns.as_list(f"stages[{epoch}]", patterns)
            for epoch, patterns in stages.items()
        }
        self.stages = dict(sorted(checked.items()))
        self.batch_norm = batch_norm
        self._stage = -1  # The epoch of the last one entered.

    def state_dict(self) -> dict[str, Any]:
        return {"stage": self._stage, "patterns": self._texts(self._stage)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stage = state["stage"]
        if state["patterns"] != self._texts(self._stage):
            warn(
                f"The run is in the stage of epoch {self._stage}, which froze {state['patterns']}. "
                "The script's differs, and the saved set holds until the next stage."
            )

    def _prepare(self) -> None:
        self._stage = -1
        layers = _patterns.layer_paths(self._fit.model)
        for epoch, patterns in self.stages.items():
            _patterns.matches(f"stages[{epoch}]", patterns, layers)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        # Several, if `fit` starts late: which batch normalization is frozen depends on them all.
        due = [start for start in self.stages if self._stage < start <= epoch]
        if not due:
            return
        model = self._fit.model
        layers, before = _patterns.layer_paths(model), _trainability.flags(model)
        for start in due:
            # Matched again, for the layers that building has added since.
            found = _patterns.matches(f"stages[{start}]", self.stages[start], layers)
            frozen = _trainability.ids_in(found.values())
            kept = set() if self.batch_norm else _trainability.frozen_batch_norms(layers)
            _trainability.set_trainable(model, _trainability.ids_in([layers]) - frozen - kept, True)
            _trainability.set_trainable(model, frozen, False)
        _trainability.follow_flags(model, before)
        self._stage = due[-1]

    def _texts(self, stage: int) -> list[str] | None:
        patterns = self.stages.get(stage)
        return None if patterns is None else list(map(_patterns.text_of, patterns))
