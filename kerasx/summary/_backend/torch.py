"""PyTorch runs a step's Python each time."""

from typing import Any

import keras
import torch

from kerasx.summary._backend.base import Outlet
from kerasx.summary._encoding import Series


class BackendOutlet(Outlet):
    def begin(self, model: keras.Model) -> None:
        super().begin(model)
        self.is_traced = False

    def send(self, series: Series, value: Any) -> None:
        torch.compiler.disable(self._keep)(series, value)
