"""A successor to tensorflow-addons: `import kerasx.addons as tfa`."""

from kerasx.addons import (
    _successors,
    activations,
    callbacks,
    image,
    layers,
    losses,
    metrics,
    optimizers,
    text,
)

__all__ = ["activations", "callbacks", "image", "layers", "losses", "metrics", "optimizers", "text"]

__getattr__ = _successors.explainer(__name__)
