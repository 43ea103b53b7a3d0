"""Changes the frozen set at given epochs."""

from collections.abc import Mapping
from typing import Any

import keras

from kerasx import _keras
from kerasx._fit._callback import FitCallback
from kerasx._fit._hooks import Logs
from kerasx._messages import check_int, warn
from kerasx._model import _places
from kerasx.freezing import _changes, _patterns, _trainability
from kerasx.freezing._patterns import Match, Patterns


class FreezeSchedule(FitCallback):
    """Freezes and unfreezes in stages, within one `fit`.

    Examples:
        >>> layers = [keras.layers.Dense(2, name="body"), keras.layers.Dense(1, name="head")]
        >>> network = keras.Sequential([keras.Input((4,)), *layers])
        >>> network.compile("adam", "mse")
        >>> stages = kerasx.callbacks.FreezeSchedule({0: ["body"], 1: []})
        >>> _ = network.fit(x, y, epochs=2, callbacks=[stages], verbose=0)
        Epoch 1: 'body' is frozen. 3 of 13 parameters train.
        Epoch 2: no pattern is frozen. 13 of 13 parameters train.

    Args:
        stages: For an epoch, counted from 0, the patterns of what is frozen from its start on, as
            in `kerasx.freeze`. What only other stages name trains then. Layers that no stage
            names stay as they are, and so does the whole model until the first stage.
        batch_norm: Whether frozen batch normalization trains again when a stage doesn't name it.
        exclude: Patterns of what no stage changes.
        verbose: 0 to print no line at each stage.
    """

    def __init__(
        self,
        stages: Mapping[int, Patterns],
        *,
        batch_norm: bool = False,
        exclude: Patterns = (),
        verbose: int = 1,
    ) -> None:
        super().__init__()
        if not isinstance(stages, Mapping) or not stages:
            raise ValueError(f"`stages` must map epochs to patterns. Received: stages={stages!r}")
        checked = {
            check_int("epoch", epoch, minimum=0): _patterns.as_list(f"stages[{epoch}]", patterns)
            for epoch, patterns in stages.items()
        }
        self.stages = dict(sorted(checked.items()))
        self.batch_norm, self.verbose = batch_norm, verbose
        self.exclude = _patterns.as_list("exclude", exclude)
        self._stage = -1  # This is the epoch at which the current stage began.

    def state_dict(self) -> dict[str, Any]:
        return {"stage": self._stage, "patterns": self._texts(self._stage)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stage = state["stage"]
        # A layer's automatic name differs from one model to the next.
        given = self.stages.get(self._stage, ())
        has_objects = any(isinstance(each, keras.Layer | keras.Variable) for each in given)
        if state["patterns"] != self._texts(self._stage) and not has_objects:
            warn(
                f"The run is in the stage of epoch {self._stage}, which froze {state['patterns']}. "
                "The script's differs, and the saved set holds until the next stage."
            )

    def _kerasx_frozen_sets(self) -> dict[str, Any]:
        """A layer or a variable goes by its place, which is the same at each start."""
        layers = _places.layer_places(self._fit.model)
        places = {id(n): at for at, n in {**layers, **_places.variable_places(layers)}.items()}
        named = {f"stages[{epoch}]": each for epoch, each in self.stages.items()}
        texts = {
            name: ", ".join(sorted(places.get(id(n), _patterns.text_of(n)) for n in patterns))
            for name, patterns in {**named, "exclude": self.exclude}.items()
        }
        return {
            **{n: text or "nothing" for n, text in texts.items()},
            "batch_norm": self.batch_norm,
        }

    def _kerasx_prepare(self) -> None:
        self._stage, self._fit.changes_frozen_set = -1, True
        self._match(_patterns.layer_paths(self._fit.model))

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        # Several stages are due if `fit` starts late. All are applied, because together they decide
        # which batch normalization is frozen.
        due = [start for start in self.stages if self._stage < start <= epoch]
        if not due:
            return
        model = self._fit.model
        # The patterns are matched again, because building may have added layers.
        layers, before = _patterns.layer_paths(model), _changes.flags(model)
        frozen, excluded = self._match(layers)
        named = Match.union(frozen.values())
        with _changes.followed(model):
            for start in due:
                kept = Match() if self.batch_norm else _trainability.frozen_batch_norms(layers)
                spared = Match.union([frozen[start], kept, excluded])
                _trainability.set_trainable(model, named, spared, True)
                _trainability.set_trainable(model, frozen[start], excluded, False)
        self._stage = due[-1]
        if self.verbose:
            self._announce(epoch)
        if self._stage == epoch > 0 and _changes.flags(model) == before:
            self._warn_of_unnamed(layers, Match.union([named, kept, excluded]).layer_ids())

    def _match(self, layers: _patterns.Layers) -> tuple[dict[int, Match], Match]:
        """What each stage freezes, by its epoch, and what is excluded."""

        def match(name: str, patterns: Patterns) -> Match:
            return Match.union(_patterns.matches(name, patterns, layers).values())

        frozen = {epoch: match(f"stages[{epoch}]", each) for epoch, each in self.stages.items()}
        return frozen, match("exclude", self.exclude)

    def _announce(self, epoch: int) -> None:
        model, texts = self._fit.model, [f"'{each}'" for each in self._texts(self._stage) or ()]
        what = f"{', '.join(texts) or 'no pattern'} {'are' if len(texts) > 1 else 'is'} frozen"
        trained, total = map(_trainability.size_of, (model.trainable_weights, model.weights))
        counts = f" {trained:,} of {total:,} parameters train." if total else ""
        _keras.print_message(f"Epoch {epoch + 1}: {what}.{counts}")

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
