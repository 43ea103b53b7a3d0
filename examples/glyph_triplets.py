"""Finds characters that look alike. Run it with --mode classifier, and then with --mode triplet.

The classifier's encoder is then trained on with a triplet loss, on fresh classes in each cycle.
"""

from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

import kerasx

import common
import glyph_settings
import glyphs

LOSSES = {"semihard": kerasx.losses.TripletSemiHardLoss, "hard": kerasx.losses.TripletHardLoss}
QUICK = {
    "data": {"unseen_classes": 8},
    "classifier": {"max_step": 12},
    "triplet": {"cycles": 3, "classes_per_cycle": 8, "epochs_per_cycle": 1, "save_every_cycles": 1},
}


def build_classifier(classes: int) -> keras.Model:
    encoder = keras.Sequential([keras.Input((glyphs.SIZE, glyphs.SIZE, 1))], name="encoder")
    for number, (width, stride) in enumerate([(16, 1), (32, 2), (64, 2), (64, 2)], 1):
        encoder.add(layers.Conv2D(width, 3, stride, "same", use_bias=False, name=f"conv{number}"))
        encoder.add(layers.BatchNormalization(momentum=0.9, name=f"norm{number}"))
        encoder.add(layers.ReLU())
    for layer in (layers.Flatten(), layers.Dense(64, name="embedding"), layers.UnitNormalization()):
        encoder.add(layer)
    return keras.Sequential([encoder, layers.Rescaling(10), layers.Dense(classes, "softmax")])


def as_rows(images: np.ndarray) -> common.Rows:
    classes, faces, *shape = images.shape
    return images.reshape(-1, *shape), np.arange(classes).repeat(faces)


def jitter(batch: common.Rows, rng: np.random.Generator) -> common.Rows:
    shifted = [np.roll(image, rng.integers(-1, 2, 2), (0, 1)) for image in batch[0]]
    return np.stack(shifted), batch[1]


def train_classifier(
    model: keras.Model, rows: common.Rows, settings: dict[str, Any], folder: Path
) -> None:
    rates, boundaries = settings["learning_rates"], settings["boundaries"]
    rate = (
        keras.optimizers.schedules.PiecewiseConstantDecay(boundaries, rates)
        if boundaries
        else rates[0]
    )
    model.compile(
        keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    data = kerasx.data.Batches(*rows, batch_size=settings["batch_size"], seed=0, transform=jitter)
    callbacks = [
        kerasx.callbacks.StopAt(steps=settings["max_step"]),
        kerasx.callbacks.TensorBoard(folder / "logs", update_freq=50),
        kerasx.callbacks.ModelCheckpoint(folder, metadata=settings),
    ]
    model.fit(data, epochs=settings["max_step"], callbacks=callbacks, verbose=2)


def train_encoder(
    encoder: keras.Model, rows: common.Rows, settings: dict[str, Any], folder: Path
) -> None:
    (images, labels), classes = rows, settings["classes_per_cycle"]

    def make_data(cycle: int) -> kerasx.data.ClassBalanced:
        drawn = kerasx.data.sample_classes(labels, classes, seed=cycle)
        shape = {"classes_per_batch": min(classes, 32), "samples_per_class": 4}
        return kerasx.data.ClassBalanced(
            images[drawn], labels[drawn], **shape, seed=cycle, transform=jitter
        )

    loss = LOSSES[settings["loss"]](settings["margin"])
    encoder.compile(keras.optimizers.Adam(settings["learning_rate"]), loss)
    callbacks = [
        kerasx.callbacks.TensorBoard(folder / "logs", update_freq=50),
        kerasx.callbacks.ModelCheckpoint(
            folder / "encoder-{epoch:03d}.weights.h5",
            save_weights_only=True,
            every_n_cycles=settings["save_every_cycles"],
            metadata=settings,
        ),
    ]
    cycles = settings["cycles"], settings["epochs_per_cycle"]
    kerasx.fit_cycles(encoder, make_data, *cycles, callbacks=callbacks, verbose=2)
    encoder.save_weights(folder / "encoder.weights.h5")


def show_lookalikes(
    encoder: keras.Model, letters: list[str], images: np.ndarray, folder: Path
) -> None:
    x, labels = as_rows(images)
    embeddings = encoder.predict(x, batch_size=128, verbose=0)
    scores = kerasx.metrics.retrieval_scores(embeddings, labels)
    centres = embeddings.reshape(len(letters), -1, embeddings.shape[1]).mean(axis=1)
    first, second = np.triu_indices(len(letters), 1)
    nearest = np.argsort(np.linalg.norm(centres[first] - centres[second], axis=1))[:8]
    shown = [*first[nearest], *second[nearest]]
    figure = common.picture_grid(images[shown, 0], [f"U+{ord(letters[n]):04X}" for n in shown], 8)
    headline = f"Recall@1 {scores['recall_at_1']:.3f}, MAP@R {scores['map_at_r']:.3f}"
    common.save_result(
        figure, folder, f"{headline} on {len(letters)} unseen classes; the closest pairs"
    )


def main() -> None:
    parser = common.command_line("glyph_triplets", __doc__)
    parser.add_argument("--mode", choices=["classifier", "triplet"], required=True)
    parser.add_argument("--config", type=Path, default=Path(__file__).with_suffix(".ini"))
    arguments = parser.parse_args()
    output, mode = arguments.output, arguments.mode
    try:
        settings = glyph_settings.read(arguments.config)
    except ValueError as error:
        parser.error(f"{arguments.config}: {error}")
    for section, values in QUICK.items() if arguments.quick else ():
        settings[section].update(values)

    letters, images = glyphs.load(most=32 if arguments.quick else None)
    order = np.random.default_rng(0).permutation(len(letters))
    unseen, seen = np.split(order, [settings["data"]["unseen_classes"]])
    if len(unseen) < 2 or not 2 <= settings["triplet"]["classes_per_cycle"] <= len(seen):
        parser.error(
            "[data] unseen_classes and [triplet] classes_per_cycle must be at least 2 each, and "
            f"at most {len(letters)} together"
        )
    keras.utils.set_random_seed(0)
    classifier = build_classifier(len(seen))
    encoder = classifier.get_layer("encoder")
    if mode == "classifier":
        train_classifier(classifier, as_rows(images[seen]), settings[mode], output / mode)
    else:
        if not (checkpoint := kerasx.checkpoints.latest(output / "classifier")):
            parser.error(f"{output} has no classifier. Run --mode classifier first")
        kerasx.checkpoints.restore(classifier, checkpoint)
        try:
            print(
                kerasx.freeze(encoder, settings[mode]["frozen"]) if settings[mode]["frozen"] else ""
            )
        except ValueError as error:
            parser.error(f"{arguments.config}: [triplet] frozen: {error}")
        if not encoder.trainable_weights:
            parser.error(f"{arguments.config}: [triplet] frozen leaves nothing to train")
        train_encoder(encoder, as_rows(images[seen]), settings[mode], output / mode)
    show_lookalikes(encoder, [letters[n] for n in unseen], images[unseen], output / mode)


if __name__ == "__main__":
    main()
