from typing import Any

import keras


def random_integers(count: int, seed: Any) -> Any:
    """As in TensorFlow, a number as the seed gives other values in each call."""
    if isinstance(seed, keras.random.SeedGenerator):
        return keras.random.randint([count], 0, 1 << 30, seed=seed)
    return keras.random.randint([count], 0, 1 << 30) ^ ((seed or 0) % (1 << 30))
