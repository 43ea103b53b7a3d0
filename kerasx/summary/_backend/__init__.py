"""How a value gets out of a step on each backend."""

import importlib

import keras

from kerasx.summary._backend.base import Outlet


def new_outlet() -> Outlet:
    return importlib.import_module(f"{__name__}.{keras.backend.backend()}").BackendOutlet()
