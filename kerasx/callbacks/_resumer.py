"""Takes a `fit` to where its run left off."""

import functools
import math

import keras

from kerasx import _executions, _generators, _optimizers
from kerasx import _keras_compat as compat
from kerasx._executions import Arguments
from kerasx._fit import Fit
from kerasx._messages import warn
from kerasx.checkpoints import _model_state, _tracking
from kerasx.checkpoints._format import State
from kerasx.checkpoints._run import Run
from kerasx.checkpoints._takeover import Takeover
from kerasx.data._feed import Feed


class Resumer:
    """Restores each thing at the moment after which Keras and its callbacks leave it alone."""

    def __init__(self, fit: Fit, run: Run) -> None:
        self._fit, self._run, self._model, self._clock = fit, run, fit.model, fit.clock
        self._feeds = [item for item in run.tracked.values() if isinstance(item, Feed)]
        self._takeover: Takeover | None = None
        self._is_live = False
        self._generators_before_iterator: dict[str, object] = {}
        self._live_rates = [(rate, rate.numpy()) for rate in _optimizers.learning_rates(fit.model)]

    def restore_model(self, live_step: int | None) -> None:
        """`live_step` is where this model and these callbacks ended their last `fit`."""
        start = self._run.find_start()
        if isinstance(start, State):
            self._is_live = live_step == start.clock.step == self._clock.step
            self._run.resume(start, self._is_live)
        elif start:
            self._takeover = Takeover(self._model, start, self._fit.params["steps"])
            self._takeover.recover_best(self._run.series)
        self._fit.starts_new_run = start is None and not self._fit.trial
        self._run.check_tracked()
        self._run.claim_folders()

    def restore_callbacks(self) -> None:
        """After the tracked callbacks have reset themselves in `on_train_begin`."""
        run, takeover = self._run, self._takeover
        run.write_origins(takeover.source if takeover else None)
        for feed in self._feeds:
            feed.before_next_epoch = functools.partial(self._feed_opens, feed)
        if takeover:
            self._announce(takeover.source.path, takeover.missing)
            if not takeover.is_loaded:
                self._fit.before_execution = self._load_takeover
        elif run.state:
            missing = run.restore_tracked()
            if not self._feeds:
                missing.append("the data's order (the data is not in `track`)")
            if run.state.content["model"]["backend"] != keras.backend.backend():
                missing.append("another backend's random numbers")
            self._announce(run.state.path, missing)
            if self._clock.batch:
                self._prepare_partial_epoch(run.state)

    def enter_first_epoch(self, epoch: int) -> None:
        self.restore_history()
        if self._fit.starts_new_run and epoch == 0:
            self._clock.step = 0  # A new folder is a new run.

    def restore_history(self) -> None:
        """After `History.on_train_begin`, and after the loop has read its first epoch."""
        compat.start_at_epoch(self._model, None)
        history = getattr(self._model, "history", None)
        if self._run.state and history is not None:
            saved = self._run.history
            history.epoch = list(saved.epochs)
            history.history = {name: list(column) for name, column in saved.columns.items()}

    def enter_first_step(self) -> None:
        fit, clock = self._fit, self._clock
        for feed in self._feeds:
            feed.before_next_epoch = None
            if feed is not fit.feed:
                feed.start_at_whole_pass()
        reading = fit.feed.reading if fit.feed else None
        if self._run.state and self._feeds and not reading:
            warn("`fit` isn't training on the data in `track`, so its order was not restored.")
        if self._run.state and reading and (clock.batch or not reading.one_pass):
            # PyTorch draws a number for each iterator, and the saved run opened none here.
            _generators.restore_torch(self._generators_before_iterator)
            steps, most = fit.params["steps"], self._model.steps_per_execution
            if not reading.one_pass and math.ceil((steps - clock.batch) / most) * most < steps:
                reading.cut_at = steps - clock.batch

    def release_feeds(self) -> None:
        for feed in self._feeds:
            feed.before_next_epoch = None
            feed.stop_reading()

    def end_without_training(self) -> None:
        self.restore_history()
        if self._takeover and not self._takeover.is_loaded:
            warn(f"The model isn't built, so {self._takeover.source.path} was not loaded.")

    def _announce(self, path: object, missing: list[str]) -> None:
        clock, epochs = self._clock, self._fit.params["epochs"]
        within = f" and {clock.batch} batches" if clock.batch else ""
        weights = ", with the live weights" if self._is_live else ""
        lost = f" Not restored: {', '.join(missing)}." if missing else ""
        compat.print_message(
            f"Resuming from {path} after epoch {clock.epoch}{within}, at step {clock.step}"
            f"{weights}.{lost}"
        )
        stopped_early = any(map(_tracking.has_stopped_early, self._run.tracked.values()))
        compat.start_at_epoch(self._model, epochs if stopped_early else clock.epoch)
        if self._fit.trial:
            return  # A restarted trial passes through its finished fits.
        if stopped_early:
            warn(
                f"This run stopped early after epoch {clock.epoch}, so nothing is trained. "
                "A new phase of training takes a new folder."
            )
        elif clock.epoch >= epochs:
            warn(
                f"This run has completed {clock.epoch} epochs, and `epochs={epochs}` is the run's "
                "total, so nothing is trained. Raise `epochs` to go on; a new phase of training "
                "takes a new folder."
            )

    def _prepare_partial_epoch(self, state: State) -> None:
        # Until a tracked feed shows that it is the training data.
        self._fit.to_skip, self._fit.skipped_logs = self._clock.batch, state.describe().logs
        self._fit.after_skipping = self._reenter_epoch
        if keras.backend.backend() == "tensorflow":
            self._fit.before_execution = self._restore_tensorflow_metrics

    def _feed_opens(self, feed: Feed) -> None:
        fit = self._fit
        if fit.feed in (None, feed) and fit.is_current:
            fit.feed = feed
            if fit.to_skip:
                fit.count_skipped(fit.to_skip)
            self._generators_before_iterator = _generators.capture_torch()

    def _reenter_epoch(self) -> None:
        """Undoes what the epoch's second `on_epoch_begin`, and any skipped batches, have done."""
        if self._is_live:
            compat.sync_state(self._model)
            for rate, value in self._live_rates:
                rate.assign(value)
        else:
            self._run.restore_model()
        self._run.restore_tracked(skip=Feed)
        if keras.backend.backend() != "tensorflow":
            _model_state.restore_metrics(self._model, self._run.arrays)
        compat.keep_assignments(self._model)

    def _restore_tensorflow_metrics(self, arguments: Arguments) -> None:
        is_built = compat.is_fully_built(self._model)
        if not (is_built and _model_state.metrics_fit(self._model, self._run.arrays)):
            _executions.build_on_tensorflow(self._model, arguments)
        _model_state.restore_metrics(self._model, self._run.arrays)

    def _load_takeover(self, arguments: Arguments) -> None:
        assert self._takeover
        _executions.build_on_tensorflow(self._model, arguments)
        self._takeover.load_now_built()
