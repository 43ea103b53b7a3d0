"""Freezes and unfreezes layers by pattern, with no new `compile`."""

from kerasx.freezing._report import FreezeReport
from kerasx.freezing._trainability import freeze, unfreeze

__all__ = ["FreezeReport", "freeze", "unfreeze"]
