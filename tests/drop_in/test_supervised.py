"""One script, with the network itself and with `Supervised` around it: same weights, same logs."""

import dataclasses
from collections.abc import Callable

import keras
import numpy as np
import pytest
from keras import layers, ops

from kerasx.data import Batches
from kerasx.models import Supervised
from tests.support import BACKEND

_rng = np.random.default_rng(0)
X = _rng.normal(size=(20, 4)).astype("float32")  # Two batches of 8 rows and one of 4.
A, B = _rng.normal(size=(20, 1)).astype("float32"), _rng.normal(size=(20, 2)).astype("float32")
CLASSES = _rng.integers(0, 3, 20)
WA, WB = _rng.random((2, 20)).astype("float32") * [[1], [3]]
TOKENS = _rng.integers(1, 5, (20, 3)) * (np.arange(3) < _rng.integers(1, 4, (20, 1)))
TAGS, STEP_WEIGHTS = _rng.integers(0, 3, (20, 3)), _rng.random((20, 3)).astype("float32")
CROSSENTROPY = "sparse_categorical_crossentropy"


def stack(*parts):
    return lambda: keras.Sequential([keras.Input((4,)), *(make() for make in parts)])


def dense(width=1, **arguments):
    return lambda: layers.Dense(width, **arguments)


def heads(arrange):
    """The outputs `z` and `b`, whose order isn't that of their names."""

    def make():
        x = keras.Input((4,))
        hidden = layers.Dense(3, "tanh")(x)
        z, b = layers.Dense(1, name="z")(hidden), layers.Dense(2, name="b")(hidden)
        return keras.Model(x, arrange(z, b))

    return make


def two_inputs(arrange, **second):
    def make():
        p, q = keras.Input((4,), name="p"), keras.Input((2,), name="q", **second)
        return keras.Model(arrange(p, q), Joined()(p, q))

    return make


def tagger():
    embedding = layers.Embedding(5, 2, mask_zero=True)
    return keras.Sequential([keras.Input((3,), dtype="int32"), embedding, dense(3)(), softmax()])


def two_taggers():
    tokens = keras.Input((3,), dtype="int32")
    embedded = layers.Embedding(5, 2, mask_zero=True)(tokens)
    return keras.Model(tokens, [layers.Dense(3, "softmax", name=name)(embedded) for name in "zb"])


def softmax():
    return layers.Activation("softmax")


def frozen(make):
    def make_frozen():
        network = make()
        network.layers[0].trainable = False
        return network

    return make_frozen


class Joined(keras.Layer):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(1)

    def call(self, p, q=None):
        return self.dense(p) + (0 if q is None else q[:, :1])


class Penalized(keras.Layer):
    def call(self, x):
        self.add_loss(0.1 * ops.mean(ops.square(x - 1)))
        return x


class Counting(keras.Layer):
    def __init__(self):
        super().__init__()
        self.size = keras.metrics.Mean(name="size")

    def call(self, x):
        self.size.update_state(ops.mean(ops.abs(x)))
        return x


class Subclassed(keras.Model):
    """It is unbuilt, and its `call` has no `training`."""

    def __init__(self, arrange=lambda z, b: z + b[:, :1]):
        super().__init__()
        self.z, self.b, self.arrange = layers.Dense(1), layers.Dense(2), arrange

    def call(self, x):
        return self.arrange(self.z(x), self.b(x))


