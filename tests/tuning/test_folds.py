import keras
import keras_tuner
import numpy as np
import pytest
from sklearn import model_selection

from kerasx.tuning._folds import Folds
from tests.support import VALIDATION, X, Y, batches, same_on_every_backend
from tests.tuning.searches import Tally, epochs_begun, result_of, tuner_in
from tests.tuning.test_resumable import interrupt

pytestmark = pytest.mark.filterwarnings("ignore:Skipping variable loading")
GROUPS = np.arange(len(X)) // 4


def without_chance(hp):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(hp.Choice("rate", [0.1, 0.01])), "mse")
    return model


@pytest.mark.slow
def test_a_score_is_the_mean_of_plain_fits_on_scikit_learn_s_folds(command, capsys):
    tuner = tuner_in("run", hypermodel=without_chance, max_trials=1)
    tuner.search(X, Y, cv=2, epochs=2, shuffle=False, verbose=0)
    [trial], scores = tuner.oracle.get_best_trials(), []
    pairs = list(model_selection.StratifiedKFold(2).split(X, Y))
    for rows, others in pairs:
        model, held_out = without_chance(trial.hyperparameters), (X[others], Y[others])
        fit = model.fit(X[rows], Y[rows], epochs=2, shuffle=False, validation_data=held_out)
        scores.append(min(fit.history["val_loss"]))
    assert trial.score == pytest.approx(np.mean(scores))
    assert trial.metrics.get_last_value("val_loss_std") == pytest.approx(np.std(scores), abs=1e-6)
    [model], best = tuner.get_best_models(), np.argmin(scores)
    assert f"the model of fold {best}," in capsys.readouterr().out
    for fold, each in [(best, model), (1 - best, tuner.load_model(trial, fold=int(1 - best)))]:
        rows = pairs[fold][1]
        loss = np.mean((keras.ops.convert_to_numpy(each(X[rows]))[:, 0] - Y[rows]) ** 2)
        assert loss == pytest.approx(scores[fold], rel=1e-5)
    assert "+/-" in command("show", tuner.project_dir)


@same_on_every_backend
@pytest.mark.parametrize("kind", ["RandomSearch", "Hyperband"])
def test_each_fold_resumes(kind):
    def run(folder, at=()):
        tuner, cv = tuner_in(folder, kind), model_selection.GroupShuffleSplit(2)
        callbacks = [Tally(folder, at, interrupt)]
        tuner.search(X, Y, cv=cv, groups=GROUPS, epochs=2, callbacks=callbacks, verbose=0)
        return result_of(tuner)

    expected, stops = run("whole"), (2, 5, 10)
    for _ in stops:
        with pytest.raises(KeyboardInterrupt):
            run("parts", stops)
    assert run("parts") == expected
    assert epochs_begun("parts") == epochs_begun("whole") + len(stops)
    with pytest.raises(ValueError, match="`cv` must give the folds on which the search began"):
        tuner_in("parts", kind).search(X, Y, cv=2)


@pytest.mark.parametrize(
    ("y", "groups", "splitter"),
    [
        (X[:, 0], None, model_selection.KFold),
        (X[:, 0], GROUPS, model_selection.GroupKFold),
        (Y, GROUPS, model_selection.StratifiedGroupKFold),
        (np.eye(3)[Y], None, model_selection.StratifiedKFold),
    ],
)
def test_a_number_splits_all_the_arrays_as_scikit_learn_would(y, groups, splitter):
    given = ({"rows": X},), {"y": y, "sample_weight": X[:, 1]}
    folds = Folds(3, groups, given)
    for fold, (rows, others) in enumerate(splitter(3).split(X, Y, groups)):
        expected = {"y": y[rows], "sample_weight": X[rows, 1]}
        expected["validation_data"] = {"rows": X[others]}, y[others], X[others, 1]
        np.testing.assert_equal(folds.arguments_of(fold, given), (({"rows": X[rows]},), expected))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"validation_data": VALIDATION}, "leave `validation_data` out"),
        ({"validation_split": 0.2}, "leave `validation_split` out"),
        ({"x": batches(), "y": None}, "`x` must be a NumPy array"),
        ({"y": Y[1:]}, "the same number of rows"),
        ({"groups": GROUPS[1:]}, "`groups` must have a value for each of the 37 rows"),
        ({"cv": None, "groups": GROUPS}, "`groups` tells `cv`"),
        ({"cv": 1}, "`cv` must be"),
        ({"cv": "five"}, "`cv` must be"),
        ({"cv": model_selection.KFold}, "`cv` must be"),
    ],
)
def test_conflicts_are_refused_before_any_trial(arguments, message):
    tuner = tuner_in("run")
    with pytest.raises((TypeError, ValueError), match=message):
        tuner.search(**{"x": X, "y": Y, "cv": 3, **arguments})
    assert not tuner.oracle.trials


def test_a_fit_that_names_cv_gets_it():
    class Own(keras_tuner.HyperModel):
        build = staticmethod(without_chance)

        def fit(self, hp, model, cv, **_):
            return {"val_loss": cv}

    tuner = tuner_in("run", hypermodel=Own(), max_trials=1)
    tuner.search(cv=7, verbose=0)
    assert tuner.oracle.get_best_trials()[0].score == 7
