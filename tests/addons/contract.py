"""What every kind of piece must survive."""

import keras
import numpy as np
import pytest

from kerasx.callbacks import ModelCheckpoint
from tests.support import At, Crash, bits, restart

# PyTorch's compiler takes minutes, and needs a C++ compiler.
JIT = keras.backend.backend() != "torch"


def assert_resumes(build, *data, callbacks=list, **arguments):
    """A run that dies within its second epoch ends as one with no checkpoint. Returns the model."""
    arguments = {"batch_size": 4, "epochs": 2, "shuffle": False, "verbose": 0, **arguments}
    straight = build()
    straight.fit(*data, callbacks=callbacks(), **arguments)
    with pytest.raises(Crash):
        dying = [*callbacks(), ModelCheckpoint("run", save_freq=1), At(batch=4)]
        build().fit(*data, callbacks=dying, **arguments)
    restart()
    resumed = build()
    resumed.fit(*data, callbacks=[*callbacks(), ModelCheckpoint("run", save_freq=1)], **arguments)
    assert bits(resumed) == bits(straight)
    np.testing.assert_equal(*(numbers(each.history.history) for each in (resumed, straight)))
    assert np.isfinite(straight.history.history["loss"]).all()
    return resumed


def numbers(history):
    return {name: list(map(keras.ops.convert_to_numpy, values)) for name, values in history.items()}


def reloaded(model):
    model.save("model.keras")
    loaded = keras.models.load_model("model.keras")
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())
    return loaded
