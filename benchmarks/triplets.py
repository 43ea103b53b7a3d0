"""A triplet loss and its gradient, beside tensorflow-addons and pytorch-metric-learning.

Needs Linux, and ADDONS_PYTHON as `make benchmarks` sets it. Each case has a process of its own.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

# Name: mining, batch size, rows in a class.
CASES = {
    "semi-hard": ("semihard", 512, 4),
    "semi-hard, two classes": ("semihard", 512, 256),
    "hard": ("hard", 512, 4),
    "semi-hard, 4096": ("semihard", 4096, 4),
    "semi-hard, 4096, two classes": ("semihard", 4096, 2048),
}
BACKENDS = ("tensorflow", "jax", "torch")
Step = Callable[[np.ndarray, np.ndarray], object]


def on_tensorflow(loss: Any) -> Step:
    import tensorflow as tf

    @tf.function
    def step(labels: Any, rows: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(rows)
            value = loss(labels, rows)
        return value, tape.gradient(value, rows)

    return lambda labels, rows: step(labels, rows)[1].numpy()


def on_jax(loss: Any) -> Step:
    import jax

    step = jax.jit(jax.value_and_grad(loss, argnums=1))
    return lambda labels, rows: jax.block_until_ready(step(labels, rows))


def on_torch(loss: Any) -> Step:
    import torch

    return lambda labels, rows: loss(
        torch.from_numpy(labels), torch.from_numpy(rows).requires_grad_()
    ).backward()


def metric_learning_loss(mining: str) -> Any:
    """Its semi-hard miner takes all triplets within the margin, so the work is alike, not equal."""
    from pytorch_metric_learning import distances, losses, miners

    distance = distances.LpDistance(normalize_embeddings=False)
    loss = losses.TripletMarginLoss(1.0, distance=distance)
    miner = miners.BatchHardMiner(distance=distance)
    if mining == "semihard":
        miner = miners.TripletMarginMiner(1.0, "semihard", distance=distance)
    return lambda labels, rows: loss(rows, labels, miner(rows, labels))


def memory(field: str) -> int:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(step: Step, size: int, class_size: int) -> dict[str, float]:
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.arange(size) // class_size).astype("int32")
    rows = rng.normal(size=(size, 128)).astype("float32")
    step(np.arange(8, dtype="int32") // 2, rows[:8])  # The framework's own start-up doesn't count.
    before = memory("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    step(labels, rows)
    times: list[float] = []
    while len(times) < (3 if size <= 512 else 1) or sum(times) < 1:
        start = time.perf_counter()
        step(labels, rows)
        times.append(time.perf_counter() - start)
    peak = memory("VmHWM")
    return {"seconds": statistics.median(times), "added": peak - before, "peak": peak}


def serve(who: str) -> None:
    if who == "addons":
        from tensorflow_addons import losses
    elif who == "metric-learning":
        import pytorch_metric_learning.losses  # noqa: F401
    else:
        from kerasx import losses
    run = {"addons": on_tensorflow, "tensorflow": on_tensorflow, "jax": on_jax}.get(who, on_torch)
    for name, (mining, size, class_size) in CASES.items():
        if size > 512 and who not in BACKENDS:
            continue
        if not os.fork():
            if who == "metric-learning":
                loss = metric_learning_loss(mining)
            else:
                loss = (
                    losses.TripletHardLoss() if mining == "hard" else losses.TripletSemiHardLoss()
                )
            print(json.dumps([name, measure(run(loss), size, class_size)]), flush=True)
            os._exit(0)
        os.wait()


def main(names: list[str]) -> None:
    peers: dict[str, Any] = {}
    for who in names:
        python = os.environ["ADDONS_PYTHON"] if who == "addons" else sys.executable
        backend = who if who in BACKENDS else "tensorflow"
        output = subprocess.check_output(
            [python, __file__, "--serve", who], env={**os.environ, "KERAS_BACKEND": backend}
        )
        results = dict(map(json.loads, output.splitlines()))
        peers = results if who == "addons" else peers
        for case, own in results.items():
            line = f"[{who}] {case}: {own['seconds'] * 1e3:.1f} ms, +{own['added'] / 2**20:.0f} MB"
            line += f" (process {own['peak'] / 2**20:.0f} MB)"
            if who != "addons" and case in peers:
                line += f"; {peers[case]['seconds'] / own['seconds']:.1f}x addons' speed"
                line += f", {own['added'] / peers[case]['added']:.3f}x its memory"
            print(line, flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(sys.argv[2])
    else:
        main(sys.argv[1:] or ["addons", "metric-learning", *BACKENDS])
