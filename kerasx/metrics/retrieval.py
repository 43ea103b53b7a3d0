"""How well nearest neighbours find the rows of the same class."""

import math
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from kerasx._messages import check_int
from kerasx.data._labels import classes_of

# At most this many distances are held at once.
_CELLS = 1 << 23


def retrieval_scores(
    embeddings: Any, labels: Any, *, k: int | Iterable[int] = (1,)
) -> dict[str, float]:
    """Scores each row as a query against all the others, by Euclidean distance.

    A row whose class has no other row is no query, but can be found by mistake.

    Examples:
        >>> kerasx.metrics.retrieval_scores([[0.0], [1.0], [1.5], [4.0]], list("aabb"), k=(1, 2))
        {'recall_at_1': 0.5, 'recall_at_2': 0.75, 'map_at_r': 0.5, 'r_precision': 0.5}

    Args:
        embeddings: Of shape `(rows, width)`. They are not normalized.
        labels: The class of each row.
        k: The numbers of neighbours for which to give the recall.

    Returns:
        `recall_at_<k>`, the share of queries with a row of their class among the nearest `k`;
        `r_precision`, the share of such rows among the nearest `R`, when there are `R` of them;
        and `map_at_r`, the mean average precision over those `R`.

    Reference:
        Musgrave et al. 2020, "A Metric Learning Reality Check".
    """
    ks, (classes, sizes) = check_ks(k), check_classes(labels)
    points = _centred(embeddings, len(classes))
    relevant = sizes[classes] - 1
    # Queries are sorted by class size, as a chunk ranks as many neighbours as its largest class
    # needs.
    queries = np.argsort(relevant, kind="stable")[np.sum(relevant == 0) :]
    # With this extra column, one matrix product sorts the targets as the distance does.
    targets = np.column_stack([points, np.einsum("ij,ij->i", points, points) / 2])
    height = min(max(_CELLS // len(points), 1), len(queries))
    room = np.empty((height, len(points)))
    totals = np.zeros(len(ks) + 2)
    for chunk in np.array_split(queries, math.ceil(len(queries) / height)):
        sources = np.column_stack([-points[chunk], np.ones(len(chunk))])
        farness = np.matmul(sources, targets.T, out=room[: len(chunk)])
        farness[np.arange(len(chunk)), chunk] = np.inf
        depth = min(max(*ks, relevant[chunk].max(), 1), len(points) - 1)
        hits = classes[_nearest(farness, depth)] == classes[chunk, None]
        ranks, count = np.arange(1, depth + 1), relevant[chunk, None]
        counted = hits & (ranks <= count)
        precisions = np.sum(counted * counted.cumsum(axis=1) / ranks / count)
        recalls = [hits[:, :each].any(axis=1).sum() for each in ks]
        totals += [*recalls, precisions, np.sum(counted / count)]
    return dict(zip(score_names(ks), (totals / len(queries)).tolist(), strict=True))


def score_names(ks: Iterable[int]) -> list[str]:
    return [*(f"recall_at_{each}" for each in ks), "map_at_r", "r_precision"]


def check_ks(k: int | Iterable[int]) -> list[int]:
    ks = k if isinstance(k, Iterable) else [k]
    return list(dict.fromkeys(check_int("k", each) for each in ks))


def check_classes(labels: Any) -> tuple[np.ndarray, np.ndarray]:
    classes, sizes = classes_of(labels)
    if sizes.max() < 2:
        raise ValueError(f"`labels` must have a class with two rows. Received: {len(sizes)} of one")
    return classes, sizes


def _centred(embeddings: Any, rows: int) -> np.ndarray:
    """Returns the embeddings in float64 and near the origin, so products keep small distances."""
    is_tensor = keras.ops.is_tensor(embeddings)
    points = keras.ops.convert_to_numpy(embeddings) if is_tensor else np.asarray(embeddings)
    if points.ndim != 2 or len(points) != rows:
        raise ValueError(
            f"`embeddings` must have shape ({rows}, width), a row for each label. "
            f"Received: shape {points.shape}"
        )
    points = points.astype("float64")
    if not (finite := np.isfinite(points).all(axis=1)).all():
        raise ValueError(f"`embeddings` must be finite, but row {finite.argmin()} is not.")
    points -= np.median(points, axis=0)
    return points


def _nearest(farness: np.ndarray, depth: int) -> np.ndarray:
    """Returns each row's `depth` nearest columns.

    The nearest columns are in the groups with the smallest minima, so only those are ranked.
    """
    height, width = farness.shape
    if (size := math.isqrt(width // depth) // 2) < 2:
        return _ranked(farness, depth)
    count = width // size
    minima = farness[:, : size * count].reshape(height, size, count).min(axis=1)
    groups = np.argpartition(minima, depth - 1, axis=1)[:, :depth]
    grouped = (count * np.arange(size)[:, None] + groups[:, None, :]).reshape(height, -1)
    columns = np.hstack([grouped, np.tile(np.arange(size * count, width), (height, 1))])
    candidates = farness.ravel().take(columns + width * np.arange(height)[:, None])
    return np.take_along_axis(columns, _ranked(candidates, depth), axis=1)


def _ranked(farness: np.ndarray, depth: int) -> np.ndarray:
    found = np.argpartition(farness, depth - 1, axis=1)[:, :depth]
    order = np.take_along_axis(farness, found, axis=1).argsort(axis=1)
    return np.take_along_axis(found, order, axis=1)
