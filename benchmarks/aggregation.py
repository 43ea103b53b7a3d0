"""A step with PCGrad or UPGrad, beside TorchJD on the same Keras model. Needs PyTorch."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import torch
from measure import epoch_time, in_turns, report, small_cnn
from torchjd import aggregation, autojac

import kerasx


def terms(count: int) -> dict[str, Callable[[Any, Any], Any]]:
    """The predictions sum to one, so these terms conflict."""
    return {f"term{n}": lambda y, p, n=n: keras.ops.square(p[:, n] - y[:, n]) for n in range(count)}


class WithKerasx(kerasx.models.StepModel):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.network, self.terms = small_cnn(), terms(count)

    def train_step(self, data: Any) -> Any:
        def losses() -> dict[str, Any]:
            predictions = self.network(data[0])
            return {name: term(data[1], predictions).mean() for name, term in self.terms.items()}

        return self.minimize(losses)


class WithTorchJD(keras.Model):
    def __init__(self, count: int, method: Any) -> None:
        super().__init__()
        self.network, self.terms = small_cnn(), terms(count)
        self.aggregate = functools.partial(autojac.jac_to_grad, aggregator=method)
        self.means = [keras.metrics.Mean(name=name) for name in ("total", *self.terms)]

    def call(self, x: Any) -> Any:
        return self.network(x)

    def train_step(self, data: Any) -> dict[str, Any]:
        x, y = data[:2]
        predictions, values = self(x), [each.value for each in self.trainable_weights]
        losses = [term(y, predictions).mean() for term in self.terms.values()]
        self.zero_grad()
        autojac.backward(losses, inputs=values)
        self.aggregate(values)
        with torch.no_grad():
            self.optimizer.apply([each.grad for each in values], self.trainable_weights)
            for mean, loss in zip(self.means, [sum(losses), *losses], strict=True):
                mean.update_state(loss, len(x))
        return {mean.name: mean.result() for mean in self.means}


def main() -> None:
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(32 * 10, 28, 28, 1)).astype("float32"), rng.random((320, 10), "float32")
    for count in (2, 8):
        for name, method in (("pcgrad", aggregation.PCGrad()), ("upgrad", aggregation.UPGrad())):
            models = {"kerasx": WithKerasx(count)}
            models["kerasx"].compile("adam", aggregation=name)
            models["TorchJD"] = WithTorchJD(count, method)
            models["TorchJD"].compile("adam")
            turns = {who: functools.partial(epoch_time, m, x, y) for who, m in models.items()}
            report(f"10 steps, {name}, {count} terms", in_turns(turns, 15), "kerasx", "TorchJD")


if __name__ == "__main__":
    main()
