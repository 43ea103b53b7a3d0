"""keras-tuner's four tuners, with its arguments and its oracles."""

import keras_tuner

from kerasx.tuning.resumable import ResumableTuner


class RandomSearch(ResumableTuner, keras_tuner.RandomSearch):
    """`keras_tuner.RandomSearch`, made `Resumable`.

    Examples:
        >>> tuner = kerasx.tuning.RandomSearch(build, "loss", max_trials=1, project_name="random")
        >>> tuner.search(x, y, epochs=2, verbose=0)
        >>> [best] = tuner.get_best_models()
    """


class GridSearch(ResumableTuner, keras_tuner.GridSearch):
    """`keras_tuner.GridSearch`, made `Resumable`.

    Examples:
        >>> tuner = kerasx.tuning.GridSearch(build, "loss", project_name="grid")
    """


class BayesianOptimization(ResumableTuner, keras_tuner.BayesianOptimization):
    """`keras_tuner.BayesianOptimization`, made `Resumable`.

    Examples:
        >>> tuner = kerasx.tuning.BayesianOptimization(build, "loss", project_name="bayesian")
    """


class Hyperband(ResumableTuner, keras_tuner.Hyperband):
    """`keras_tuner.Hyperband`, made `Resumable`.

    As in keras-tuner, a promoted trial starts from its parent's best weights with a new optimizer.
    With `carry_state=True` it goes on from the parent's whole last state, and equals one long run.

    Examples:
        >>> tuner = kerasx.tuning.Hyperband(build, "loss", max_epochs=9, project_name="hyperband")
    """
