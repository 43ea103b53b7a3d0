"""Training scripts that the tests run in processes of their own."""

import pickle
from pathlib import Path

import keras

from tests.support import VALIDATION, At, batches, classifier, kill, outcome, train


def add_noise(batch, rng):
    x, y = batch
    return x + rng.normal(scale=0.1, size=x.shape), y


def full_run(folder, seed=0, signal=None, saving=None, **moment):
    """A run with every stock callback that has state. It may send itself a signal."""
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    model = classifier(seed)
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.95),
        keras.callbacks.ReduceLROnPlateau(patience=2, factor=0.5, cooldown=1, min_delta=10),
        keras.callbacks.EarlyStopping(patience=7, min_delta=10, restore_best_weights=True),
        keras.callbacks.CSVLogger(folder / "log.csv"),
    ]
    train(
        model,
        folder / "best.keras",
        data=batches(transform=add_noise),
        before=callbacks,
        after=[At(lambda: kill(signal), **moment)],
        saving={"save_best_only": True, **(saving or {})},
        epochs=12,
        validation_data=VALIDATION,
    )
    (folder / "outcome").write_bytes(pickle.dumps(outcome(model)))


def outcome_in(folder):
    folder = Path(folder)
    return pickle.loads((folder / "outcome").read_bytes()), (folder / "log.csv").read_text()