class Shared(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense, self.penalty = layers.Dense(4), Penalized()

    def call(self, x):
        return self.penalty(self.dense(self.penalty(self.dense(x))))[:, :1]


class Rows(keras.utils.PyDataset):
    def __init__(self, *parts):
        super().__init__()
        self.parts = parts

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return keras.tree.map_structure(lambda part: part[index * 8 : index * 8 + 8], self.parts)


def endless(*parts):
    while True:
        yield from (Rows(*parts)[index] for index in range(2))


def tf_data(*parts):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(parts).shuffle(20, seed=1).batch(8)


def loader(*parts):
    import torch

    rows = torch.utils.data.TensorDataset(*map(torch.tensor, parts))
    return torch.utils.data.DataLoader(rows, batch_size=8, shuffle=True)


def frame(values):
    return pytest.importorskip("pandas").DataFrame(values)


def cubed(labels, predictions):
    return ops.mean(ops.abs(labels - predictions) ** 3, axis=-1)


class Scalar(keras.Loss):
    def call(self, labels, predictions):
        return ops.max(ops.abs(labels - predictions))


class Extremes(keras.Metric):
    def __init__(self):
        super().__init__(name="extremes")
        self.total = self.add_variable((), "zeros")

    def update_state(self, labels, predictions, sample_weight=None):
        self.total.assign_add(ops.sum(predictions))

    def result(self):
        return {"up": self.total + 0, "down": -self.total}


ONE = stack(dense(3, activation="tanh"), dense())
CLASSIFIER = stack(dense(3), layers.BatchNormalization, lambda: layers.Dropout(0.3), softmax)
LIST, TUPLE = heads(lambda z, b: [z, b]), heads(lambda z, b: (z, b))
DICT = heads(lambda z, b: {"z": z, "b": b})
RENAMED = heads(lambda z, b: {"one": z, "another": b})
NESTED = heads(lambda z, b: {"outer": {"z": z}, "b": b})
BY_NAME, WEIGHTS_BY_NAME = {"z": A, "b": B}, {"z": WA, "b": WB}
LOSS_BY_NAME = {"z": "mse", "b": "mae"}


@dataclasses.dataclass
class Case:
    """Arguments that hold state are given as functions that make them."""

    network: Callable = ONE
    compile: dict | Callable = dataclasses.field(default_factory=dict)
    fit: dict | Callable = dataclasses.field(default_factory=dict)
    policy: str = "float32"
    more_logs: tuple = ()  # A list of losses logs its terms.


def classify(compile=None, **fit):
    arguments = {"loss": CROSSENTROPY, "metrics": ["accuracy"], "weighted_metrics": ["accuracy"]}
    return Case(CLASSIFIER, {**arguments, **(compile or {})}, {"y": CLASSES, **fit})


def dataset(make, network=ONE, compile=None, **fit):
    return Case(network, compile or {}, lambda: {"x": make(), "y": None, "batch_size": None, **fit})


def with_loss(make):
    return Case(compile=lambda: {"loss": make()}, fit={"sample_weight": WA})


def with_optimizer(make):
    return Case(compile=lambda: {"optimizer": make()})


USUAL = {
    "weights by output": Case(
        DICT,
        {"loss": LOSS_BY_NAME, "weighted_metrics": {"b": ["mse"]}},
        {"y": BY_NAME, "sample_weight": WEIGHTS_BY_NAME},
    ),
    "a list for two outputs": Case(
        LIST,
        {"loss": ["mse", "mse"], "loss_weights": [2.0, 0.5], "metrics": [["mae"], []]},
        {"y": [A, B], "sample_weight": [WA, WB]},
    ),
    "class_weight": classify(class_weight={0: 0.5, 1: 2.0}, validation_split=0.2),
}
RARE = {
    # `loss` and `loss_weights`
    "function": with_loss(lambda: cubed),
    "lambda": with_loss(lambda: lambda y, p: ops.abs(y - p)),
    "class name": with_loss(lambda: "MeanAbsoluteError"),
    "scalar loss": with_loss(Scalar),
    **{
        f"reduction {name}": with_loss(lambda name=name: keras.losses.Huber(reduction=name))
        for name in ("sum", "mean", "mean_with_sample_weight")
    },
    "one weight": Case(compile={"loss_weights": 3.0}),
    "a list of one": Case(
        compile={"loss": ["mse"], "loss_weights": [3.0]},
        fit={"sample_weight": WA},
        more_logs=("mse_loss",),
    ),
    "a list of one, with a list of labels": Case(
        compile={"loss": ["mse"]}, fit={"y": [A], "sample_weight": [WA]}, more_logs=("mse_loss",)
    ),
    "a dict of one": Case(stack(dense(name="z")), fit={"y": [A]}),
    "a named output": Case(heads(lambda z, b: z), {"loss": {"z": "mae"}}),
    "a dict of one output": Case(heads(lambda z, b: {"z": z}), fit={"y": {"z": A}}),
    "one loss for a list": Case(LIST, fit={"y": [A, B], "sample_weight": WA}),
    "one loss for a dict": Case(DICT, fit={"y": BY_NAME, "sample_weight": WEIGHTS_BY_NAME}),
    "one loss for a tuple": Case(TUPLE, fit={"y": (A, B), "sample_weight": (WA, WB)}),
    "a tuple": Case(TUPLE, {"loss": ("mse", cubed)}, {"y": (A, B)}),
    "a list for a dict": Case(DICT, {"loss": ["mse", "mae"]}, {"y": BY_NAME}),
    "a list with labels by name": Case(LIST, {"loss": ["mse", "mae"]}, {"y": BY_NAME}),
    "a dict for a list": Case(
        LIST,
        {"loss": LOSS_BY_NAME, "loss_weights": {"b": 2.0, "z": 0.5}},
        {"y": [A, B], "sample_weight": [WA, WB]},
    ),
    "other keys than names": Case(
        RENAMED,
        {"loss": {"one": "mse", "another": "mae"}, "metrics": {"one": ["mae"]}},
        {"y": {"one": A, "another": B}, "sample_weight": {"one": WA, "another": WB}},
    ),
    "nested outputs": Case(
        NESTED,
        {"loss": {"outer": {"z": "mse"}, "b": "mae"}},
        {"y": {"outer": {"z": A}, "b": B}, "sample_weight": {"outer": {"z": WA}, "b": WB}},
    ),
    "None in a list": Case(LIST, {"loss": [None, "mae"]}, {"y": [A, B]}),
    "None in a list, without labels": Case(LIST, {"loss": ["mse", None]}, {"y": [A]}),
    "None in a dict": Case(DICT, {"loss": {"z": None, "b": "mae"}}, {"y": BY_NAME}),
    "an output without a loss": Case(DICT, {"loss": {"b": "mae"}}, {"y": {"b": B}}),
    # Metrics
    "metric objects": Case(
        compile=lambda: {"metrics": [keras.metrics.RootMeanSquaredError(), cubed, "mae", "mae"]}
    ),
    "a metric with several results": Case(compile=lambda: {"metrics": [Extremes(), "mae"]}),
    "a metric with a vector": Case(
        CLASSIFIER,
        lambda: {"loss": "categorical_crossentropy", "metrics": [keras.metrics.F1Score()]},
        {"y": np.eye(3, dtype="float32")[CLASSES], "class_weight": {2: 3.0}},
    ),
    "metrics by output": Case(
        LIST,
        {"metrics": {"z": ["mae"], "b": ["mae", "mse"]}, "weighted_metrics": [["mae"], ["mae"]]},
        {"y": [A, B], "sample_weight": [WA, WB]},
    ),
    "a layer's metric": Case(stack(dense(3), Counting, dense()), {"metrics": ["mae"]}),
    # Weights and masks
    "a column of weights": classify(sample_weight=WA[:, None]),
    "whole numbers as weights": classify(sample_weight=CLASSES),
    "weights of zero": classify(sample_weight=np.zeros(20)),
    "flat labels": Case(fit={"y": A[:, 0], "sample_weight": WA}),
    "a mask": dataclasses.replace(classify(x=TOKENS, y=TAGS), network=tagger),
    "a mask and weights by step": dataclasses.replace(
        classify(x=TOKENS, y=TAGS, sample_weight=STEP_WEIGHTS), network=tagger
    ),
    "a mask on two outputs": Case(
        two_taggers,
        {"loss": [CROSSENTROPY] * 2, "metrics": [["accuracy"], ["accuracy"]]},
        {"x": TOKENS, "y": [TAGS, TAGS[:, ::-1]], "sample_weight": [STEP_WEIGHTS] * 2},
    ),
    "an ignored class": Case(
        tagger,
        lambda: {"loss": keras.losses.SparseCategoricalCrossentropy(ignore_class=1)},
        {"x": TOKENS, "y": TAGS},
    ),
    # Losses of the layers
    "regularizers": Case(
        stack(dense(3, kernel_regularizer="l2", activity_regularizer="l1"), dense())
    ),
    "a frozen regularizer": Case(frozen(stack(dense(3, kernel_regularizer="l2"), dense()))),
    "a constraint": Case(stack(dense(kernel_constraint="non_neg"))),
    "add_loss": Case(stack(dense(3), Penalized, dense())),
    "add_loss twice": Case(Shared),
    "add_loss alone": Case(stack(dense(3), Penalized), {"loss": None}, {"y": None}),
    # Networks and inputs
    "unbuilt": Case(lambda: keras.Sequential([layers.Dense(3), layers.Dropout(0.5), dense()()])),
    "subclassed": Case(Subclassed),
    "subclassed, with a dict": Case(
        lambda: Subclassed(lambda z, b: {"z": z, "b": b}),
        {"loss": LOSS_BY_NAME, "metrics": {"z": ["mae"]}},
        {"y": BY_NAME, "sample_weight": WEIGHTS_BY_NAME},
    ),
    "subclassed, with a list": Case(
        lambda: Subclassed(lambda z, b: [z, b]), {"loss": [["mse"], ["mae"]]}, {"y": [A, B]}
    ),
    "a list of inputs": Case(two_inputs(lambda p, q: [p, q]), fit={"x": [X, B]}),
    "a tuple of inputs": Case(two_inputs(lambda p, q: (p, q)), fit={"x": (X, B)}),
    "a dict of inputs": Case(
        two_inputs(lambda p, q: {"p": p, "q": q}), fit={"x": {"q": B, "p": X}}
    ),
    "an optional input": Case(two_inputs(lambda p, q: [p, q], optional=True), fit={"x": [X, None]}),
    "float64": Case(fit={"x": X.astype("float64"), "y": A.astype("float64")}),
    "a DataFrame": Case(fit=lambda: {"x": frame(X), "y": frame(A)[0]}),
    # Datasets
    "PyDataset": dataset(lambda: Rows(X, A, WA)),
    "PyDataset with class_weight": dataset(
        lambda: Rows(X, CLASSES), CLASSIFIER, {"loss": CROSSENTROPY}, class_weight={1: 3.0}
    ),
    "generator": dataset(lambda: endless(X, A), steps_per_epoch=3, shuffle=False),
    "tf.data": dataset(
        lambda: tf_data(X, BY_NAME, WEIGHTS_BY_NAME), DICT, {"loss": LOSS_BY_NAME}, shuffle=False
    ),
    "DataLoader": dataset(lambda: loader(X, A), shuffle=False),
    "Batches": dataset(
        lambda: Batches(X, BY_NAME, WEIGHTS_BY_NAME, batch_size=8, seed=1), DICT, {"loss": "mae"}
    ),
    # The rest of `compile`
    "steps_per_execution": classify({"steps_per_execution": 2}, validation_split=0.2),
    "run_eagerly": classify({"run_eagerly": True}),
    "no jit": classify({"jit_compile": False}),
    "jit": classify(
        {"jit_compile": BACKEND != "torch"}
    ),  # PyTorch's needs a compiler, and minutes.
    "an optimizer's name": with_optimizer(lambda: "rmsprop"),
    "clipping": with_optimizer(lambda: keras.optimizers.Adam(0.1, clipnorm=0.1)),
    "averages": with_optimizer(lambda: keras.optimizers.SGD(use_ema=True, ema_momentum=0.5)),
    "a schedule": with_optimizer(
        lambda: keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 5))
    ),
    "a loss scale": with_optimizer(
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), dynamic_growth_steps=2)
    ),
    "auto_scale_loss": Case(policy="mixed_float16"),
    "no auto_scale_loss": Case(compile={"auto_scale_loss": False}, policy="mixed_float16"),
    # The rest of `fit`
    "no shuffle": classify(shuffle=False),
    "shuffled batches": classify(shuffle="batch"),
    "the default batch size": classify(batch_size=None),
    "steps_per_epoch": classify(batch_size=None, steps_per_epoch=2),
    "initial_epoch": classify(initial_epoch=2, epochs=3),
    "validation_data": classify(validation_data=(X, CLASSES, WB), validation_batch_size=6),
    "validation_steps": classify(validation_data=(X, CLASSES), validation_steps=1),
    "validation_freq": classify(validation_split=0.2, validation_freq=2, sample_weight=WA),
    "a validation loader": Case(fit=lambda: {"validation_data": loader(X, A)}),
    "a validation generator": Case(
        fit=lambda: {"validation_data": endless(X, A), "validation_steps": 3}
    ),
    "dropout beside a validation loader": Case(
        CLASSIFIER,
        {"loss": CROSSENTROPY},
        lambda: {
            "x": loader(X, CLASSES),
            "y": None,
            "batch_size": None,
            "shuffle": False,
            "validation_data": loader(X, CLASSES),
        },
    ),
    "callbacks": Case(
        compile={"metrics": ["mae"]},
        fit=lambda: {
            "epochs": 4,
            "validation_split": 0.2,
            "callbacks": [
                keras.callbacks.ReduceLROnPlateau(patience=0, min_delta=9),
                keras.callbacks.EarlyStopping("val_mae", 9, 2, restore_best_weights=True),
            ],
        },
    ),
}


