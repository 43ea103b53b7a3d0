import time

import keras
import pytest

from kerasx.callbacks import StopAt
from kerasx.checkpoints import latest
from tests.support import At, X, Y, bits, linear, outcome, train


def averaged():
    return linear(optimizer=keras.optimizers.SGD(0.05, momentum=0.9, use_ema=True))


@pytest.mark.slow
def test_a_larger_budget_goes_on_exactly(capsys):
    whole = averaged()
    train(whole, "whole")
    for budget, step in [(7, 7), (7, 7), (6, 6), (10, 10)]:
        stop = StopAt(steps=budget)
        train(averaged(), after=[stop])
        assert (latest("run").step, stop.reason) == (step, "steps")
        assert f"at step {step}: the budget of {budget} steps" in capsys.readouterr().out
    stop = StopAt(seconds=600)
    late = At(lambda: setattr(stop, "seconds", time.monotonic() - stop._start), batch=1)
    train(averaged(), before=[], after=[late, stop])
    assert (latest("run").step, stop.reason) == (12, "seconds")
    model, stop = averaged(), StopAt(steps=100, seconds=600)
    train(model, after=[stop])
    assert (outcome(model), stop.reason) == (outcome(whole), None)


def test_budgets_span_fits():
    model, stop = linear(), StopAt(steps=3)
    for _ in range(3):
        model.fit(X, Y, callbacks=[stop], verbose=0)
    assert int(model.optimizer.iterations.numpy()) == 3
    stop = StopAt(seconds=1e-9)
    model.fit(X, Y, callbacks=[stop], verbose=0)
    assert int(model.optimizer.iterations.numpy()) == 4
    before = bits(model)
    model.fit(X, Y, callbacks=[stop], verbose=0)
    assert bits(model) == before
    train(model, after=[StopAt(steps=2)])  # A new folder is a new run.
    assert latest("run").step == 2


@pytest.mark.parametrize("arguments", [{}, {"steps": 1.5}, {"seconds": -1}], ids=str)
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match="Received"):
        StopAt(**arguments)
