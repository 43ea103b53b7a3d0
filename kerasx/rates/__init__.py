"""Learning rates: by layer, and how to find one."""

from kerasx.rates._factors import RateReport, decay_rates, scale_rates
from kerasx.rates._finder import find_learning_rate
from kerasx.rates._sweep import RateSweep

__all__ = ["RateReport", "RateSweep", "decay_rates", "find_learning_rate", "scale_rates"]