def made(arguments):
    return arguments() if callable(arguments) else arguments


def run(case, wrap):
    """Returns all that the script can see, in order."""
    keras.utils.set_random_seed(0)
    network = case.network()
    model, batches = wrap(network), []
    optimizer = keras.optimizers.SGD(0.05, momentum=0.5)
    model.compile(**{"optimizer": optimizer, "loss": "mse", **made(case.compile)})

    def arguments():
        return {"x": X, "y": A, "batch_size": 8, "verbose": 0, **made(case.fit)}

    def shown(logs):
        return {n: v for n, v in logs.items() if n.removeprefix("val_") not in case.more_logs}

    fit = {"epochs": 2, **arguments()}
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: batches.append((batch, shown(logs)))
    )
    history = model.fit(**{**fit, "callbacks": [*fit.get("callbacks", ()), watch]})
    seen = {"epochs": history.epoch, "history": shown(history.history), "batches": batches}
    seen["weights"] = network.get_weights()
    seen["optimizer"] = [each.numpy() for each in model.optimizer.variables]

    def evaluate(**more):
        names = ("x", "y", "sample_weight", "batch_size", "verbose")
        given = {name: value for name, value in arguments().items() if name in names}
        return model.evaluate(**given, steps=fit.get("steps_per_epoch"), **more)

    seen["evaluation"] = shown(evaluate(return_dict=True))
    seen["as a list"] = None if case.more_logs else evaluate()
    return seen


def leaves(seen):
    paths = keras.tree.flatten_with_path(seen)
    return {path: ops.convert_to_numpy(leaf) for path, leaf in paths if leaf is not None}


@pytest.mark.slow
@pytest.mark.later_cases()
@pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=name) for name, case in USUAL.items()]
    + [
        pytest.param(case, id=name, marks=[pytest.mark.slow, pytest.mark.exhaustive])
        for name, case in RARE.items()
    ],
)
def test_it_equals_stock_keras(case):
    keras.config.set_dtype_policy(case.policy)
    try:
        stock, ours = (leaves(run(case, wrap)) for wrap in (lambda network: network, Supervised))
    finally:
        keras.config.set_dtype_policy("float32")
    assert ours.keys() == stock.keys()
    for path, expected in stock.items():
        np.testing.assert_allclose(ours[path], expected, rtol=1e-5, atol=1e-6, err_msg=str(path))
