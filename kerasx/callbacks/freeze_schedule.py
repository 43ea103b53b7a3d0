"""Changes the frozen set at given epochs."""

from collections.abc import Mapping
from typing import Any

from kerasx._fit._callback import FitCallback
from kerasx._fit._hooks import Logs
from kerasx._messages import check_int, warn
from kerasx.freezing import _changes, _patterns, _trainability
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
        stages: For an epoch, counted from 0, the patterns of what is frozen from its start on, as
            in `kerasx.freeze`. What only other stages name trains then. Layers that no stage
            names stay as they are, and so does the whole model until the first stage.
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
        self._match(_patterns.layer_paths(self._fit.model))

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        # Several, if `fit` starts late: which batch normalization is frozen depends on them all.
        due = [start for start in self.stages if self._stage < start <= epoch]
        if not due:
            return
        model = self._fit.model
        # Matched again, for the layers that building has added since.
        layers, before = _patterns.layer_paths(model), _changes.flags(model)
        frozen = self._match(layers)
        named = set().union(*frozen.values())
        with _changes.followed(model):
            for start in due:
                kept = set() if self.batch_norm else _trainability.frozen_batch_norms(layers)
                _trainability.set_trainable(model, named - frozen[start] - kept, True)
                _trainability.set_trainable(model, frozen[start], False)
        self._stage = due[-1]
        if self._stage == epoch > 0 and _changes.flags(model) == before:
            self._warn_of_unnamed(layers, named | kept)

    def _match(self, layers: _patterns.Layers) -> dict[int, set[int]]:
        """The `id` of each layer that a stage freezes, by the stage's epoch."""
        return {
            epoch: _trainability.ids_in(
                _patterns.matches(f"stages[{epoch}]", patterns, layers).values()
            )
            for epoch, patterns in self.stages.items()
        }

    def _warn_of_unnamed(self, layers: _patterns.Layers, named: set[int]) -> None:
        unnamed = (path for path, each in layers.items() if id(each) not in named)
        if frozen := [path for path in unnamed if not layers[path].trainable]:
            warn(
                f"The stage of epoch {self._stage} changes nothing. Layers such as {frozen[0]!r} "
                "stay frozen, as no stage names them. To free them, name them in an earlier one."
            )

    def _texts(self, stage: int) -> list[str] | None:
        patterns = self.stages.get(stage)
        return None if patterns is None else list(map(_patterns.text_of, patterns))
