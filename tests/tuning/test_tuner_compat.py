"""The other tests rest on how these behave. This one says which has gone, if one has."""

import inspect

import keras_tuner
from keras_tuner import oracles

from kerasx.tuning._tuner_compat import Seams


def test_the_overridden_methods_exist_with_these_arguments():
    overridden = [name for name in vars(Seams) if name.startswith("_") and name[1] != "_"]
    assert len(overridden) == 7
    for name in overridden:
        theirs, ours = (inspect.signature(getattr(c, name)) for c in (keras_tuner.Tuner, Seams))
        assert list(theirs.parameters) == list(ours.parameters)


def test_the_used_attributes_exist():
    for owner, names in [
        (keras_tuner.Tuner, "_get_checkpoint_fname _get_tensorboard_dir _get_tuner_fname"),
        (oracles.RandomSearchOracle(), "_get_oracle_fname _get_trial_dir _save_trial _retry_queue"),
        (keras_tuner.Tuner, "_try_run_and_update_trial"),
        (oracles.RandomSearchOracle(), "_record_values _check_consecutive_failures"),
        (oracles.GridSearchOracle(), "_ordered_ids _populate_next _compare"),
        (oracles.BayesianOptimizationOracle(), "_random_state"),
        (oracles.HyperbandOracle(), "_brackets _get_size"),
    ]:
        assert [name for name in names.split() if not hasattr(owner, name)] == []
