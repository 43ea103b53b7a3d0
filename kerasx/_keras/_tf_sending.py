"""Takes what TensorFlow can't pickle to another process."""

from typing import Any

from kerasx._keras._checks import checked

_PYTHON_OPERATIONS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


@checked
def is_deterministic() -> bool:
    from tensorflow.python.framework import config

    return config.is_op_determinism_enabled()


def as_graph(dataset: Any) -> bytes:
    import tensorflow as tf

    variant = tf.data.experimental.to_variant(dataset)
    try:
        # Policy 1 lets operations with a state pass, such as those that draw random numbers.
        pickled = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=1)
    except tf.errors.OpError as error:
        raise TypeError(f"a `tf.data` pipeline has no graph ({error.message})") from None
    graph = tf.compat.v1.GraphDef.FromString(pickled.numpy())
    nodes = (node for function in graph.library.function for node in function.node_def)
    if any(node.op in _PYTHON_OPERATIONS for node in nodes):
        raise TypeError("a `tf.data` pipeline calls Python, as `from_generator` does")
    return pickled.numpy()


def from_graph(graph: bytes, element_spec: Any) -> Any:
    import tensorflow as tf

    with tf.device("CPU"):
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph)
        return tf.data.experimental.from_variant(variant, element_spec)
