"""A model's parts: where its variables are, building it, its optimizers and random generators."""
