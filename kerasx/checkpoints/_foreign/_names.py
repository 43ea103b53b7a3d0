"""The names that Keras makes up for layers, such as `dense_3`."""

import re

import keras


def split(name: str) -> tuple[str, int]:
    """The kind of layer, and how many of that kind the process had made before."""
    match = re.fullmatch(r"(.*)_(\d+)", name)
    return (match[1], int(match[2])) if match else (name, 0)


def is_automatic(name: str, layer: keras.Layer) -> bool:
    return split(name)[0].replace("_", "") in ("", type(layer).__name__.lower(), "model")
