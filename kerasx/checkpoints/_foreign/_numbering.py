"""Reads epochs from files' names."""

import re

from kerasx.checkpoints._checkpoint import CheckpointError

_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_MARKED = re.compile(r"epoch[-_.= ]?(\d+)", re.IGNORECASE)
# The 5 of `cp-005.weights.h5` or `weights.05-0.31.keras`; nothing in `resnet50.keras`.
_SET_APART = re.compile(r"(?<![^-_.=# ])(?<!\d\.)(\d+)(?=[-_.])(?!\.\d)")


def family(name: str) -> str:
    """What names that differ only in their numbers have in common."""
    return _NUMBER.sub("#", name)


def epoch_in(name: str) -> int:
    """0 unless the name leaves no doubt."""
    numbers = _MARKED.findall(name) or _SET_APART.findall(name)
    return int(numbers[0]) if len(numbers) == 1 else 0


def epochs_in(names: list[str]) -> list[int]:
    """The epochs in names that differ only in their numbers. Empty if they have none."""
    if _MARKED.search(names[0]):
        return [int(_MARKED.findall(name)[0]) for name in names]
    if len(names) == 1:
        candidates = [(number,) for number in _SET_APART.findall(names[0])]
    else:
        columns = zip(*map(_NUMBER.findall, names), strict=True)
        candidates = [each for each in columns if len(set(each)) > 1 and "".join(each).isdigit()]
    if len(candidates) > 1:
        raise CheckpointError(
            f"Which number in {names[-1]!r} is the epoch? Give the `filepath` with its `{{epoch}}`."
        )
    return [int(number) for column in candidates for number in column]
