"""Whether TensorFlow is tracing for XLA, which lacks some of its kernels."""

import tensorflow as tf

from kerasx._keras._checks import checked


@checked
def is_compiling() -> bool:
    return not tf.executing_eagerly() and bool(tf.__internal__.get_enclosing_xla_context())
