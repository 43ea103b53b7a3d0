"""How the layers of a functional model are wired."""

import collections

import keras

from kerasx._keras._checks import checked


@checked
def feeders(model: keras.Function) -> dict[keras.Operation, set[keras.Operation]]:
    """For each operation, all those whose results reach it."""
    by_call: dict[object, set[keras.Operation]] = {}
    found: dict[keras.Operation, set[keras.Operation]] = collections.defaultdict(set)
    for depth in sorted(model._nodes_by_depth, reverse=True):
        for call in model._nodes_by_depth[depth]:
            parents = call.parent_nodes
            by_call[call] = {each.operation for each in parents}.union(
                *(by_call.get(each, ()) for each in parents)
            )
            found[call.operation] |= by_call[call]
    return found
