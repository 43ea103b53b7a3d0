"""Each piece of `kerasx.addons`, beside tensorflow-addons. Needs ADDONS_PYTHON.

Losses, layers and the CRF's likelihood are timed with their gradient, and optimizers for one step
on a million parameters. TensorFlow runs a graph without XLA, JAX is jitted, and PyTorch is eager.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

Case = tuple[str, Callable[..., Any], list[np.ndarray], bool]
RNG = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return RNG.normal(size=shape).astype("float32")


def cases(tfa: Any, keras: Any, tensor: Callable[[Any], Any]) -> Iterator[tuple[Case, list[Any]]]:
    """Each has a name, a function, its arrays and whether to differentiate; then its variables."""
    tags, lengths = tensor(RNG.integers(0, 32, (64, 128))), tensor(RNG.integers(64, 129, 64))
    field = [normal(64, 128, 32), normal(32, 32)]
    likelihood = tfa.text.crf_log_likelihood
    yield ("CRF likelihood", lambda x, t: likelihood(x, tags, lengths, t)[0], field, True), []
    yield ("CRF decoding", lambda x, t: tfa.text.crf_decode(x, t, lengths)[0], field, False), []
    classes, chances = np.arange(256) % 64, RNG.random((256, 64), "float32")
    one_hot, boxes = np.eye(64, dtype="float32")[classes], normal(16384, 4)
    for loss, labels, predictions in [
        (tfa.losses.SigmoidFocalCrossEntropy(), one_hot, chances),
        (tfa.losses.ContrastiveLoss(), one_hot, chances),
        (tfa.losses.PinballLoss(), one_hot, chances),
        (tfa.losses.WeightedKappaLoss(64), one_hot, chances),
        (tfa.losses.LiftedStructLoss(), classes, chances),
        (tfa.losses.NpairsLoss(), classes, normal(256, 256)),
        (tfa.losses.NpairsMultilabelLoss(), one_hot, normal(256, 256)),
        (tfa.losses.GIoULoss(), boxes, boxes + normal(16384, 4)),
    ]:
        yield (type(loss).__name__, lambda p, y, f=loss: f(y, p), [predictions, labels], True), []
    for metric in [
        tfa.metrics.CohenKappa(64),
        tfa.metrics.MatthewsCorrelationCoefficient(64),
        tfa.metrics.F1Score(64, "macro"),
        tfa.metrics.HammingLoss("multiclass"),
        tfa.metrics.MultiLabelConfusionMatrix(64),
        tfa.metrics.RSquare(),
        tfa.metrics.PearsonsCorrelation(),
    ]:
        metric(tensor(one_hot), tensor(chances))
        yield (type(metric).__name__, metric, [one_hot, chances], False), metric.variables
    image = normal(16, 32, 32, 32)
    for layer in [
        tfa.layers.InstanceNormalization(),
        tfa.layers.GroupNormalization(8),
        tfa.layers.GELU(),
        tfa.layers.WeightNormalization(keras.layers.Dense(32)),
    ]:
        layer(tensor(image))
        yield (type(layer).__name__, lambda x, f=layer: f(x) * x, [image], True), layer.variables
    yield ("mish", tfa.activations.mish, [image], True), []
    for optimizer in [
        tfa.optimizers.AdamW(1e-4),
        tfa.optimizers.SGDW(1e-4, momentum=0.9),
        tfa.optimizers.LAMB(weight_decay=0.01),
        tfa.optimizers.RectifiedAdam(),
        tfa.optimizers.AdaBelief(),
        tfa.optimizers.Lookahead(tfa.optimizers.RectifiedAdam()),
        tfa.optimizers.SWA("sgd"),
        tfa.optimizers.MovingAverage("sgd"),
    ]:
        make = getattr(keras, "Variable", None) or keras.backend.variable
        weights, gradients = [make(normal(512, 512)) for _ in range(4)], list(normal(4, 512, 512))

        def step(*gradients: Any, optimizer: Any = optimizer, weights: Any = weights) -> None:
            optimizer.apply_gradients(list(zip(gradients, weights, strict=True)))

        step(*map(tensor, gradients))
        state = weights + list(
            optimizer.variables() if callable(optimizer.variables) else optimizer.variables
        )
        yield (type(optimizer).__name__, step, gradients, False), state


def on_tensorflow(function: Any, tensors: Any, has_gradient: bool, state: Any) -> Callable[[], Any]:
    import tensorflow as tf

    @tf.function
    def step(*tensors: Any) -> Any:
        if not has_gradient:
            return function(*tensors)
        with tf.GradientTape() as tape:
            tape.watch(tensors[0])
            value = function(*tensors)
        return value, tape.gradient(value, tensors[0])

    return lambda: step(*tensors)


def on_jax(function: Any, tensors: Any, has_gradient: bool, state: Any) -> Callable[[], Any]:
    import jax
    import keras

    def stateless(first: Any, rest: Any, values: Any) -> Any:
        with keras.StatelessScope(list(zip(state, values, strict=True))) as scope:
            value = function(first, *rest)
        return value.sum() if has_gradient else value, list(map(scope.get_current_value, state))

    step = jax.value_and_grad(stateless, has_aux=True) if has_gradient else stateless
    step, values = jax.jit(step, donate_argnums=2), [each.value.copy() for each in state]

    def call() -> None:
        found = jax.block_until_ready(step(tensors[0], tensors[1:], values))
        values[:] = found[0][1] if has_gradient else found[1]

    return call


def on_torch(function: Any, tensors: Any, has_gradient: bool, state: Any) -> Callable[[], Any]:
    import torch

    if not has_gradient:
        return torch.no_grad()(lambda: function(*tensors))
    return lambda: function(tensors[0].detach().requires_grad_(), *tensors[1:]).sum().backward()


def serve(who: str) -> None:
    import keras

    if who == "addons":
        import tensorflow_addons as tfa
        from tensorflow import constant as tensor
    else:
        import kerasx.addons as tfa

        tensor = keras.ops.convert_to_tensor
    run, results = {"jax": on_jax, "torch": on_torch}.get(who, on_tensorflow), {}
    for (name, function, arrays, has_gradient), state in cases(tfa, keras, tensor):
        step, times = run(function, list(map(tensor, arrays)), has_gradient, state), []
        step()
        while len(times) < 7 or sum(times) < 0.15:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        results[name] = statistics.median(times)
    print(json.dumps(results))


def main() -> None:
    results = {}
    for who in ("addons", "tensorflow", "jax", "torch"):
        python = os.environ["ADDONS_PYTHON"] if who == "addons" else sys.executable
        environment = {**os.environ, "KERAS_BACKEND": who.replace("addons", "tensorflow")}
        results[who] = json.loads(subprocess.check_output([python, __file__, who], env=environment))
    print("Time of addons; then that of TensorFlow, JAX and PyTorch, to it.")
    for name, peer in results.pop("addons").items():
        ratios = (f"{each[name] / peer:.2f}x" for each in results.values())
        print(f"| {name} | {peer * 1e3:.2f} ms |", " | ".join(ratios), "|")


if __name__ == "__main__":
    serve(sys.argv[1]) if sys.argv[1:] else main()
