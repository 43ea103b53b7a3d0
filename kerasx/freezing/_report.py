"""What a change of the frozen set has matched."""

import collections
import dataclasses
import re
import textwrap
from collections.abc import Sequence

from kerasx import _html

_MOST_LISTED, _WIDTH = 4, 100


@dataclasses.dataclass(frozen=True, repr=False)
class FreezeReport:
    """What `freeze` or `unfreeze` matched. It prints as a few lines.

    Examples:
        >>> network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="head")])
        >>> kerasx.freeze(network, "head")
        'head' matched 1 layer: head
        0 of 3 parameters train.

    Attributes:
        layers: The paths of the matched leaves, less those that were excluded.
        matches: The same, for each pattern; or the paths of the variables that it names.
        trainable_parameters: How many of the model's parameters train now.
        parameters: How many it has in all.
        variables: The paths of the variables that were named one by one.
        frozen_batch_norms: The matched batch normalizations that `unfreeze` has left frozen.
    """

    layers: list[str]
    matches: dict[str, list[str]]
    trainable_parameters: int
    parameters: int
    variables: list[str] = dataclasses.field(default_factory=list)
    frozen_batch_norms: list[str] = dataclasses.field(default_factory=list)

    def __repr__(self) -> str:
        lines = []
        for pattern, paths in self.matches.items():
            kind = "variable" if paths and paths[0] in self.variables else "layer"
            lines.append(summary_of(f"'{pattern}' matched {_counted(paths, kind)}: ", paths))
        if kept := self.frozen_batch_norms:
            start = f"{_counted(kept, 'batch normalization')} left frozen (see `batch_norm`): "
            lines.append(summary_of(start, kept))
        return "\n".join([*lines, self._total()])

    def _repr_html_(self) -> str:
        groups = dict(self.matches)
        if self.frozen_batch_norms:
            groups["left frozen (see `batch_norm`)"] = self.frozen_batch_norms
        rows = [[name, str(len(each)), summary_of("", each)] for name, each in groups.items()]
        return _html.table(["pattern", "matches", "paths"], rows, self._total())

    def _total(self) -> str:
        return f"{self.trainable_parameters:,} of {self.parameters:,} parameters train."


def summary_of(start: str, paths: Sequence[str]) -> str:
    """Returns `start` and the paths as wrapped text.

    Many paths are grouped by how they begin, so that no block of a model goes unmentioned.
    """
    names = paths if len(paths) <= _MOST_LISTED else _grouped(paths)
    text = (start + ", ".join(name.replace(" ", "\0") for name in names)).removesuffix(": ")
    style = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(text, _WIDTH, subsequent_indent="  ", **style).replace("\0", " ")  # type: ignore[arg-type]


def _grouped(paths: Sequence[str]) -> list[str]:
    # A word keeps its number, so that `layer_1` and `layer_2` are two groups.
    words = {path: re.findall(r"[^/_]+(?:_\d+(?![^/_]))?[/_]*|[/_]+", path) for path in paths}
    for depth in range(1, max(map(len, words.values())) + 1):
        groups = collections.defaultdict(list)
        for path, parts in words.items():
            groups["".join(parts[:depth])].append(path)
        # A group with over half of the paths would hide too much.
        if 2 * max(map(len, groups.values())) <= len(paths):
            break
    return [
        each[0] if len(each) == 1 else f"{start}* ({len(each)})" for start, each in groups.items()
    ]


def _counted(items: Sequence[str], noun: str) -> str:
    return f"{len(items)} {noun}{'s' * (len(items) != 1)}"
