"""Filters over a window around each pixel."""

import functools
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

from kerasx._messages import check_choice, check_int, check_number
from kerasx.addons.image import _images
from kerasx.addons.image._images import image_function
from kerasx.addons.image._ops import ops_for

# In larger windows, the pixels are sorted, as comparing them would take thousands of operations.
_MOST_COMPARED = 81
# A larger window is summed down and then across, which takes fewer products but more memory.
_MOST_IN_ONE_PASS = 15


@image_function
def gaussian_filter2d(
    image: Any,
    filter_shape: Any = (3, 3),
    sigma: Any = 1.0,
    padding: str = "REFLECT",
    constant_values: Any = 0,
    name: str | None = None,
) -> Any:
    """Blurs each channel. The result has the image's shape and dtype.

    Examples:
        >>> round(float(tfa.image.gaussian_filter2d(np.eye(3))[1, 1]), 3)
        0.354

    Args:
        image: Of shape `(height, width)`, `(height, width, channels)`, or a batch of the latter.
        filter_shape: The window's height and width, or one number for both.
        sigma: The standard deviation along each, or one number for both.
        padding: What is beyond the edges: `"REFLECT"`, `"SYMMETRIC"` or `"CONSTANT"`.
        constant_values: The constant.
        name: Is ignored.
    """
    ops, window = ops_for(image, sigma), _window(filter_shape)
    batch, as_given = _images.as_batch(ops, image)
    values = _padded(ops, _images.widened(ops, batch), window, padding, constant_values)
    bells = []
    for size, spread in zip(window, _pair("sigma", sigma), strict=True):
        if isinstance(spread, numbers.Real):
            check_number("sigma", spread, 0)
        steps = ops.cast(ops.arange(size) - (size - 1) // 2, values.dtype)
        spread = ops.tensor(spread, _images.dtype_of(values)) + 1e-12
        weights = ops.exp(-0.5 * (steps / spread) ** 2)
        bells.append(weights / ops.sum(weights))
    return as_given(_images.narrowed(ops, _separable(ops, values, *bells), batch))


@image_function
def mean_filter2d(
    image: Any,
    filter_shape: Any = (3, 3),
    padding: str = "REFLECT",
    constant_values: Any = 0,
    name: str | None = None,
) -> Any:
    """Gives each pixel the mean of its window. The arguments are those of `gaussian_filter2d`.

    Examples:
        >>> np.asarray(tfa.image.mean_filter2d([[0, 9, 3]], (1, 3))).tolist()
        [[6, 4, 7]]
    """
    ops, window = ops_for(image), _window(filter_shape)
    batch, as_given = _images.as_batch(ops, image)
    values = _padded(ops, _images.widened(ops, batch), window, padding, constant_values)
    shares = (ops.tensor([1 / size] * size, _images.dtype_of(values)) for size in window)
    return as_given(_images.narrowed(ops, _separable(ops, values, *shares), batch))


@image_function
def median_filter2d(
    image: Any,
    filter_shape: Any = (3, 3),
    padding: str = "REFLECT",
    constant_values: Any = 0,
    name: str | None = None,
) -> Any:
    """Gives each pixel the median of its window. The arguments are those of `gaussian_filter2d`.

    Examples:
        >>> np.asarray(tfa.image.median_filter2d([[0, 9, 3]], (1, 3))).tolist()
        [[9, 3, 9]]
    """
    ops, (height, width) = ops_for(image), _window(filter_shape)
    batch, as_given = _images.as_batch(ops, image)
    padded, area = _padded(ops, batch, (height, width), padding, constant_values), height * width
    values = [n for row in _shifted(ops, padded, height, 1) for n in _shifted(ops, row, width, 2)]
    middle = (area - 1) // 2, area // 2
    if area > _MOST_COMPARED:
        ordered = ops.sort(ops.stack(values, -1), -1)
        low, high = (ordered[..., each] for each in middle)
    else:
        for a, b in _comparisons(area, middle):
            values[a], values[b] = (
                ops.minimum(values[a], values[b]),
                ops.maximum(values[a], values[b]),
            )
        low, high = (values[each] for each in middle)
    if area % 2:
        return as_given(low)
    return as_given(
        ops.cast((_images.widened(ops, low) + _images.widened(ops, high)) / 2, low.dtype)
    )


def _shifted(ops: Any, images: Any, count: int, axis: int) -> list[Any]:
    length, before = ops.shape(images)[axis] - count + 1, (slice(None),) * axis
    return [images[(*before, slice(start, start + length))] for start in range(count)]


def _separable(ops: Any, images: Any, down: Any, across: Any) -> Any:
    if down.shape[0] * across.shape[0] <= _MOST_IN_ONE_PASS:
        return ops.window_sums(images, down[:, None] * across)
    return ops.window_sums(ops.window_sums(images, down[:, None]), across[None])


def _padded(ops: Any, images: Any, window: Sequence[int], padding: str, value: Any) -> Any:
    check_choice("padding", padding.upper(), ("REFLECT", "SYMMETRIC", "CONSTANT"))
    margins = [((size - 1) // 2, size // 2) for size in window]
    if padding.upper() == "CONSTANT":
        return ops.pad(images, [(0, 0), *margins, (0, 0)], value)
    repeats_edge = padding.upper() == "SYMMETRIC"
    for size, (_, after) in zip(images.shape[1:3], margins, strict=True):
        if size is not None and after >= size + repeats_edge:
            raise ValueError(
                f"`filter_shape` must reach over less than the image, which has {size} pixels, "
                f'unless `padding` is "CONSTANT". Received: filter_shape={tuple(window)}'
            )
    return ops.mirror(images, margins, "symmetric" if repeats_edge else "reflect")


@functools.cache
def _comparisons(count: int, wanted: tuple[int, int]) -> list[tuple[int, int]]:
    """Those of Batcher's sorting network on which the values in the wanted places depend."""
    needed, kept = set(wanted), []
    for pair in reversed(list(_merge_exchanges(count))):
        if needed.intersection(pair):
            needed.update(pair)
            kept.append(pair)
    return kept[::-1]


def _merge_exchanges(count: int) -> Iterator[tuple[int, int]]:
    for run in (1 << n for n in range((count - 1).bit_length())):
        for gap in (run >> n for n in range(run.bit_length())):
            for start in range(gap % run, count - gap, 2 * gap):
                for first in range(start, min(start + gap, count - gap)):
                    if first // (2 * run) == (first + gap) // (2 * run):
                        yield first, first + gap


def _window(filter_shape: Any) -> list[int]:
    return [check_int("filter_shape", each) for each in _pair("filter_shape", filter_shape)]


def _pair(name: str, value: Any) -> Sequence[Any]:
    is_one = not (isinstance(value, Sequence) or len(getattr(value, "shape", ())))
    if not is_one and len(value) != 2:
        raise ValueError(f"`{name}` must be one number or two. Received: {name}={value!r}")
    return (value, value) if is_one else (value[0], value[1])
