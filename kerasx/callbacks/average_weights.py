"""Stochastic weight averaging."""

from typing import Any

import keras

from kerasx import _keras
from kerasx._fit._callback import FitCallback
from kerasx._fit._hooks import Logs
from kerasx._messages import check_int, warn
from kerasx._model import _arrays, _averaging, _places
from kerasx.data._inputs import Inputs


class AverageWeights(FitCallback):
    """Ends `fit` with the mean of the weights that its last epochs ended with.

    This is stochastic weight averaging (Izmailov et al. 2018). Training is not changed. The
    statistics of batch normalization are then computed again, in one pass over the data.

    Examples:
        >>> average = kerasx.callbacks.AverageWeights(start_epoch=1)
        >>> _ = model.fit(x, y, epochs=3, callbacks=[average], verbose=0)
        >>> average.count
        2

    Args:
        start_epoch: The first epoch, counted from 0, whose end goes into the mean.
        data: For the statistics, in place of the training data: inputs, a tuple of inputs and
            labels, or a dataset.
        batch_size: For arrays. By default, that of `fit`.
        batches: How many batches to read. By default, all of `data`, or one epoch's.
    """

    def __init__(
        self,
        start_epoch: int,
        data: Any = None,
        *,
        batch_size: int | None = None,
        batches: int | None = None,
    ) -> None:
        super().__init__()
        self.start_epoch = check_int("start_epoch", start_epoch, minimum=0)
        self.data, self.batch_size, self.batches = data, batch_size, batches
        if data is not None:
            Inputs.checked(data, batch_size, batches)
        self._mean = _averaging.Mean()

    @property
    def count(self) -> int:
        """How many epochs are in the mean."""
        return self._mean.count

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "mean": self._mean.arrays, "start_epoch": self.start_epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        is_edited = state["start_epoch"] != self.start_epoch
        if is_edited and self.start_epoch >= self._fit.clock.epoch:
            self._mean = _averaging.Mean()
            return
        self._mean = _averaging.Mean(state["count"], dict(state["mean"]))
        if is_edited and self.count:
            warn(
                f"The run has averaged since epoch {state['start_epoch']}, and goes on with that "
                f"mean. Received: start_epoch={self.start_epoch}"
            )
            self.start_epoch = state["start_epoch"]

    def _kerasx_shared(self) -> list[Any]:
        return [self.data]

    def _kerasx_prepare(self) -> None:
        fit, self._mean = self._fit, _averaging.Mean()
        stoppers = (n for n in fit.callbacks if isinstance(n, keras.callbacks.EarlyStopping))
        if any(each.restore_best_weights for each in stoppers):
            raise ValueError(
                "AverageWeights and `EarlyStopping(restore_best_weights=True)` would each set the "
                "final weights. Leave one out."
            )

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if epoch >= self.start_epoch and not self._fit.is_paused:
            self._mean.add((place, _arrays.view(v)) for place, v in self._variables().items())

    def on_train_end(self, logs: Logs | None = None) -> None:
        model = self._fit.model
        if not self.count and self._fit.is_finished:
            return
        if not self.count:
            warn(
                f"Training ended after {self._fit.clock.epoch} epochs, so nothing was averaged. "
                f"Received: start_epoch={self.start_epoch}"
            )
            return
        _averaging.assign(self._variables(), self._mean)
        if _averaging.batch_norms(model):
            inputs = self._inputs() if _averaging.can_be_called(model) else ()
            if not _averaging.recompute_statistics(model, inputs):
                warn(
                    "Batch normalization has the mean of its earlier statistics, as new ones need "
                    "a model with `call`, and data that isn't used up. Pass that as `data`."
                )
        _keras.keep_assignments(model)

    def _variables(self) -> dict[str, keras.Variable]:
        _keras.sync_state(model := self._fit.model)
        weights = set(map(id, filter(_averaging.is_averaged, model.weights)))
        variables = _places.variable_places(_places.layer_places(model))
        return {place: each for place, each in variables.items() if id(each) in weights}

    def _inputs(self) -> Inputs | tuple[()]:
        running = self._fit.running
        size = self.batch_size or (running.arguments["batch_size"] if running else None)
        if self.data is not None:
            return Inputs.checked(self.data, size, self.batches)
        if not running:
            return ()
        steps = None if running.training.is_arrays else running.training.steps_per_epoch
        return Inputs(self._fit.source, size, self.batches or steps)
