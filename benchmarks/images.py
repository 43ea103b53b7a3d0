"""Each function of `kerasx.addons.image`, beside tensorflow-addons. Needs ADDONS_PYTHON.

Each is timed on one image and on a batch of 64, at 224 x 224 x 3 in float32: as the `map` of a
`tf.data` pipeline, and as a step, which is a graph on TensorFlow, jitted on JAX, and eager on
PyTorch. Further arguments name the functions to time.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

# Each takes the module, the images, and a point for each pixel.
CASES: dict[str, Callable[[Any, Any, Any], Any]] = {
    "rotate": lambda image, x, _: image.rotate(x, 0.3),
    "rotate, bilinear": lambda image, x, _: image.rotate(x, 0.3, "bilinear"),
    "translate": lambda image, x, _: image.translate(x, [9.0, -4.0], fill_mode="reflect"),
    "shear_x": lambda image, x, _: image.shear_x(x[0], 0.2, 128.0),
    "gaussian_filter2d": lambda image, x, _: image.gaussian_filter2d(x),
    "gaussian_filter2d, 9 x 9": lambda image, x, _: image.gaussian_filter2d(x, 9, 2.0),
    "mean_filter2d": lambda image, x, _: image.mean_filter2d(x),
    "median_filter2d": lambda image, x, _: image.median_filter2d(x),
    "dense_image_warp": lambda image, x, points: image.dense_image_warp(x, points / 50),
    "resampler": lambda image, x, points: image.resampler(x, points),
    "random_cutout": lambda image, x, _: image.random_cutout(x, 64),
    "equalize": lambda image, x, _: image.equalize(x),
    "sharpness": lambda image, x, _: image.sharpness(x, 1.5),
    "blend": lambda image, x, _: image.blend(x, 255 - x, 0.3),
}


def in_pipeline(function: Any, arrays: list[np.ndarray]) -> Callable[[], Any]:
    import tensorflow as tf

    options = tf.data.Options()
    # A batch that was made ahead would seem to take no time.
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    batches = tf.data.Dataset.from_tensors(tuple(arrays)).repeat().map(function)
    return iter(batches.with_options(options)).get_next


def in_step(function: Any, arrays: list[np.ndarray], backend: str) -> Callable[[], Any]:
    if backend == "torch":
        import torch

        tensors = list(map(torch.from_numpy, arrays))
        return lambda: function(*tensors)
    if backend == "jax":
        import jax

        step, tensors = jax.jit(function), list(map(jax.numpy.asarray, arrays))
        return lambda: step(*tensors).block_until_ready()
    import tensorflow as tf

    step, tensors = tf.function(function), list(map(tf.constant, arrays))
    return lambda: step(*tensors)


def seconds_of(call: Callable[[], Any]) -> float:
    call()
    times: list[float] = []
    while sum(times) < 0.25 or (len(times) < 3 and sum(times) < 1):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def serve(who: str, names: list[str]) -> None:
    if who == "addons":
        from tensorflow_addons import image
    else:
        from kerasx.addons import image
    rng, results = np.random.default_rng(0), {}
    for count in (1, 64):
        grid = np.moveaxis(np.indices((224, 224))[::-1], 0, -1)
        points = grid + rng.normal(size=(count, 224, 224, 2))
        arrays = [np.float32(rng.integers(0, 256, (count, 224, 224, 3))), np.float32(points)]
        for name in names:
            if (count, name) == (64, "shear_x"):  # In addons, it takes no batch.
                continue

            def function(x: Any, points: Any, case: Any = CASES[name]) -> Any:
                if who == "jax" and case is CASES["random_cutout"]:  # It would need a layer.
                    return image.cutout(x, 64, x[:, 0, 0, :2])
                return case(image, x, points)

            found = [seconds_of(in_step(function, arrays, who))]
            if who in ("addons", "tensorflow"):
                found.insert(0, seconds_of(in_pipeline(function, arrays)))
            results[f"{name} | {count}"] = found
    print(json.dumps(results))


def main(names: list[str]) -> None:
    results = {}
    for who in ("addons", "tensorflow", "jax", "torch"):
        python = os.environ["ADDONS_PYTHON"] if who == "addons" else sys.executable
        environment = {**os.environ, "KERAS_BACKEND": who.replace("addons", "tensorflow")}
        command = [python, __file__, "--serve", who, *names]
        results[who] = json.loads(subprocess.check_output(command, env=environment))
    print("Images; the time of addons' step; then to addons: tf.data, TensorFlow, JAX, PyTorch.")
    for name, (pipeline, step) in sorted(results.pop("addons").items()):
        ratios = [results["tensorflow"][name][0] / pipeline]
        ratios += [each[name][-1] / step for each in results.values()]
        print(f"| {name} | {step * 1e3:.1f} ms |", " | ".join(f"{n:.2f}x" for n in ratios), "|")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(sys.argv[2], sys.argv[3:])
    else:
        main(sys.argv[1:] or list(CASES))
