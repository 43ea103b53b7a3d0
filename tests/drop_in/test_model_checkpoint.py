"""Seeded scripts that vary all of `ModelCheckpoint`, `compile` and `fit`, beside Keras's class."""

import random

import keras
import numpy as np
import pytest

from tests.drop_in.scripts import assert_drop_in, result_of
from tests.support import VALIDATION, X, Y

WEIGHTS = np.linspace(0.5, 2, len(X)).astype("float32")
ONLY_WEIGHTS, BEST = {"save_weights_only": True}, {"save_best_only": True}

SAVING = [
    {"name": "best.keras", **BEST},
    {"name": "{epoch:02d}-{loss:.3f}.keras", "verbose": 1},
    {"name": ".weights.h5", **ONLY_WEIGHTS},
    {"name": "{epoch}.weights.h5", **ONLY_WEIGHTS, **BEST, "monitor": "loss"},
    {"name": "{epoch}.h5", **BEST, "monitor": "val_loss", "mode": "max"},
    {"name": "{epoch}.keras", **BEST, "monitor": "loss", "initial_value_threshold": 2.5},
    {"name": "{epoch}-{batch}.weights.h5", **ONLY_WEIGHTS, "save_freq": 4},
    {"name": "low.keras", **BEST, "monitor": "loss", "mode": "min", "save_freq": 2},
]
# A legacy file goes by names, so the optimizers and the layers have their own.
OPTIMIZERS = [
    lambda: keras.optimizers.RMSprop(name="o"),
    lambda: keras.optimizers.AdamW(0.05, global_clipnorm=0.5, name="o"),
    lambda: keras.optimizers.SGD(0.1, 0.9, use_ema=True, ema_overwrite_frequency=4, name="o"),
    lambda: keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 9), name="o"),
    lambda: keras.optimizers.SGD(0.1, gradient_accumulation_steps=2, name="o"),
]
COMPILING = [
    {},
    {"metrics": ["accuracy"], "loss_weights": 0.5},
    {"weighted_metrics": ["accuracy"], "auto_scale_loss": False},
    {"steps_per_execution": 2},
    {"jit_compile": False, "run_eagerly": True},
]
TRAINING = [
    {"batch_size": 8},
    {"batch_size": 8, "shuffle": False, "verbose": 2},
    {"batch_size": 7, "class_weight": {0: 1.0, 1: 2.0, 2: 0.5}},
    {"batch_size": 8, "sample_weight": WEIGHTS, "verbose": 1},
    {"batch_size": 4, "steps_per_epoch": 4, "epochs": 2},
    {"batch_size": 8, "initial_epoch": 2, "epochs": 5},
]
VALIDATING = [
    {"validation_data": VALIDATION},
    {"validation_split": 0.2},
    {"validation_data": (*VALIDATION, WEIGHTS[:8]), "validation_batch_size": 3},
    {"validation_data": VALIDATION, "validation_batch_size": 2, "validation_steps": 2},
]
STRUCTURES = [lambda x: x, lambda x: [x], lambda x: x.astype("float64")]

TABLES = [SAVING, OPTIMIZERS, COMPILING, TRAINING, VALIDATING, STRUCTURES]
COUNT, QUICK = 24, 3


def rows():
    """Every entry of every table comes up, each time beside others."""
    rng = random.Random(0)
    columns = [
        [each for _ in range(COUNT) for each in rng.sample(table, len(table))] for table in TABLES
    ]
    rare = [pytest.mark.slow, pytest.mark.exhaustive]
    for number in range(COUNT):
        row = [column[number] for column in columns]
        yield pytest.param(*row, id=str(number), marks=rare if number >= QUICK else ())


@pytest.mark.later_cases("slow")
@pytest.mark.parametrize(
    ("saving", "optimizer", "compiling", "training", "validating", "structure"), list(rows())
)
def test_a_restarted_script_is_keras_s(
    saving, optimizer, compiling, training, validating, structure
):
    def script(setup):
        layers = [keras.layers.Dropout(0.2, name="a"), keras.layers.Dense(3, "softmax", name="b")]
        model = keras.Sequential([keras.Input((4,)), *layers], name="model")
        model.compile(optimizer(), "sparse_categorical_crossentropy", **compiling)
        save = setup.checkpoint(**saving)
        if "save_freq" in saving:
            save.monitor_op = keras.ops.less  # Keras sets it only at the first epoch's end.
        arguments = {"epochs": 3, "verbose": 0, **training, **validating}
        model.fit(structure(X), Y, callbacks=[save, setup.csv(), setup.interrupter], **arguments)
        return result_of(model), save.best if save.save_best_only else None

    _, files = assert_drop_in(script, 4)
    assert len(files) > 1
