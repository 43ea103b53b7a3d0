"""Searches for how to adapt an encoder to new digits: freeze depth, loss weights and margin.

Kill it at any point and run it again: it goes on within the same trial.
"""

import argparse
from pathlib import Path

import keras
import keras_tuner
import sklearn.datasets

import kerasx
from kerasx.losses import Combined, TripletHardLoss, TripletSemiHardLoss


def make_encoder() -> keras.Model:
    blocks = [keras.layers.Dense(64, "relu", name=f"block{number}") for number in (1, 2)]
    head = [keras.layers.Dense(16, name="embedding"), keras.layers.UnitNormalization()]
    return keras.Sequential([keras.Input((64,)), *blocks, *head])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/tune"))
    parser.add_argument("--quick", action="store_true", help="a search of a few seconds")
    arguments = parser.parse_args()
    output = arguments.output
    output.mkdir(parents=True, exist_ok=True)

    keras.utils.set_random_seed(0)
    x, y = sklearn.datasets.load_digits(return_X_y=True)
    (old_x, old_y), (new_x, new_y) = (x[y < 5] / 16, y[y < 5]), (x[y >= 5] / 16, y[y >= 5])
    shape = {"classes_per_batch": 5, "samples_per_class": 8, "seed": 0}

    pretrained, data = make_encoder(), kerasx.data.ClassBalanced(old_x, old_y, **shape)
    pretrained.compile("adam", TripletSemiHardLoss())
    epochs = 1 if arguments.quick else 10
    if kerasx.checkpoints.current_epoch(output / "pretrained") < epochs:
        save = kerasx.callbacks.ModelCheckpoint(output / "pretrained")
        pretrained.fit(data, epochs=epochs, callbacks=[save], verbose=2)

    def build(hp: keras_tuner.HyperParameters) -> keras.Model:
        encoder = make_encoder()
        kerasx.checkpoints.restore(encoder, output / "pretrained")
        if depth := hp.Int("frozen_blocks", 0, 2):
            kerasx.freeze(encoder, f"block[1-{depth}]$")
        margin = hp.Float("margin", 0.1, 1.0)
        losses = {"semi_hard": TripletSemiHardLoss(margin), "hard": TripletHardLoss(margin)}
        encoder.compile("adam", Combined(losses, {"hard": hp.Float("hard_weight", 0.0, 1.0)}))
        return encoder

    objective = keras_tuner.Objective("val_map_at_r", "max")
    place = {"directory": output, "project_name": "search", "seed": 1}
    if arguments.quick:
        tuner = kerasx.tuning.RandomSearch(build, objective, max_trials=2, **place)
    else:
        tuner = kerasx.tuning.Hyperband(build, objective, max_epochs=9, **place)
    callbacks = [
        kerasx.callbacks.RetrievalScores(new_x[:300], new_y[:300]),
        kerasx.callbacks.TensorBoard(output / "logs"),
    ]
    data = kerasx.data.ClassBalanced(new_x[300:], new_y[300:], **shape)
    tuner.search(data, epochs=2, callbacks=callbacks, verbose=2)
    tuner.results_summary(3)


if __name__ == "__main__":
    main()
