"""Fits portable steps into Keras's trainer."""

import contextlib
import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops
from keras.layers import RNN

from kerasx import _keras
from kerasx._keras._added_losses import AddedLosses
from kerasx._keras._lent_state import RemembersLentState
from kerasx._messages import warn
from kerasx._model import _building, _generators, _optimizers, _places, _rates
from kerasx._model._named_optimizers import members_of
from kerasx._storage import _codec
from kerasx.models import _backend, _compiling
from kerasx.models._logbook import Logbook, logs_of
from kerasx.models._step import Step, rows_of
from kerasx.models._term_gradients import GradientOptions


@dataclasses.dataclass
class Stage:
    """Training or testing."""

    training: bool
    logbook: Logbook = dataclasses.field(default_factory=Logbook)
    batch: Any = None  # The step is rehearsed on this batch.


class TrainerState:
    """What the trainer holds, in an object that Keras neither tracks nor saves."""

    def __init__(
        self, auto_scale_loss: bool = True, options: GradientOptions | None = None
    ) -> None:
        self.auto_scale_loss, self.options = auto_scale_loss, options or GradientOptions()
        self.train, self.test = Stage(training=True), Stage(training=False)
        self.phase = self.train
        # The traced training step updates the variables with these ids.
        self.trainable: list[int] | None = None
        self.added_losses = AddedLosses()
        self._steps: dict[int, Step] = {}

    @property
    def step(self) -> Step | None:
        """This thread's step. TensorFlow's replicas take turns at each all-reduce."""
        return self._steps.get(threading.get_ident())

    @step.setter
    def step(self, step: Step | None) -> None:
        if step:
            self._steps[threading.get_ident()] = step
        else:
            del self._steps[threading.get_ident()]


