"""Lets a package name things without importing them, since Keras takes seconds to import."""

import importlib
import sys
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

import wrapt


def attributes(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A package's `__getattr__`. `homes` has each name's module, which for a module is itself."""

    def look_up(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes[name]}")
        _register_classes(module)
        return module if homes[name] == name else getattr(module, name)

    return look_up


def register_classes_with_keras(modules: Iterable[str]) -> None:
    """`load_model` must know kerasx's classes as soon as both packages are imported."""
    for name in ("keras", *(f"kerasx.{each}" for each in modules)):
        wrapt.register_post_import_hook(_register_classes, name)


def _register_classes(imported: ModuleType) -> None:
    # While one of kerasx's modules is importing Keras, the others can't import that module yet.
    # This function is called again when the outermost of them is complete.
    own = (each for name, each in list(sys.modules.items()) if name.startswith("kerasx."))
    is_early = any(getattr(n.__spec__, "_initializing", False) for n in own if n is not imported)
    if "keras" in sys.modules and not is_early:
        importlib.import_module("kerasx.models")
