"""Every piece in one run, killed at random steps."""

import pickle
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasx
from kerasx import callbacks
from kerasx.losses import Combined, TripletSemiHardLoss
from tests.events import everything
from tests.support import At, X, Y, in_process, kill, outcome

STEPS = 18


class Embedder(kerasx.models.StepModel):
    def __init__(self):
        super().__init__()
        first = [layers.Dense(6, name="stem"), layers.BatchNormalization(), layers.Dropout(0.2)]
        self.encoder = keras.Sequential([keras.Input((4,)), *first, layers.Dense(3)])

    def terms(self, data, training):
        embeddings = self.encoder(data[0], training=training)
        kerasx.summary.scalar("spread", ops.std(embeddings))
        return self.compute_loss(data[0], data[1], embeddings)

    def train_step(self, data):
        return self.minimize(lambda: self.terms(data, True))

    def test_step(self, data):
        return self.evaluate_loss(lambda: self.terms(data, False))


def small_norm(labels, embeddings):
    return ops.mean(ops.square(embeddings), axis=1)


def make_data(cycle):
    shape = {"classes_per_batch": 2, "samples_per_class": 4, "steps": 3}
    return kerasx.data.ClassBalanced(X[cycle:] * 20, Y[cycle:], **shape, seed=cycle)


def run(folder, kill_at=None):
    keras.config.set_dtype_policy("mixed_float16")
    keras.utils.set_random_seed(0)
    rising = keras.optimizers.schedules.PolynomialDecay(0.0, STEPS, 0.5)
    loss = Combined([TripletSemiHardLoss(), small_norm], [4.0, rising])
    model = Embedder()
    model.compile(keras.optimizers.Adam(0.05), loss, diagnostics=True)
    evaluate = callbacks.EvaluateEvery((X[:8], Y[:8]), 4, at_start=True)
    listed = [
        loss.callback(),
        callbacks.FreezeSchedule({0: ["stem"], 3: []}),
        evaluate,
        callbacks.TensorBoard(f"{folder}/logs", update_freq=1),
        callbacks.ModelCheckpoint(folder, save_freq=2, background=False),
        At(kill, batch=kill_at),
    ]
    kerasx.fit_cycles(model, make_data, 3, epochs_per_cycle=2, callbacks=listed, verbose=0)
    Path(folder, "outcome").write_bytes(pickle.dumps((outcome(model), evaluate.results)))


@pytest.mark.slow
def test_the_bits_history_and_curves_are_those_of_an_uninterrupted_run():
    assert in_process(run, "whole") == 0
    for kill_at in np.random.default_rng(4).integers(5, 9, 2).tolist():
        assert in_process(run, "parts", kill_at) == -signal.SIGKILL
    assert in_process(run, "parts") == 0
    parts, whole = (pickle.loads(Path(name, "outcome").read_bytes()) for name in ("parts", "whole"))
    assert parts == whole
    assert everything("parts/logs") == everything("whole/logs")
    (_, _, history), _ = whole
    assert 0 < sum(history["skipped_steps"]) < STEPS, "the loss scale had work to do"
