"""Writes what the real tensorflow-addons computes. It runs in an environment of its own.

`make addons-fixture` rewrites `tests/fixtures/addons`.
"""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_addons as tfa

import cases

PARTS = ("activations", "callbacks", "image", "layers", "losses", "metrics", "optimizers", "text")


def manhattan(rows):
    return tf.reduce_sum(tf.abs(rows[:, None] - rows[None]), axis=2)


def batches(rng):
    """In each, every anchor has a positive and a negative."""
    yield "even", np.arange(24) % 6, rng.normal(size=(24, 5))
    yield (
        "uneven",
        rng.permutation(np.repeat([7, -1, 30, 2], [2, 3, 11, 8])),
        rng.normal(size=(24, 5)),
    )
    yield "large classes", rng.permutation(np.arange(56) % 2), rng.normal(size=(56, 3))
    for rows, classes in ((36, 6), (56, 2)):
        # Multiples of 1/256, whose distances have no rounding. Some rows come twice in their class.
        embeddings = np.round(rng.normal(size=(rows, 5)) * 256) / 256
        embeddings[-12:] = embeddings[:12]
        yield f"duplicates in {classes} classes", np.arange(rows) % classes, embeddings


def write_triplets(folder, seed):
    arrays, found = {}, []
    losses = [
        ("TripletSemiHardLoss", {}),
        ("TripletHardLoss", {}),
        ("TripletHardLoss", {"soft": True}),
    ]
    for name, labels, embeddings in batches(np.random.default_rng(seed)):
        embeddings = embeddings.astype("float32")
        arrays.update({f"{name} labels": labels, f"{name} embeddings": embeddings})
        # Only Euclidean distances are exact.
        metrics = ["L2", "squared-L2"] + ([] if "duplicates" in name else ["angular", manhattan])
        for (kind, options), metric in itertools.product(losses, metrics):
            loss = getattr(tfa.losses, kind)(margin=0.7, distance_metric=metric, **options)
            rows = tf.constant(embeddings)
            with tf.GradientTape() as tape:
                tape.watch(rows)
                value = loss(labels, rows)
            arrays[f"gradient {len(found)}"] = tape.gradient(value, rows).numpy()
            config = tf.keras.losses.serialize(loss)
            found.append({"batch": name, "loss": config, "value": float(value)})
    folder.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(folder / "arrays.npz", **arrays)
    lines = ",\n".join(json.dumps(case, default=lambda f: f.__name__) for case in found)
    (folder / "cases.json").write_text(f"[\n{lines}\n]\n")

    model = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(2)])
    model.compile("sgd", tfa.losses.TripletHardLoss(margin=0.25, soft=True))
    model.save(folder / "model.h5")


def with_gradients(function, *arrays):
    tensors = list(map(tf.constant, arrays))
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        value = function(*tensors)
    return [value, *tape.gradient(value, tensors)]


def write_pieces(folder, seed):
    def variable(values, name):
        return tf.Variable(values, name=name)

    kit = cases.Kit(
        tfa, tf.keras, tf.keras.optimizers.legacy, tf.constant, variable, with_gradients
    )
    arrays = {
        f"{name}|{number}": np.array(each)
        for name in cases.CASES
        for number, each in enumerate(cases.run(name, kit, seed))
    }
    for name, (model, x, y) in cases.saved_models(kit):
        model.train_on_batch(x, y)
        model.save(folder / f"{name}.h5")
        arrays[f"{name} before"] = model.predict_on_batch(x)
        arrays[f"{name} loss"] = np.hstack(model.train_on_batch(x, y))
        arrays[f"{name} after"] = model.predict_on_batch(x)
    # One array makes a far smaller file than hundreds.
    shapes = {name: each.shape for name, each in arrays.items()}
    values = np.concatenate([each.ravel() for each in arrays.values()], dtype="float32")
    names = {
        part: [name for name in vars(module) if name[0] != "_" and name not in submodules(module)]
        for part, module in vars(tfa).items()
        if part in PARTS
    }
    np.savez_compressed(
        folder / "pieces.npz", values=values, shapes=json.dumps(shapes), names=json.dumps(names)
    )


def submodules(module):
    return [name for name, each in vars(module).items() if isinstance(each, type(module))]


if __name__ == "__main__":
    tf.keras.utils.set_random_seed(0)
    write_triplets(Path(sys.argv[1]), int(sys.argv[2]))
    write_pieces(Path(sys.argv[1]), int(sys.argv[2]))