def _surviving_errors(method: Callable[..., Any]) -> Any:
    """On JAX, Keras's own method leaves the variables without their values if a step fails."""

    @functools.wraps(method)
    def call(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        try:
            return getattr(super(PortableTrainer, model), method.__name__)(*args, **kwargs)
        finally:
            _keras.sync_state(model)

    return call


class PortableTrainer(_keras.BuildsItself, RemembersLentState, keras.Model):
    """Rehearses each step once, to build what it needs, and hands Keras a native form of it.

    Its private names are mangled, as users' subclasses share the namespace.
    """

    optimizer: keras.Optimizer
    train_function: Any
    test_function: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Keras's examples override `metrics` to list their own. The trainer's must stay in."""
        super().__init_subclass__(**kwargs)
        if isinstance(own := vars(cls).get("metrics"), property):

            def metrics(self: PortableTrainer) -> list[keras.Metric]:
                both = [*own.__get__(self), *vars(PortableTrainer)["metrics"].__get__(self)]
                return list({id(each): each for each in both}.values())

            cls.metrics = property(metrics)  # type: ignore[method-assign, assignment]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._kerasx = TrainerState()

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        run_eagerly: bool = False,
        steps_per_execution: int = 1,
        jit_compile: bool | str = "auto",
        auto_scale_loss: bool = True,
        *,
        aggregation: str = "sum",
        diagnostics: bool | str = False,
        diagnostics_every: int = 1,
    ) -> None:
        """As in Keras, but for these arguments.

        Args:
            optimizer: One optimizer, or a dict of them by name.
            auto_scale_loss: Whether each optimizer gets a loss scale if any layer is
                `mixed_float16`.
            aggregation: How the gradients of a loss's terms become one update. `"pcgrad"` (Yu et
                al. 2020) and `"upgrad"` (Quinton and Rey 2024) first take out of each gradient what
                works against the others. Where none conflict, both equal `"sum"`.
            diagnostics: Whether to log `gradient_norm`, and with a loss scale `loss_scale` and
                `skipped_steps`. `"terms"` also logs `<term>_gradient_norm` and
                `<term>_<term>_cosine`. A named optimizer's logs start with its name.
            diagnostics_every: The terms are measured in each epoch's first step, and then at this
                interval, as each costs a backward pass.
        """
        options = GradientOptions(aggregation, diagnostics, diagnostics_every)
        optimizer = _compiling.get_optimizer(optimizer)
        if auto_scale_loss:
            optimizer = _compiling.with_loss_scaling(self, optimizer)
        self._kerasx = TrainerState(auto_scale_loss, options)
        _keras.forget_compiled_objectives(self)
        super().compile(
            optimizer,
            loss,
            loss_weights,
            metrics,
            weighted_metrics,
            run_eagerly,
            steps_per_execution,
            jit_compile,
            auto_scale_loss=False,
        )
        _rates.apply(self)

    @functools.wraps(keras.Model.fit)
    def fit(self, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(super().fit).bind(*args, **kwargs).arguments
        if given.get("validation_data") is not None or given.get("validation_split"):
            self.__require("test_step", "Validation")
        try:
            return super().fit(*args, **kwargs)
        finally:
            _keras.sync_state(self)
            _optimizers.separate_averages(self)

    @functools.wraps(keras.Model.evaluate)
    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self.__testing():
            return super().evaluate(*args, **kwargs)

    @functools.wraps(keras.Model.test_on_batch)
    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        with self.__testing():
            return super().test_on_batch(*args, **kwargs)

    train_on_batch = _surviving_errors(keras.Model.train_on_batch)
    predict = _surviving_errors(keras.Model.predict)
    predict_on_batch = _surviving_errors(keras.Model.predict_on_batch)

    @property
    def non_trainable_variables(self) -> list[keras.Variable]:
        """Keras's list, plus the states of stateful RNNs, which it would lose on JAX."""
        listed = super().non_trainable_variables
        known = set(map(id, listed))
        rnns = (each for each in _places.layer_places(self).values() if isinstance(each, RNN))
        states = (state for rnn in rnns if rnn.stateful for state in keras.tree.flatten(rnn.states))
        return listed + [each for each in states if each is not None and id(each) not in known]

    def make_train_function(self, force: bool = False) -> None:
        if self.train_function is None or force:
            self.__require("train_step", "Training")
            with self.__native("train_step", self._kerasx.train):
                super().make_train_function(force=True)

    def make_test_function(self, force: bool = False) -> None:
        if self.test_function is None or force:
            with self.__native("test_step", self._kerasx.test):
                super().make_test_function(force=True)

    # Logs

    @property
    def metrics(self) -> list[keras.Metric]:
        progress = self._kerasx
        logbook = progress.phase.logbook
        in_use = logbook.has_compiled_metrics or (progress.step and progress.step.is_rehearsal)
        unused = None if in_use else _keras.compiled_metrics(self)
        found = [*super().metrics, *_keras.metrics_of_submodels(self), *logbook.trackers.values()]
        found.append(logbook.directions)
        return list({id(each): each for each in found if each is not unused}.values())

    def compute_metrics(
        self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None
    ) -> dict[str, Any]:
        """Updates the compiled metrics, which are then logged. Returns the metrics' results."""
        if compiled := _keras.compiled_metrics(self):
            compiled.update_state(y, y_pred, sample_weight)
        return self.__read_metrics()

    def __read_metrics(self) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for metric in self.__keras_metrics():
            result = metric.result()
            results.update(result if isinstance(result, dict) else {metric.name: result})
        if step := self._kerasx.step:
            step.metric_results = results
        return dict(results)

    def get_metrics_result(self) -> dict[str, Any]:
        logbook = self._kerasx.phase.logbook
        results = super().get_metrics_result()
        logbook.warn_of(results)
        # The results are copied, as on PyTorch a `Sum` returns its variable, which validation
        # resets.
        logged = (name for name in results if name in logbook.names)
        return {name: keras.tree.map_structure(ops.copy, results[name]) for name in logged}

    def __keras_metrics(self) -> list[keras.Metric]:
        own = [_keras.loss_tracker(self), *self._kerasx.phase.logbook.trackers.values()]
        return [metric for metric in self.metrics if metric not in own]

    # Saving

    def get_build_config(self) -> dict[str, Any]:
        # Without a `call`, only each layer's own shapes can build the model again.
        parts = _codec.encode(_building.build_configs(self, include_root=False), "build config")
        return {**(super().get_build_config() or {}), "parts": parts}

    def build_from_config(self, config: dict[str, Any]) -> None:
        if _keras.has_own_build(self):
            super().build_from_config({n: v for n, v in config.items() if n != "parts"})
        _building.build_parts(self, _codec.decode(config["parts"]))
        self.built = True

    def get_compile_config(self) -> dict[str, Any]:
        if not (config := super().get_compile_config()):
            return config
        places = _places.variable_places(_places.layer_places(self))
        place_of = {id(variable): place for place, variable in places.items()}
        targets = [
            [name, [place_of[id(each)] for each in _keras.optimized_variables(optimizer)]]
            for name, optimizer in members_of(self.optimizer).items()
            if optimizer.built
        ]
        return {
            **config,
            "optimizer": keras.saving.serialize_keras_object(self.optimizer),
            "auto_scale_loss": self._kerasx.auto_scale_loss,
            "diagnostics": False,
            **self._kerasx.options.config(),
            "optimized": targets,
        }

    def compile_from_config(self, config: dict[str, Any]) -> None:
        arguments = keras.saving.deserialize_keras_object(config)
        targets = arguments.pop("optimized")
        if not _compiling.compile_again(self, arguments):
            return
        places = _places.variable_places(_places.layer_places(self))
        for name, wanted in targets:
            _optimizers.build(self, members_of(self.optimizer)[name], [places[p] for p in wanted])

    # Steps

    def _see_data(self, first_batch: Callable[[], Any]) -> None:
        phase, trainable = self._kerasx.phase, list(map(id, self.trainable_variables))
        if self._kerasx.trainable not in (None, trainable):  # A part was frozen on its own.
            self.train_function = None
            _optimizers.retrace(self)
            self._kerasx.trainable = None
        if (self.train_function if phase.training else self.test_function) is None:
            generators = _generators.capture_torch()
            phase.batch = first_batch()
            if not phase.training:
                # PyTorch draws for each iterator, and a resumed run first validates elsewhere.
                _generators.restore_torch(generators)

    @contextlib.contextmanager
    def __testing(self) -> Iterator[None]:
        self.__require("test_step", "Evaluation")
        progress, previous = self._kerasx, self._kerasx.phase
        _keras.sync_state(self)
        progress.phase = progress.test
        try:
            yield
        finally:
            _keras.sync_state(self)
            progress.phase = previous

    @contextlib.contextmanager
    def __native(self, name: str, phase: Stage) -> Iterator[None]:
        """Has Keras's trainer find a native step under the name of the portable one."""
        portable = getattr(self, name)
        if phase.batch is not None:
            with _explaining_tapes(portable):
                self.__rehearse(portable, phase)

        def step(data: Any) -> dict[str, Any]:
            if not phase.logbook.names and phase.batch is None:
                raise RuntimeError(
                    f"Call `fit` or `evaluate`, which prepare `{name}` for the data."
                )
            record, logs = self.__take_step(portable, data, phase, is_rehearsal=False)
            return phase.logbook.record(record, logs, _keras.loss_tracker(self), rows_of(data))

        with _keras.replacing_step(self, name, _backend.native_step(self, step, phase.training)):
            yield

    def __take_step(
        self, portable: Callable[[Any], Any], data: Any, phase: Stage, is_rehearsal: bool
    ) -> tuple[Step, dict[str, Any]]:
        progress, previous = self._kerasx, self._kerasx.step
        progress.step = step = Step(
            self, progress.added_losses, phase.training, is_rehearsal, progress.options
        )
        if phase.training and not is_rehearsal and progress.options.diagnostics_every > 1:
            step.is_diagnosed = phase.logbook.is_turn_of(progress.options.diagnostics_every)
        if phase.training and not is_rehearsal and _backend.replicas() > 1:
            rows = ops.cast(rows_of(data), "float32")
            step.share = rows / _backend.sum_over_replicas([ops.copy(rows)])[0]
        try:
            returned = portable(_tidy(data))
        finally:
            progress.step = previous
        terms = () if phase.training else progress.train.logbook.term_names
        logs = logs_of(step, returned, terms)
        if step.has_stale_results:
            step.metric_results = self.__read_metrics()
        return step, logs

    def __rehearse(self, portable: Callable[[Any], Any], phase: Stage) -> None:
        rehearsals = []

        def rehearse(data: Any) -> dict[str, Any]:
            rehearsals.append(self.__take_step(portable, data, phase, is_rehearsal=True))
            return {}

        _keras.sync_state(self)
        with _optimizers.strategy_scope(self):
            if not self.built and _keras.has_own_build(self):
                x, _, _ = keras.utils.unpack_x_y_sample_weight(phase.batch)
                self.build(keras.tree.map_structure(lambda part: tuple(part.shape), x))
            before = len(self.variables)
            _backend.rehearse(self, rehearse, phase.batch)
            if len(self.variables) != before:
                # The step may have listed a layer's variables before the layer had any.
                _backend.rehearse(self, lambda data: rehearse(data), phase.batch)
            _keras.mark_built(self)
            step, logs = rehearsals[-1]
            if phase.training:
                if self._kerasx.auto_scale_loss:  # Some layers may only now exist.
                    self.optimizer = _compiling.with_loss_scaling(self, self.optimizer)
                _compiling.build_optimizers(self, step.targets)
                self._kerasx.trainable = list(map(id, self.trainable_variables))
                if step.term_names != phase.logbook.term_names:
                    # The test step's `loss` may be the sum of the training terms.
                    self.test_function = None
            phase.logbook.plan(step, logs, [metric.name for metric in self.__keras_metrics()])
        if phase.training and step.options.needs_terms and not step.has_several_terms:
            warn(
                f"`compile` was given {step.options.config()}, but no loss has several terms. A "
                "`loss_fn` names its terms in a dict, and `Supervised` takes a list of losses."
            )
        if _keras.compiled_metrics(self) and step.metric_results is None:
            method = "train_step" if phase.training else "test_step"
            warn(
                f"The compiled metrics aren't logged, as `{method}` never calls `compute_metrics`."
            )

    def __require(self, method: str, purpose: str) -> None:
        if getattr(getattr(type(self), method), "is_missing", False):
            raise NotImplementedError(
                f"{purpose} needs `{type(self).__name__}.{method}(self, data)`."
            )


@contextlib.contextmanager
def _explaining_tapes(step: Callable[[Any], Any]) -> Iterator[None]:
    """A step that was written for TensorFlow 2 fails in one of many ways, most of them obscure."""
    try:
        yield
    except Exception as error:
        code = getattr(inspect.unwrap(step), "__code__", None)
        if "GradientTape" not in getattr(code, "co_names", ()):
            raise
        raise TypeError(
            f"`{step.__name__}` has failed, and it opens a `tf.GradientTape`. A `StepModel` takes "
            "gradients with `minimize`. To keep the tape, subclass `kerasx.models.TF2Model`."
        ) from error


def _tidy(data: Any) -> Any:
    """`x`, `(x, y)` or `(x, y, sample_weight)`, whichever way the data was given."""
    if not isinstance(data, tuple | list) or hasattr(data, "_fields"):
        return data
    parts = list(data)
    while len(parts) > 1 and parts[-1] is None:
        parts.pop()
    return keras.utils.pack_x_y_sample_weight(*parts) if len(parts) == 1 else tuple(parts)
