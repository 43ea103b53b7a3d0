"""The whole batch, for a loss that compares rows. A step on JAX sees it anyway."""

from typing import Any

import keras
from keras import ops

from kerasx import _keras
from kerasx._model import _processes


def whole_batch(*parts: Any) -> list[Any]:
    """Each tensor with the rows of all replicas, in their order. All replicas must call it.

    Each replica puts its rows in their place among zeros, and these are summed. Unlike a gather, a
    sum has a gradient on both backends, also if the replicas have different numbers of rows.
    """
    replica, replicas = _place()
    if replicas == 1 or _keras.is_inferring_shapes():
        return list(parts)
    positions = ops.arange(replicas, dtype="int32")
    sizes = _sum(ops.cast(positions == replica, "int32") * ops.shape(parts[0])[0])
    before = ops.sum(ops.where(positions < replica, sizes, 0))
    after = ops.sum(ops.where(positions > replica, sizes, 0))

    def among_zeros(part: Any) -> Any:
        zeros = [ops.zeros((rows, *ops.shape(part)[1:]), part.dtype) for rows in (before, after)]
        return ops.concatenate([zeros[0], part, zeros[1]])

    return [_sum(among_zeros(part)) for part in parts]


def count() -> int:
    return _place()[1]


def _place() -> tuple[Any, int]:
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        if context := tf.distribute.get_replica_context():
            return context.replica_id_in_sync_group, context.num_replicas_in_sync
    elif keras.backend.backend() == "torch" and keras.distribution.distribution():
        return _processes.rank(), _processes.count()
    return 0, 1


def _sum(values: Any) -> Any:
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return tf.distribute.get_replica_context().all_reduce("SUM", values)
    from torch.distributed.nn.functional import all_reduce

    return all_reduce(values)
