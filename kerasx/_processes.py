"""This process's place among those that train one model."""

import keras


def count() -> int:
    match keras.backend.backend():
        case "jax":
            import jax

            return jax.process_count()
        case "torch":
            import torch.distributed as group

            return group.get_world_size() if group.is_initialized() else 1
        case _:
            return 1


def rank() -> int:
    if count() == 1:
        return 0
    if keras.backend.backend() == "jax":
        import jax

        return jax.process_index()
    import torch.distributed as group

    return group.get_rank()


def is_chief() -> bool:
    return rank() == 0
