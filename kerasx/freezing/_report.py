"""What a change of the frozen set has matched."""

import dataclasses

_MOST_LISTED = 4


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
        matches: The same, for each pattern.
        trainable_parameters: How many of the model's parameters train now.
        parameters: How many it has in all.
    """

    layers: list[str]
    matches: dict[str, list[str]]
    trainable_parameters: int
    parameters: int

    def __repr__(self) -> str:
        lines = []
        for pattern, paths in self.matches.items():
            listed = paths if len(paths) <= _MOST_LISTED else [*paths[:2], "...", paths[-1]]
            layers = "1 layer" if len(paths) == 1 else f"{len(paths)} layers"
            lines.append(f"'{pattern}' matched {layers}: {', '.join(listed)}".removesuffix(": "))
        lines.append(f"{self.trainable_parameters:,} of {self.parameters:,} parameters train.")
        return "\n".join(lines)
