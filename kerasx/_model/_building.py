"""Builds layers without data, from the shapes that they were built with before."""

from collections.abc import Mapping
from typing import Any

import keras

from kerasx import _keras
from kerasx._model import _places


def build_configs(root: keras.Layer, include_root: bool = True) -> dict[str, Any]:
    """Each layer's build config, by place."""
    layers = _places.layer_places(root)
    return {
        place: _plain(layer.get_build_config())
        for place, layer in layers.items()
        if place or include_root
    }


def build(layer: keras.Layer, configs: Mapping[str, Any], place: str = "") -> None:
    """Builds what isn't built."""
    config = configs.get(place)
    is_default = not (_keras.has_own_build(layer) or isinstance(layer, _keras.BuildsItself))
    if config and not layer.built and not is_default:
        layer.build_from_config(config)
    build_parts(layer, configs, place)
    if config and not layer.built and is_default:
        layer.build(config.get("input_shape"))


def build_parts(layer: keras.Layer, configs: Mapping[str, Any], place: str = "") -> None:
    with _keras.name_scope(layer):
        for label, child in _places.children(layer).items():
            build(child, configs, _places.join(place, label))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, tuple) or type(value).__name__ == "TensorShape":
        return tuple(map(_plain, value))
    return value if isinstance(value, int | float | str | None) else None
