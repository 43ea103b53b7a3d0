"""Under keras-tuner's own tuners, all the trials would resume from one folder."""

import gc
import sys
from typing import Any


def refuse(params: dict[str, Any], filepath: str) -> None:
    """Ends the search, if the `fit` with these `params` is a trial of one."""
    if not (keras_tuner := sys.modules.get("keras_tuner")):
        return
    # Keras doesn't show a callback the others, and the tuner's shares nothing with it but `params`.
    for holder in gc.get_referrers(params):
        attributes = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
        if isinstance(attributes.get("tuner"), keras_tuner.Tuner):
            raise keras_tuner.errors.FatalValueError(
                f"Each trial would go on from the run that another has left at {filepath!r}. Use a "
                "tuner from `kerasx.tuning`, which gives each trial a folder of its own."
            )
