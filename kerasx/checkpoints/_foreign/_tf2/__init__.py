"""Reads the TensorFlow-format checkpoints of Keras 2. TensorFlow only opens the files."""
