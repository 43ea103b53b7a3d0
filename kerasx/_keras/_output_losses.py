"""The loss that Keras has given to each output."""

import keras

from kerasx._keras._checks import checked


@checked
def output_losses(model: keras.Model) -> list[tuple[str, keras.Loss]]:
    """Each with the name of its output in the logs, in the order in which Keras calls them."""
    return [(each.name, each.loss) for each in model._compile_loss._flat_losses]
