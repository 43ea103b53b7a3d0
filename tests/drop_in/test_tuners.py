"""Searches with keras-tuner's tuners, beside the same searches with kerasx's, stopped or not."""

import itertools
from pathlib import Path

import keras
import keras_tuner
import numpy as np
import pytest

import kerasx
from kerasx._storage._writer import Writer
from tests.drop_in.arrays import ARRAYS, WEIGHTS, reader, table
from tests.drop_in.scripts import files_in
from tests.drop_in.test_batches import DATASETS
from tests.support import VALIDATION, X, Y, restart

pytestmark = pytest.mark.filterwarnings(
    "ignore:Skipping variable loading", "ignore:Your input ran out", "ignore:`shuffle=True`"
)


class Seeded(keras_tuner.HyperModel):
    """Seeds itself, as keras-tuner doesn't."""

    def __init__(self, labels=None):
        super().__init__()
        self.labels = labels

    def build(self, hp):
        model = reader(self.labels) if self.labels is not None else dropping()
        model.optimizer.learning_rate = hp.Float("rate", 0.01, 0.05, step=0.02)
        return model


def dropping(seed=0):
    if seed is not None:
        keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.02, momentum=0.5), "mse")
    return model


class Interrupter(keras.callbacks.Callback):
    """All its copies share one count of the epochs, which no checkpoint sees."""

    def __init__(self, epoch):
        super().__init__()
        count = itertools.count(1)

        def on_epoch_end(number, logs=None):
            if next(count) == epoch:
                Writer.settle()
                raise KeyboardInterrupt

        self.on_epoch_end = on_epoch_end


def search(library, hypermodel, data, kind="RandomSearch", tuning=None, stop=None, **fit):
    """`data` makes the positional arguments. Returns the trials, and each one's best weights."""
    restart()
    keras.utils.set_random_seed(0)
    tuning = {"objective": "val_loss", "max_trials": 2, "seed": 1, **(tuning or {})}
    tuner = getattr(library, kind)(hypermodel, directory=library.__name__, **tuning)
    callbacks = [*fit.pop("callbacks", []), Interrupter(stop)]
    tuner.search(*data(), callbacks=callbacks, **{"epochs": 2, "verbose": 0, **fit})
    trials = tuner.oracle.trials.values()
    assert {trial.status for trial in trials} == {"COMPLETED"}
    weights = [files_in(Path(tuner.get_trial_dir(each.trial_id))) for each in trials]
    assert all(weights)
    return [trial.get_state() for trial in trials], weights


def assert_drop_in(*arguments, stops=(4,), **keywords):
    expected = search(keras_tuner, *arguments, **keywords)
    for stop in stops:
        with pytest.raises(KeyboardInterrupt):
            search(kerasx.tuning, *arguments, stop=stop, **keywords)
    assert search(kerasx.tuning, *arguments, **keywords) == expected


def plain():
    return X, Y


@pytest.mark.slow
@pytest.mark.parametrize("kind", table(ARRAYS, ["DataFrame and Series"]))
def test_each_kind_of_array(kind):
    x, y, weights = keras.utils.unpack_x_y_sample_weight(arrays := ARRAYS[kind]())
    fit = {"sample_weight": weights, "validation_data": arrays, "batch_size": 20}
    assert_drop_in(Seeded(y), lambda: (x, y), tuning={"max_trials": 1}, stops=[2], **fit)


@pytest.mark.parametrize("kind", table(DATASETS, []))
def test_each_kind_of_dataset(kind):
    assert_drop_in(Seeded(Y), lambda: [DATASETS[kind]()], tuning={"objective": "loss"})


