"""The image functions of tensorflow-addons, for `tf.data` and for a model on any backend."""

from kerasx.addons import _successors
from kerasx.addons.image.color_ops import blend, equalize, sharpness
from kerasx.addons.image.cutout_ops import cutout, random_cutout
from kerasx.addons.image.filters import gaussian_filter2d, mean_filter2d, median_filter2d
from kerasx.addons.image.transform_ops import (
    angles_to_projective_transforms,
    compose_transforms,
    rotate,
    shear_x,
    shear_y,
    transform,
)
from kerasx.addons.image.translate_ops import (
    translate,
    translate_xy,
    translations_to_projective_transforms,
)
from kerasx.addons.image.warps import dense_image_warp, interpolate_bilinear, resampler

__all__ = [
    "angles_to_projective_transforms",
    "blend",
    "compose_transforms",
    "cutout",
    "dense_image_warp",
    "equalize",
    "gaussian_filter2d",
    "interpolate_bilinear",
    "mean_filter2d",
    "median_filter2d",
    "random_cutout",
    "resampler",
    "rotate",
    "sharpness",
    "shear_x",
    "shear_y",
    "transform",
    "translate",
    "translate_xy",
    "translations_to_projective_transforms",
]

__getattr__ = _successors.explainer(__name__)
