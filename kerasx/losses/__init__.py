"""Losses, and a way to combine them."""

from kerasx.losses.combined import Combined

__all__ = ["Combined"]
