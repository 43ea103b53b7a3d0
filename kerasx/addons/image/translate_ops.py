"""Shifts of images."""

from typing import Any

from kerasx.addons.image._images import image_function
from kerasx.addons.image._ops import ops_for
from kerasx.addons.image.transform_ops import rows_of, transform


@image_function
def translate(
    images: Any,
    translations: Any,
    interpolation: str = "nearest",
    fill_mode: str = "constant",
    name: str | None = None,
    fill_value: Any = 0.0,
) -> Any:
    """Moves images right and down by `[dx, dy]`, or each by its own row of those.

    The other arguments are those of `transform`.

    Examples:
        >>> np.asarray(tfa.image.translate([[1, 2, 3]], [1, 0])).tolist()
        [[0, 1, 2]]
    """
    translations = ops_for(images, translations).tensor(translations, "float32")
    shifts = translations_to_projective_transforms(translations)
    return transform(images, shifts, interpolation, fill_mode, fill_value=fill_value)


@image_function
def translate_xy(image: Any, translate_to: Any, replace: Any) -> Any:
    """`translate`, with `replace` as the value or the colour of what is uncovered.

    Examples:
        >>> np.asarray(tfa.image.translate_xy([[1, 2, 3]], [1, 0], 9)).tolist()
        [[9, 1, 2]]
    """
    return translate(image, translate_to, fill_value=replace)


@image_function
def translations_to_projective_transforms(translations: Any, name: str | None = None) -> Any:
    """Returns the rows for `transform` that `translate` uses.

    Examples:
        >>> float(tfa.image.translations_to_projective_transforms([3, 4])[0, 5])
        -4.0
    """
    ops = ops_for(translations)
    shifts = rows_of(ops, "translations", translations, 2)
    zero = shifts[:, 0] * 0
    return ops.stack([zero + 1, zero, -shifts[:, 0], zero, zero + 1, -shifts[:, 1], zero, zero], 1)