FITS = {
    "steps_per_epoch and no batch_size": {"steps_per_epoch": 3},
    "steps_per_epoch": {"steps_per_epoch": 2, "batch_size": 8},
    "no shuffle": {"shuffle": False, "batch_size": 8},
    "shuffle within batches": {"shuffle": "batch", "batch_size": 8},
    "class_weight": {"class_weight": {0: 0.2, 2: 3.0}},
    "sample_weight": {"sample_weight": WEIGHTS, "validation_data": None, "validation_split": 0.3},
    "initial_epoch": {"initial_epoch": 1, "epochs": 3},
    "validation_steps": {"validation_steps": 1, "validation_batch_size": 3},
    "validation_freq": {"validation_freq": 2, "epochs": 4, "tuning": {"objective": "loss"}},
    "EarlyStopping": {
        "epochs": 9,
        "callbacks": [keras.callbacks.EarlyStopping(min_delta=9, restore_best_weights=True)],
    },
    "GridSearch": {"kind": "GridSearch"},
    "BayesianOptimization": {"kind": "BayesianOptimization", "tuning": {"num_initial_points": 1}},
    "executions_per_trial": {"tuning": {"executions_per_trial": 2}, "stops": [4, 4]},
    "highest": {"tuning": {"objective": keras_tuner.Objective("val_loss", "max")}},
    "two objectives": {"tuning": {"objective": ["loss", "val_loss"]}},
    "compile": {"tuning": {"optimizer": "adam", "loss": "mae", "metrics": ["mse"]}},
    "names": {"tuning": {"project_name": "a/b", "tuner_id": "mine"}},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*lbfgs", "ignore:The optimal")
@pytest.mark.parametrize("case", table(FITS, ["steps_per_epoch and no batch_size"]))
def test_each_argument_of_the_tuner_and_of_search(case):
    assert_drop_in(Seeded(), plain, **{"validation_data": VALIDATION, **FITS[case]})


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_files_of_a_trial_are_keras_tuners():
    assert_drop_in(Seeded(), plain, validation_data=VALIDATION)
    stock, ours = (
        {path.relative_to(root) for path in Path(root).rglob("*")}
        for root in ("keras_tuner", "kerasx.tuning")
    )
    assert ours == stock | {Path("untitled_project/kerasx.lock")}


def folds_on_one_model(model, **fit):
    for rows in np.array_split(np.random.permutation(len(X)), 3):
        history = model.fit(X[rows], Y[rows], 5, validation_data=VALIDATION, **fit)
    return history


def folds_on_new_models(model, **fit):
    scores = []
    for _ in range(3):
        rows = np.random.permutation(len(X))[:20]
        history = dropping(None).fit(X[rows], Y[rows], 8, validation_data=VALIDATION, **fit)
        scores.append(history.history["val_loss"][-1])
    return float(np.mean(scores))


def fits_on(data, model, **fit):
    return [model.fit(each, validation_data=VALIDATION, **fit) for each in data]


def shuffling_loader():
    data = pytest.importorskip("torch").utils.data
    return data.DataLoader(list(zip(X, Y, strict=True)), 16, shuffle=True)


def shuffling_pipeline():
    rows = pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((X, Y))
    return rows.shuffle(len(X)).batch(16)


def one_for_each_fit(make):
    return lambda model, **fit: fits_on((make() for _ in range(3)), model, **fit)[-1]


def one_for_all_fits(make):
    return lambda model, **fit: fits_on([make()] * 3, model, **fit)[-1]


def head_then_all(model, **fit):
    model.fit(X, Y, 16, **fit)
    model.compile(keras.optimizers.Adam(0.01), "mse")
    first = {**fit, "initial_epoch": 2, "epochs": 6}
    return model.fit(X, Y, 16, validation_data=VALIDATION, **first)


def own_loop(model, callbacks, epochs, verbose, listed=True):
    drivers = [keras.callbacks.CallbackList(callbacks)] if listed else callbacks
    for driver in drivers:
        driver.set_model(model)
        driver.on_train_begin()
    scores = []
    for epoch in range(3 * epochs):
        for driver in drivers:
            driver.on_epoch_begin(epoch)
        for batch, rows in enumerate(np.array_split(np.random.permutation(len(X)), 2)):
            logs = model.train_on_batch(X[rows], Y[rows], return_dict=True)
            for driver in drivers:
                driver.on_train_batch_end(batch, logs)
        scores.append(model.evaluate(*VALIDATION, verbose=0))
        for driver in drivers:
            driver.on_epoch_end(epoch, {"val_loss": scores[-1]})
    for driver in drivers:
        driver.on_train_end()
    return min(scores)


def own_history(model, **fit):
    history = keras.callbacks.History()
    history.history = {"val_loss": [own_loop(model, **fit)]}
    return history


OWN_FITS = {
    "a History that is filled by hand": own_history,
    "folds on one model": folds_on_one_model,
    "folds on new models": folds_on_new_models,
    "a loader for each fit": one_for_each_fit(shuffling_loader),
    "a loader for all fits": one_for_all_fits(shuffling_loader),
    "a pipeline for each fit": one_for_each_fit(shuffling_pipeline),
    "a pipeline for all fits": one_for_all_fits(shuffling_pipeline),
    "head, then all": head_then_all,
    "a loop with a CallbackList": own_loop,
    "a loop that calls each callback": lambda model, **fit: own_loop(model, listed=False, **fit),
}


@pytest.mark.slow
@pytest.mark.later_cases()
@pytest.mark.parametrize(
    "case", table(OWN_FITS, ["folds on new models", "a loop with a CallbackList"])
)
def test_what_a_hypermodel_does_in_its_own_fit(case):
    class Own(Seeded):
        def fit(self, hp, model, **fit):
            return OWN_FITS[case](model, **fit)

    assert_drop_in(Own(), tuple, tuning={"max_trials": 1}, stops=[4, 2])
