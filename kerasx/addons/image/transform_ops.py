"""Projective transforms, and the rotations and shears among them."""

import functools
from collections.abc import Sequence
from typing import Any

from kerasx._messages import check_choice
from kerasx.addons.image import _images, _projecting
from kerasx.addons.image._images import image_function
from kerasx.addons.image._ops import ops_for


@image_function
def transform(
    images: Any,
    transforms: Any,
    interpolation: str = "nearest",
    fill_mode: str = "constant",
    output_shape: Any = None,
    name: str | None = None,
    fill_value: Any = 0.0,
) -> Any:
    """Gives the pixel `(x, y)` the value at `(a0 x + a1 y + a2, b0 x + b1 y + b2) / k`.

    Here `k = c0 x + c1 y + 1`. The images get a gradient, and the transforms get none.

    Examples:
        >>> np.asarray(tfa.image.transform([[1, 2, 3]], [1, 0, 1, 0, 1, 0, 0, 0])).tolist()
        [[2, 3, 0]]

    Args:
        images: Of shape `(height, width)`, `(height, width, channels)`, or a batch of the latter.
        transforms: `[a0, a1, a2, b0, b1, b2, c0, c1]`, or such a row for each image.
        interpolation: `"nearest"` or `"bilinear"`.
        fill_mode: What is beyond the edges: `"constant"`, `"reflect"`, `"wrap"` or `"nearest"`.
        output_shape: The result's height and width. By default, the images' own.
        name: Is ignored, as in all these functions.
        fill_value: The constant.
    """
    ops, interpolation, mode = ops_for(images, transforms), interpolation.lower(), fill_mode.lower()
    check_choice("interpolation", interpolation, ("nearest", "bilinear"))
    check_choice("fill_mode", mode, ("constant", "reflect", "wrap", "nearest"))
    batch, as_given = _images.as_batch(ops, images)
    transforms = rows_of(ops, "transforms", transforms, 8)
    if len({batch.shape[0], transforms.shape[0]} - {None}) > 1 and transforms.shape[0] != 1:
        raise ValueError(
            f"`transforms` must have one row, or one for each of the {batch.shape[0]} images. "
            f"Received: {transforms.shape[0]} rows"
        )
    size = ops.shape(batch)[1:3] if output_shape is None else _size(output_shape)
    fill = ops.tensor(fill_value, "float32")
    return as_given(_projecting.project(ops, batch, transforms, size, interpolation, mode, fill))


@image_function
def rotate(
    images: Any,
    angles: Any,
    interpolation: str = "nearest",
    fill_mode: str = "constant",
    name: str | None = None,
    fill_value: Any = 0.0,
) -> Any:
    """Turns images anticlockwise about their centres, by one angle in radians or by one each.

    The other arguments are those of `transform`.

    Examples:
        >>> np.asarray(tfa.image.rotate([[1, 2], [3, 4]], np.pi / 2)).tolist()
        [[2, 4], [1, 3]]
    """
    ops = ops_for(images, angles)
    batch, as_given = _images.as_batch(ops, images)
    turns = angles_to_projective_transforms(ops.tensor(angles, "float32"), *ops.shape(batch)[1:3])
    return as_given(transform(batch, turns, interpolation, fill_mode, fill_value=fill_value))


@image_function
def shear_x(image: Any, level: Any, replace: Any) -> Any:
    """Moves each row left by `level` times its number. `replace` is a value or a colour.

    Examples:
        >>> np.asarray(tfa.image.shear_x([[1, 2], [3, 4]], 1, 9)).tolist()
        [[1, 2], [4, 9]]
    """
    return transform(image, [1, level, 0, 0, 1, 0, 0, 0], fill_value=replace)


@image_function
def shear_y(image: Any, level: Any, replace: Any) -> Any:
    """Moves each column up by `level` times its number. `replace` is a value or a colour.

    Examples:
        >>> np.asarray(tfa.image.shear_y([[1, 2], [3, 4]], 1, 9)).tolist()
        [[1, 4], [3, 9]]
    """
    return transform(image, [1, 0, 0, level, 1, 0, 0, 0], fill_value=replace)


@image_function
def angles_to_projective_transforms(
    angles: Any, image_height: Any, image_width: Any, name: str | None = None
) -> Any:
    """Returns the rows for `transform` that `rotate` uses.

    Examples:
        >>> tuple(tfa.image.angles_to_projective_transforms([0.1, 0.2], 32, 32).shape)
        (2, 8)
    """
    ops = ops_for(angles, image_height, image_width)
    _images.check_rank(ops, "angles", angles := ops.tensor(angles, "float32"), 0, 1)
    angles = ops.reshape(angles, [-1])
    bottom, right = (ops.tensor(each, "float32") - 1 for each in (image_height, image_width))
    cos, sin, zero = ops.cos(angles), ops.sin(angles), angles * 0
    x_shift = (right - (cos * right - sin * bottom)) / 2
    y_shift = (bottom - (sin * right + cos * bottom)) / 2
    return ops.stack([cos, -sin, x_shift, sin, cos, y_shift, zero, zero], 1)


def compose_transforms(transforms: Sequence[Any], name: str | None = None) -> Any:
    """Returns the rows for `transform` that do each of `transforms` in turn.

    Examples:
        >>> step = tfa.image.translations_to_projective_transforms([1, 0])
        >>> float(tfa.image.compose_transforms([step, step])[0, 2])
        -2.0
    """
    if not len(transforms):
        raise ValueError(f"`transforms` must not be empty. Received: transforms={transforms!r}")
    ops = ops_for(transforms)
    matrices = (flat_transforms_to_matrices(ops.tensor(each, "float32")) for each in transforms)
    return matrices_to_flat_transforms(functools.reduce(lambda a, b: a @ b, matrices))


@image_function
def flat_transforms_to_matrices(transforms: Any, name: str | None = None) -> Any:
    """Returns a matrix of 3 by 3 for each row of 8."""
    ops = ops_for(transforms)
    rows = rows_of(ops, "transforms", transforms, 8)
    return ops.reshape(ops.pad(rows, [(0, 0), (0, 1)], 1), [-1, 3, 3])


@image_function
def matrices_to_flat_transforms(transform_matrices: Any, name: str | None = None) -> Any:
    """Returns a row of 8 for each matrix of 3 by 3."""
    ops = ops_for(transform_matrices)
    _images.check_rank(ops, "transform_matrices", matrices := ops.tensor(transform_matrices), 2, 3)
    rows = ops.reshape(matrices, [-1, 9])
    return rows[:, :8] / rows[:, 8:]


def rows_of(ops: Any, name: str, given: Any, length: int) -> Any:
    rows = ops.tensor(given, "float32")
    if ops.rank(rows) is not None and (
        ops.rank(rows) not in (1, 2) or rows.shape[-1] not in (length, None)
    ):
        raise ValueError(
            f"`{name}` must be {length} numbers, or rows of {length}. "
            f"Received: {name} of shape {tuple(rows.shape)}"
        )
    return ops.reshape(rows, [-1, length])


def _size(output_shape: Any) -> list[Any]:
    shape = tuple(output_shape.shape) if hasattr(output_shape, "dtype") else (len(output_shape),)
    if shape not in ((2,), (None,)):
        raise ValueError(
            f"`output_shape` must be a height and a width. Received: output_shape={output_shape}"
        )
    return [output_shape[0], output_shape[1]]
