"""Changes the frozen set at given epochs."""

from collections.abc import Mapping
from typing import Any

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
        return {"stage": self._stage}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stage = state["stage"]

    def _kerasx_prepare(self) -> None:
        self._stage, self._fit.changes_frozen_set = -1, True
        self._match(_patterns.layer_paths(self._fit.model))

    def _kerasx_stages(self) -> str:
        """Describes the stages by what they match, as automatic names differ between starts."""
        model = self._fit.model
        frozen, excluded = self._match(_patterns.layer_paths(model))
        layers = _places.layer_places(model)
        every = {**layers, **_places.variable_places(layers)}
        parts = [f"{epoch}: {_outline(every, each)}" for epoch, each in frozen.items()]
        parts += [f"exclude: {_outline(every, excluded)}"] * bool(self.exclude)
        return "{" + ", ".join(parts + ["batch_norm"] * bool(self.batch_norm)) + "}"

    def _kerasx_repeat_stages(self) -> None:
        clock, self._stage = self._fit.clock, -1
        self._enter_stages(clock.epoch if clock.batch else clock.epoch - 1)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        if not any(self._stage < start <= epoch for start in self.stages):
            return
        before = _changes.flags(self._fit.model)
        named = self._enter_stages(epoch)
        if self.verbose:
            self._announce(epoch)
        if self._stage == epoch > 0 and _changes.flags(self._fit.model) == before:
            self._warn_of_unnamed(_patterns.layer_paths(self._fit.model), named.layer_ids())

    def _enter_stages(self, epoch: int) -> Match:
        """Applies the stages that are due by `epoch`. Returns all that the schedule decides."""
        model, kept = self._fit.model, Match()
        # The patterns are matched again, because building may have added layers.
        frozen, excluded = self._match(layers := _patterns.layer_paths(model))
        named = Match.union(frozen.values())
        with _changes.followed(model):
            # Several stages are due if `fit` starts late. All are applied, because together they
            # decide which batch normalization is frozen.
            for start in [each for each in self.stages if self._stage < each <= epoch]:
                kept = Match() if self.batch_norm else _trainability.frozen_batch_norms(layers)
                spared = Match.union([frozen[start], kept, excluded])
                _trainability.set_trainable(model, named, spared, True)
                _trainability.set_trainable(model, frozen[start], excluded, False)
                self._stage = start
        return Match.union([named, kept, excluded])

    def _match(self, layers: _patterns.Layers) -> tuple[dict[int, Match], Match]:
        """What each stage freezes, by its epoch, and what is excluded."""

        def match(name: str, patterns: Patterns) -> Match:
            return Match.union(_patterns.matches(name, patterns, layers).values())

        frozen = {epoch: match(f"stages[{epoch}]", each) for epoch, each in self.stages.items()}
        return frozen, match("exclude", self.exclude)

    def _announce(self, epoch: int) -> None:
        model = self._fit.model
        texts = [f"'{_patterns.text_of(each)}'" for each in self.stages[self._stage]]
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


def _outline(every: Mapping[str, Any], match: Match) -> str:
    """Returns the places of the outermost layers and variables that are matched."""
    ids = set(map(id, [*match.layers.values(), *match.variables.values()]))
    places = {place for place, each in every.items() if id(each) in ids}
    outer = (n for n in every if n in places and not (n and n.rpartition("/")[0] in places))
    return f"[{', '.join(map(_places.readable, outer))}]"
