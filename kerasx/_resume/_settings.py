"""Describes a running `fit`: its model, its arguments, its data and its callbacks."""

import contextlib
import dataclasses
import re
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import keras
from keras.callbacks import CSVLogger, EarlyStopping, ModelCheckpoint, RemoteMonitor, TensorBoard

from kerasx import _keras
from kerasx._fit._fit import Fit
from kerasx._model import _generators, _optimizers, _places, _processes
from kerasx._model._named_optimizers import leaves
from kerasx._model._places import readable
from kerasx._position import _rows
from kerasx._position._sources import source_of
from kerasx._resume._describing import Describer, is_from_keras
from kerasx._resume._plan import CALLBACK, SEED
from kerasx._state import _model_state
from kerasx._state._fingerprint import fingerprint
from kerasx._state._own_code import checksum, training_methods
from kerasx._state._phases import Description
from kerasx.data._feed import Feed
from kerasx.data._rows import RowFeed
from kerasx.data._sources import is_tf_dataset

FROZEN, FACTOR, STAGES = "frozen", "rate x", ".stages"
_REPORTERS = (CSVLogger, ModelCheckpoint, RemoteMonitor, TensorBoard)
_ARGUMENTS = ("class_weight", "validation_freq", "validation_steps", "validation_batch_size")
_GROUPS = ("settings", "rates", "maybe_harmless", "numbers")


@dataclasses.dataclass
class LastFit:
    """What the last `fit` of a model in this process began with, and what it left."""

    compilation: object
    began: Description
    left: Description
    phase: str
    step: int
    source: Callable[[], object]
    is_source_again: bool = False


last_fits: weakref.WeakKeyDictionary[keras.Model, LastFit] = weakref.WeakKeyDictionary()
_compilations: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


def describe(fit: Fit, callbacks: Mapping[str, Any]) -> tuple[Description, Description | None]:
    """Returns the description of the model alone, and that of the whole `fit`."""
    if not fit.running:
        return Description(), None
    model, arguments = fit.model, fit.running.arguments
    of_model = describe_model(model)
    if last := last_fits.get(model):
        last.is_source_again = last.source() is fit.source
        _leave_out_what_training_changed(of_model, last, last.compilation is _compilation(model))
    copies: dict[str, Any] = {name: dict(getattr(of_model, name)) for name in (*_GROUPS, "chance")}
    found = Description(int(arguments["epochs"]), int(arguments["initial_epoch"]), **copies)
    found.weights = _model_state.weights_checksum(model)
    found.trained_by = f"{last.phase}-{last.step}" if last else None
    counts = (each.iterations for each in leaves(getattr(model, "optimizer", None)))
    found.has_new_optimizer = not any(map(keras.ops.convert_to_numpy, counts))
    found.machine = _machine(model)
    describer = Describer(found)
    describer.add(found.maybe_harmless, SEED, _keras.global_seed())
    for name in _ARGUMENTS:
        describer.add(found.settings, name, arguments[name])
    _add_data(describer, found, fit.running)
    if fit.running.training.is_arrays and _keras.global_seed() is not None:
        # Keras shuffles arrays with the backend's generator, or else with NumPy's.
        states = _generators.capture()
        own = states["torch" if keras.backend.backend() == "torch" else "numpy"]
        found.chance["the random generators"] = f"#{fingerprint(own)}"
    for name, callback in callbacks.items():
        if name.startswith("_") and is_from_keras(callback):
            continue  # kerasx has added it for another piece, which is described itself.
        _add_callback(describer, found, name, callback)
    return of_model, found


def describe_briefly(fit: Fit) -> Description:
    """Describes the model and the arguments, without a look at the data."""
    found = describe_model(fit.model)
    if fit.running:
        found.epochs, found.initial_epoch = int(fit.epochs), fit.initial_epoch
        Describer(found).add(found.settings, "batch_size", _batch_size_of(fit.running.training))
    return found


def note_end(fit: Fit, began: Description, phase: str, step: int, is_over: bool) -> None:
    model, source = fit.model, fit.source
    # After an error within a step, JAX's variables may have no values.
    with contextlib.suppress(Exception):
        left = describe_model(model)
        left.weights = "" if is_over else _model_state.weights_checksum(model)
        held = weakref.ref(source) if type(source).__weakrefoffset__ else lambda: None
        last_fits[model] = LastFit(_compilation(model), began, left, phase, step, held)


def _compilation(model: keras.Model) -> object:
    """Stands for one `compile`. Keras's own object may keep the model alive, through its loss."""
    return _compilations.setdefault(_keras.compilation(model), object())


def last_phase_of(model: keras.Model) -> str | None:
    """The phase that has last trained the model, unless that has been compiled since."""
    last = last_fits.get(model)
    return last.phase if last and last.compilation is _compilation(model) else None


def _leave_out_what_training_changed(now: Description, last: LastFit, has_optimizer: bool) -> None:
    """A rate that a callback has lowered is no setting, so it counts as the script last set it."""
    for group in (name for name in _GROUPS if has_optimizer or name != "rates"):
        values, began, left = (getattr(each, group) for each in (now, last.began, last.left))
        for name in {**began, **left} if began != left else ():
            if values.get(name) == left.get(name):
                values.pop(name, None)
                values.update({name: began[name]} if name in began else {})


