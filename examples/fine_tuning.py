"""Fine-tunes a pretrained ResNet-18 on a few digits, in three ways, and compares them.

It needs keras-hub and huggingface_hub, and downloads 47 MB of weights. `--quick` needs neither.
"""

import statistics
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np

import kerasx

from common import Rows, command_line, digits, picture_of_curves, positive, save_result

PRESET = "hf://timm/resnet18.a1_in1k"
STACK = r"stack\d"
EPOCHS = 9


def pretrained() -> keras.Model:
    import keras_hub

    return keras_hub.models.Backbone.from_preset(PRESET)


def tiny() -> keras.Model:
    """It has the ResNet's names, and random weights."""
    names = ("conv1", *(f"stack{number}_conv" for number in range(4)))
    layers = [keras.layers.Conv2D(16, 3, 2, "same", activation="elu", name=n) for n in names]
    return keras.Sequential([keras.Input((None, None, 3)), *layers])


def classifier(backbone: keras.Model) -> keras.Model:
    """All of the backbone starts frozen. Its batch normalization stays so, as the data is small."""
    backbone.name = "backbone"
    images = keras.Input((8, 8, 1))
    x = keras.ops.repeat(keras.layers.Resizing(32, 32)(images * 4 - 2), 3, axis=-1)
    x = keras.layers.GlobalAveragePooling2D()(backbone(x))
    model = keras.Model(images, keras.layers.Dense(10, "softmax", name="head")(x))
    kerasx.freeze(model, "backbone")
    return model


def head_only(model: keras.Model) -> list[keras.callbacks.Callback]:
    return []


def all_at_once(model: keras.Model) -> list[keras.callbacks.Callback]:
    kerasx.unfreeze(model)
    return []


def in_stages(model: keras.Model) -> list[keras.callbacks.Callback]:
    """The head first, then the two upper stacks, then all; and each stack at 0.4 of the next."""
    kerasx.decay_rates(model, STACK, 0.4)
    stages = {0: "backbone", 2: "backbone/(conv1|stack[01])", 4: []}
    return [kerasx.callbacks.FreezeSchedule(stages, verbose=0)]


# Each way's rate did better than three times and a third of it, on a seed that isn't used here.
WAYS = {
    "head only": (head_only, 3e-2),
    "all at once": (all_at_once, 1e-3),
    "in stages": (in_stages, 1e-2),
}


def accuracies(
    backbone: keras.Model, prepare: Callable, rate: float, data: tuple[Rows, Rows], folder: Path
) -> list[float]:
    model, ((x, y), validation) = classifier(backbone), data
    steps = EPOCHS * -(-len(x) // 32)
    schedule = keras.optimizers.schedules.CosineDecay(rate, steps)
    model.compile(
        keras.optimizers.Adam(schedule), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    save = kerasx.callbacks.ModelCheckpoint(folder, every_n_epochs=3, max_to_keep=1, monitor="")
    history = model.fit(
        x,
        y,
        epochs=EPOCHS,
        validation_data=validation,
        callbacks=[*prepare(model), save],
        verbose=0,
    )
    return history.history["val_accuracy"]


def main() -> None:
    parser = command_line("fine_tuning", __doc__)
    parser.add_argument("--seeds", type=positive, default=3)
    parser.add_argument("--rows", type=positive, default=160, help="how many digits to train on")
    arguments = parser.parse_args()
    (x, y), validation = digits()
    curves, finals = {}, {}
    for name, (prepare, rate) in WAYS.items():
        runs = []
        for seed in range(1 if arguments.quick else arguments.seeds):
            keras.utils.set_random_seed(seed)
            rows = np.random.default_rng(seed).permutation(len(x))[: arguments.rows]
            backbone = tiny() if arguments.quick else pretrained()
            folder = arguments.output / f"{prepare.__name__}-{seed}"
            runs.append(
                accuracies(backbone, prepare, rate, ((x[rows], y[rows]), validation), folder)
            )
        curves[name] = list(range(1, EPOCHS + 1)), np.mean(runs, axis=0).tolist()
        finals[name] = [each[-1] for each in runs]
        print(f"{name}: {', '.join(f'{each:.3f}' for each in finals[name])}")
    means = ", ".join(f"{name} {statistics.mean(each):.1%}" for name, each in finals.items())
    save_result(picture_of_curves(curves, "epoch"), arguments.output, f"Accuracy: {means}")


if __name__ == "__main__":
    main()
