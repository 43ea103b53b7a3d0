"""Brings optimizers and traced steps along when the frozen set or the rates change."""

import contextlib
import gc
from collections.abc import Iterator

import keras

from kerasx import _keras
from kerasx._model import _optimizers, _places


@contextlib.contextmanager
def followed(model: keras.Layer) -> Iterator[None]:
    """On exit, makes each compiled model with layers of this one train what is then trainable."""
    before = [(each, flags(each)) for each in trainers_of(model)]
    for each, _ in before:
        # JAX hands values back by their position among the trainable ones, so this comes first.
        _keras.sync_state(each)
    yield
    for each, earlier in before:
        is_changed = flags(each) != earlier
        if is_changed or each is model:
            _follow(each, is_changed)


def flags(model: keras.Layer) -> list[float]:
    """What a traced step has built in: what trains, and at which share of the rate."""
    layers, variables = _places.layer_places(model).values(), model.variables
    return [
        *(each.trainable for each in (*layers, *variables)),
        *map(_keras.rate_factor, variables),
    ]


def trainers_of(model: keras.Layer) -> list[keras.Model]:
    return [*([model] if _is_compiled(model) else []), *_users_of(model)]


def _users_of(model: keras.Layer) -> list[keras.Model]:
    """The compiled models that contain this one or share layers with it, but not its own parts.

    A layer doesn't know which models it is in, so they are looked for among all live objects.
    """
    inside = _layer_ids(model)
    models = (each for each in gc.get_objects() if issubclass(type(each), keras.Model))
    others = (each for each in models if id(each) not in inside and _is_compiled(each))
    return [each for each in others if _layer_ids(each) & inside]


def _follow(model: keras.Model, is_changed: bool) -> None:
    _optimizers.separate_averages(model)
    if isinstance(model, _keras.BuildsItself):
        # Such a model finds each optimizer's variables again when it makes its step.
        is_changed = True
    elif model.optimizer.built:
        is_changed |= _optimizers.build(model, model.optimizer, model.trainable_variables)
    if is_changed:
        _optimizers.retrace(model)
        _keras.keep_assignments(model)


def _is_compiled(model: keras.Layer) -> bool:
    return getattr(model, "optimizer", None) is not None


def _layer_ids(model: keras.Layer) -> set[int]:
    return set(map(id, _places.layer_places(model).values()))
