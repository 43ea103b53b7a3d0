"""A model's weights as histograms and images, under the tags that Keras gives them."""

import collections
from collections.abc import Iterator

import keras
import numpy as np

from kerasx import _keras
from kerasx._model import _places
from kerasx.summary import _encoding, _listening
from kerasx.summary._encoding import Series, Summary

_MOST_IMAGES = 3


def summaries(model: keras.Model, with_images: bool) -> Iterator[Summary]:
    for tag, weight in _tagged(model).items():
        value = _listening.to_numpy(weight)
        yield _encoding.encode(Series(f"{tag}/histogram", "histogram"), value)
        if with_images and (images := _as_images(value)) is not None:
            yield _encoding.encode(Series(f"{tag}/image", "image"), images[:_MOST_IMAGES])


def _tagged(model: keras.Model) -> dict[str, keras.Variable]:
    """Returns the weights by tag: a weight's path, or its layers' names if two share a path."""
    weights = {id(each): each for layer in model.layers for each in layer.weights}.values()
    counts = collections.Counter(each.path for each in weights)
    tags = {id(each): each.path for each in weights if counts[each.path] == 1}
    for path, variable in _long_paths(model, "") if len(tags) < len(weights) else ():
        tags.setdefault(id(variable), path)
    return _places.numbered((tags[id(each)].replace(":", "_"), each) for each in weights)


def _long_paths(layer: keras.Layer, path: str) -> Iterator[tuple[str, keras.Variable]]:
    for variable in _keras.own_variables(layer):
        yield _places.join(path, variable.name), variable
    for child in _keras.sublayers(layer):
        yield from _long_paths(child, _places.join(path, child.name))


def _as_images(weight: np.ndarray) -> np.ndarray | None:
    """Returns a weight as images, or None if its shape doesn't allow it.

    A vector is a row, a matrix lies on its long side, and a kernel has one image per channel.
    """
    value = weight.squeeze()
    if value.ndim == 1:
        return value[None, :, None, None]
    if value.ndim == 2:
        return (value.T if len(value) > value.shape[1] else value)[None, ..., None]
    if value.ndim == 3:
        is_last = keras.config.image_data_format() == "channels_last"
        return (value.transpose(2, 0, 1) if is_last else value)[..., None]
    return value if value.ndim == 4 and value.shape[-1] in (1, 3, 4) else None