def describe_model(model: keras.Model) -> Description:
    _keras.sync_state(model)
    describer = Describer(found := Description(), _optimizers.learning_rates(model).values())
    settings, layers = found.settings, _places.layer_places(model)
    for place, layer in layers.items():
        describer.add_object(settings, name := readable(place), layer)
        settings[f"{name}.dtype"] = layer.dtype_policy.name
        if _keras.is_graph(layer):
            settings[f"the wiring of {name}"] = _wiring(layer, layers)
        if isinstance(layer, keras.layers.TorchModuleWrapper):
            settings[f"{name}.module"] = checksum(re.sub(r" at 0x\w+", "", repr(layer.module)))
        for label, loss in _places.attributes(layer, keras.Loss) if layer is model else ():
            if not label.startswith(("loss[", "compile_loss")):  # Those come with `loss` below.
                describer.add(settings, label, loss)
    for place, words in _model_state.vocabularies(layers).items():
        settings[f"the vocabulary of {readable(place)}"] = checksum(sorted(words["vocabulary"]))
    weights, optimizers = set(map(id, model.weights)), leaves(getattr(model, "optimizer", None))
    for place, variable in _places.variable_places(layers).items():
        if id(variable) in weights:
            factor = f", {FACTOR}{n:g}" if (n := _keras.rate_factor(variable)) != 1 else ""
            frozen = f", {FROZEN}" * (not variable.trainable)
            decay = ", no decay" * any(_keras.is_spared_decay(n, variable) for n in optimizers)
            settings[f"{readable(place)} weights"] = (
                f"{tuple(variable.shape)}{frozen}{factor}{decay}"
            )
    for place, optimizer in _places.optimizer_places(layers).items():
        describer.add(settings, readable(place), optimizer)
    found.rates = _optimizers.rate_values(model)
    compiled = _keras.compile_arguments(model)
    describer.add(settings, "loss", getattr(model, "loss", None))
    describer.add(settings, "loss_weights", compiled.get("loss_weights"))
    for name in ("metrics", "weighted_metrics", "steps_per_execution"):
        describer.add(found.maybe_harmless, name, compiled.get(name))
    return found


def _wiring(model: keras.Layer, layers: Mapping[str, keras.Layer]) -> str:
    places = {id(layer): place for place, layer in layers.items()}
    if isinstance(model, keras.Sequential):
        return checksum([places.get(id(each)) for each in model.layers])
    describer = Describer(found := Description())
    for number, (operation, inputs, others) in enumerate(_keras.calls_in(model)):
        call = [places.get(id(operation), "").replace("/", " ") or operation, inputs, *others]
        describer.add(found.settings, str(number), call)
    return checksum(found.settings)


def _machine(model: keras.Model) -> dict[str, Any]:
    """TensorFlow builds a model only in the first step, so that it has fewer settings before."""
    device = str(getattr(model.weights[0].value, "device", "")) if model.weights else ""
    machine = {"backend": keras.backend.backend(), "keras": keras.__version__, "built": model.built}
    machine |= {"python": "{}.{}".format(*sys.version_info), "processes": _processes.count()}
    return {**machine, "accelerator": bool(re.search("(?i)gpu|cuda|tpu|mps", device))}


def _batch_size_of(loop: _keras.EpochLoop) -> int | None:
    if is_tf_dataset(loop.source):
        return _keras.Pipeline(loop.source).batch_size()
    size = (
        loop.sizes()["`batch_size`"] if loop.is_arrays else getattr(loop.source, "batch_size", None)
    )
    return size if isinstance(size, int) else None


def _add_data(describer: Describer, found: Description, running: _keras.RunningFit) -> None:
    arguments, loop = running.arguments, running.training
    describer.add(found.settings, "steps_per_epoch", loop.steps_per_epoch)
    describer.add(found.settings, "batch_size", _batch_size_of(loop))
    if loop.is_arrays or isinstance(loop.source, keras.utils.PyDataset):
        describer.add(found.settings, "shuffle", arguments["shuffle"])
    training = arguments["x"], arguments["y"], arguments["sample_weight"]
    validation = keras.utils.unpack_x_y_sample_weight(arguments["validation_data"])
    for name, parts in {"training": training, "validation": validation}.items():
        source = parts[0]
        if isinstance(source, Feed):
            describer.add_object(found.settings, f"the {name} data", source)
            parts = source.contents() if isinstance(source, RowFeed) else parts
        if rows := _rows.describe(parts):
            found.rows[f"the {name} rows"], order = rows
            found.numbers[f"the order of the {name} rows"] = order
        elif source is not None:
            found.rows[f"the {name} rows"] = "a dataset"
            is_peeked = source is loop.source and loop.is_generator
            contents = loop.first_batches() if is_peeked else source_of(source).contents()
            found.chance[f"the {name} batches"] = f"#{fingerprint(contents)}"
            dataset = getattr(source, "dataset", source)
            describer.add_code(f"the {name} data", training_methods(dataset), dataset)


def _add_callback(describer: Describer, found: Description, name: str, callback: Any) -> None:
    if getattr(callback, "is_budget", False):
        for limit in ("steps", "seconds"):
            describer.add(found.limits, f"{name}.{limit}", getattr(callback, limit, None))
    elif hasattr(type(callback), "_kerasx_stages"):
        found.settings[name + STAGES] = callback._kerasx_stages()
    elif hasattr(type(callback), "_kerasx_settings"):
        for key, value in callback._kerasx_settings().items():
            group = found.chance if key == "best" else found.maybe_harmless
            describer.add(group, f"{name}.{key}", value)
    elif isinstance(callback, keras.callbacks.Callback) and not isinstance(callback, _REPORTERS):
        found.maybe_harmless[name] = CALLBACK
        describer.add_object(found.maybe_harmless, name, callback)
        if isinstance(callback, EarlyStopping):
            for group in (found.maybe_harmless, found.numbers):
                group.pop(f"{name}.patience", None)
            describer.add(found.limits, f"{name}.patience", callback.patience)
