"""What `TF2Model` has of TensorFlow 2.15. These modules import TensorFlow."""
