"""The table of comparisons. The same code runs on tensorflow-addons and on `kerasx.addons`."""

import dataclasses
import functools

import numpy as np

CASES = {}
ROWS, WIDTH = 12, 4


@dataclasses.dataclass
class Kit:
    """What differs between the two."""

    tfa: object
    keras: object
    optimizers: object
    tensor: object
    variable: object
    with_gradients: object


class Data:
    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.classes = rng.permutation(np.arange(ROWS) % WIDTH)
        self.one_hot = np.eye(WIDTH, dtype="float32")[self.classes]
        self.multi_hot = np.maximum(self.one_hot, rng.random((ROWS, WIDTH)) < 0.3)
        self.logits, self.reals = self.normal(ROWS, WIDTH) + self.one_hot, self.normal(ROWS, WIDTH)
        self.near_reals = self.reals + self.normal(ROWS, WIDTH) / 2
        self.chances = 1 / (1 + np.exp(-self.logits))
        self.softmax = np.exp(self.logits) / np.exp(self.logits).sum(axis=1, keepdims=True)
        self.binary, self.chance = self.multi_hot[:, :1], self.chances[:, :1]
        self.guesses, self.decided = self.logits.argmax(axis=1), np.round(self.chances)
        self.ratings = np.clip(self.classes[:, None] + self.reals[:, :1], -0.4, 3.4).astype(
            "float32"
        )
        self.similarities, self.weights = self.normal(ROWS, ROWS), np.abs(self.normal(ROWS)) + 0.1
        self.boxes, self.other_boxes = (
            self.normal(ROWS, 4) + np.float32([0, 0, 2, 2]) for _ in "ab"
        )
        self.column_weights = self.weights[:, None]

    def normal(self, *shape):
        return self.rng.normal(size=shape).astype("float32")


def run(name, kit, seed):
    return CASES[name](kit, Data(seed))


def add(check, name, *arguments, **settings):
    label = " ".join([name, *map(str, arguments), *(f"{n}={v}" for n, v in settings.items())])
    CASES[label] = functools.partial(check, name, arguments, settings)


def loss(name, arguments, settings, kit, data):
    labels, predictions, *weights = (getattr(data, each) for each in arguments)
    function = getattr(kit.tfa.losses, name)
    function = (
        function(**settings) if name[0].isupper() else functools.partial(function, **settings)
    )
    labels, weights = kit.tensor(labels), list(map(kit.tensor, weights))
    return kit.with_gradients(lambda each: function(labels, each, *weights), predictions)


add(loss, "SigmoidFocalCrossEntropy", "multi_hot", "chances")
add(loss, "SigmoidFocalCrossEntropy", "one_hot", "chances", "weights", alpha=0.0, gamma=0.5)
add(loss, "SigmoidFocalCrossEntropy", "multi_hot", "logits", from_logits=True, reduction="auto")
add(loss, "sigmoid_focal_crossentropy", "binary", "chance", alpha=0.6, gamma=0.0)
add(loss, "ContrastiveLoss", "binary", "chance", "weights", margin=0.7)
add(loss, "ContrastiveLoss", "binary", "chance", reduction="sum")
add(loss, "contrastive_loss", "binary", "chance")
add(loss, "NpairsLoss", "classes", "similarities")
add(loss, "npairs_loss", "guesses", "similarities")
add(loss, "NpairsMultilabelLoss", "multi_hot", "similarities")
add(loss, "npairs_multilabel_loss", "one_hot", "similarities")
add(loss, "LiftedStructLoss", "classes", "reals", margin=0.6)
add(loss, "lifted_struct_loss", "guesses", "logits")
add(loss, "GIoULoss", "boxes", "other_boxes", "weights")
add(loss, "giou_loss", "boxes", "other_boxes", mode="iou")
add(loss, "PinballLoss", "reals", "logits", "weights", tau=0.2)
add(loss, "pinball_loss", "chance", "logits", tau=[0.1, 0.3, 0.6, 0.9])
add(loss, "WeightedKappaLoss", "one_hot", "softmax", num_classes=WIDTH)
add(loss, "WeightedKappaLoss", "one_hot", "softmax", num_classes=4, weightage="linear")


def metric(name, arguments, settings, kit, data):
    made, results = getattr(kit.tfa.metrics, name)(**settings), []
    for rows in (slice(0, 6), slice(6, ROWS)):
        made.update_state(*(kit.tensor(getattr(data, each)[rows]) for each in arguments))
        results.append(made.result())
    return results


for weightage in (None, "linear", "quadratic"):
    add(metric, "CohenKappa", "one_hot", "softmax", "weights", num_classes=4, weightage=weightage)
add(metric, "CohenKappa", "binary", "chance", num_classes=2)
add(metric, "CohenKappa", "classes", "guesses", num_classes=4, sparse_labels=True)
add(metric, "CohenKappa", "classes", "ratings", num_classes=4, sparse_labels=True, regression=True)
add(metric, "MatthewsCorrelationCoefficient", "one_hot", "softmax", "weights", num_classes=4)
for average in (None, "micro", "macro", "weighted"):
    add(metric, "F1Score", "one_hot", "softmax", num_classes=4, average=average)
    both = {"num_classes": 4, "average": average, "beta": 2.0, "threshold": 0.6}
    add(metric, "FBetaScore", "multi_hot", "chances", "weights", **both)
add(metric, "F1Score", "binary", "chance", num_classes=2, average="micro", threshold=0.5)
add(metric, "HammingLoss", "one_hot", "softmax", "weights", mode="multiclass")
add(metric, "HammingLoss", "multi_hot", "chances", mode="multilabel", threshold=0.7)
add(metric, "MultiLabelConfusionMatrix", "multi_hot", "decided", num_classes=4)
for multioutput in ("raw_values", "uniform_average", "variance_weighted"):
    add(metric, "RSquare", "reals", "near_reals", "column_weights", multioutput=multioutput)
add(metric, "RSquare", "weights", "classes", multioutput="raw_values")
add(metric, "RSquare", "reals", "near_reals", num_regressors=3)
add(metric, "PearsonsCorrelation", "softmax", "chances")
ranges = {"actual_min": -1.0, "preds_min": -2.0, "preds_max": 1.5, "actual_cutpoints": 7}
add(metric, "PearsonsCorrelation", "reals", "near_reals", **ranges)


def optimizer(name, arguments, settings, kit, data):
    """Twelve steps down a noisy bowl, so that each step's gradient depends on the last one."""
    schedule = kit.keras.optimizers.schedules.ExponentialDecay(0.1, 3, 0.7)
    settings = {n: schedule if value == "schedule" else value for n, value in settings.items()}
    inner = [getattr(kit.optimizers, each)(0.1) for each in arguments if each != "RectifiedAdam"]
    inner += [kit.tfa.optimizers.RectifiedAdam(0.1) for each in arguments if not inner]
    made = getattr(kit.tfa.optimizers, name)(*inner, **settings)
    variables = [kit.variable(data.normal(3), each) for each in ("kernel", "bias")]
    path = []
    for _ in range(12):
        gradients = [kit.tensor(each.numpy() + data.normal(3)) for each in variables]
        made.apply_gradients(list(zip(gradients, variables, strict=True)))
        path.append([each.numpy().copy() for each in variables])
    if hasattr(made, "assign_average_vars"):
        made.assign_average_vars(variables)
    return [np.array(path), np.array([each.numpy() for each in variables])]


fast, kernel_only = {"learning_rate": 0.1}, {"exclude_from_weight_decay": ["^bias:0$"]}
add(optimizer, "AdamW", weight_decay=0.05, **fast, **kernel_only)
add(optimizer, "AdamW", weight_decay="schedule", learning_rate="schedule", amsgrad=True)
add(optimizer, "AdamW", weight_decay=0.01, beta_1=0.5, clipnorm=0.5, decay=0.2, **fast)
add(optimizer, "SGDW", weight_decay=0.05, momentum=0.9, nesterov=True, **fast)
add(optimizer, "SGDW", weight_decay=0.05, global_clipnorm=1.0)
add(optimizer, "LAMB", weight_decay=0.1, **fast, **kernel_only)
add(optimizer, "LAMB", weight_decay=0.1, exclude_from_layer_adaptation=["kern"], lr=0.2)
add(optimizer, "RectifiedAdam", **fast)
add(optimizer, "RectifiedAdam", weight_decay="schedule", beta_2=0.9, amsgrad=True, **fast)
warm = {"total_steps": 10, "warmup_proportion": 0.3, "min_lr": 0.02}
add(optimizer, "RectifiedAdam", weight_decay=0.3, **warm, **fast)
add(optimizer, "AdaBelief", weight_decay=0.3, **warm, **fast)
add(optimizer, "AdaBelief", rectify=False, amsgrad=True, epsilon=1e-3, learning_rate="schedule")
add(optimizer, "Lookahead", "RectifiedAdam")
add(optimizer, "Lookahead", "Adam", sync_period=4, slow_step_size=0.3, clipvalue=0.5)
add(optimizer, "SWA", "SGD", start_averaging=2, average_period=3)
add(optimizer, "MovingAverage", "Adam", average_decay=0.8)
add(optimizer, "MovingAverage", "SGD", start_step=3, dynamic_decay=True)
add(optimizer, "MovingAverage", "SGD", num_updates=5)


def rate(name, arguments, settings, kit, data):
    if name == "CyclicalLearningRate":
        settings = {"scale_fn": lambda cycle: 1 / cycle}
    schedule = getattr(kit.tfa.optimizers, name)(0.1, 0.7, 3, **settings)
    return [np.array([float(schedule(step)) for step in range(16)])]


for kind in ("", "Triangular", "Triangular2"):
    add(rate, f"{kind}CyclicalLearningRate")
add(rate, "ExponentialCyclicalLearningRate", gamma=0.9)


def layer(name, arguments, settings, kit, data):
    shape, *inner = arguments
    wrapped = {
        "Dense": lambda: kit.keras.layers.Dense(3, "tanh"),
        "Conv1D": lambda: kit.keras.layers.Conv1D(3, 2, use_bias=False),
        "LSTM": lambda: kit.keras.layers.LSTM(3),
    }
    made = getattr(kit.tfa.layers, name)(*(wrapped[each]() for each in inner), **settings)
    x, keywords = data.normal(*shape), {}
    if name == "CRF":
        keywords = {"mask": kit.tensor(np.arange(shape[1]) < np.array([[5], [3], [1]]))}

    def call(inputs):
        outputs = made(
            [inputs, inputs * inputs] if name == "StochasticDepth" else inputs, **keywords
        )
        return outputs if name == "CRF" else [outputs]

    if inner:
        made.build(shape)
        # What follows the flag of initialization is addons' copy of the inner layer.
        own = {tuple(each.shape): data.normal(*each.shape) for each in made.trainable_weights[1:]}
        for each in made.trainable_weights[1:] + made.non_trainable_weights[1:]:
            each.assign(own[tuple(each.shape)])
        call(kit.tensor(data.normal(*shape)))
    else:
        call(kit.tensor(x))
        for each in made.trainable_weights:
            each.assign(data.normal(*each.shape))
    outputs = call(kit.tensor(x))
    main = 1 if name == "CRF" else 0
    probe = kit.tensor(data.normal(*outputs[main].shape))
    return [*outputs, *kit.with_gradients(lambda inputs: call(inputs)[main] * probe, x)]


add(layer, "InstanceNormalization", (2, 3, 3, 4))
add(layer, "InstanceNormalization", (2, 3, 3, 4), axis=1, scale=False, epsilon=0.1)
add(layer, "GroupNormalization", (2, 3, 3, 4), groups=2)
add(layer, "GroupNormalization", (2, 6, 3), groups=3, axis=1, center=False)
add(layer, "GELU", (3, 4))
add(layer, "GELU", (3, 4), approximate=False)
add(layer, "StochasticDepth", (3, 4), survival_probability=0.7)
add(layer, "CRF", (3, 5, 4), units=3)
add(layer, "CRF", (3, 5, 4), units=4, use_kernel=False, use_boundary=False)
add(layer, "WeightNormalization", (3, 5, 4), "Dense")
add(layer, "WeightNormalization", (3, 5, 4), "Conv1D")
add(layer, "WeightNormalization", (3, 5, 4), "Dense", data_init=False)
add(layer, "WeightNormalization", (3, 5, 4), "LSTM", data_init=False)


def activation(name, arguments, settings, kit, data):
    function = functools.partial(getattr(kit.tfa.activations, name), **settings)
    return kit.with_gradients(function, 3 * data.reals)


add(activation, "gelu")
add(activation, "mish")


def field(name, arguments, settings, kit, data):
    steps, scale = settings.get("steps", 5), settings.get("scale", 1)
    given = {
        "tags": kit.tensor(data.rng.integers(0, 4, (3, steps))),
        "lengths": kit.tensor(np.minimum([5, 3, 1], steps)),
        "allowed": kit.tensor((data.rng.random((3, steps, 4)) < 0.5) | (np.arange(4) == 2)),
    }
    potentials, transitions = data.normal(3, steps, 4), data.normal(4, 4) * scale

    def call(potentials, transitions):
        known = {**given, "potentials": potentials, "transitions": transitions}
        return getattr(kit.tfa.text, name)(*(known[each] for each in arguments))

    def score(potentials, transitions):
        found = call(potentials, transitions)
        found = found[1] if "decode" in name else found[0] if "likelihood" in name else found
        return found + 0 * potentials[0, 0, 0] * transitions[0, 0]

    tags = call(kit.tensor(potentials), kit.tensor(transitions))[:1] if "decode" in name else []
    return [*tags, *kit.with_gradients(score, potentials, transitions)]


for variant in ({}, {"steps": 1}, {"scale": 20}):
    add(field, "crf_log_likelihood", "potentials", "tags", "lengths", "transitions", **variant)
    add(field, "crf_decode", "potentials", "transitions", "lengths", **variant)
add(field, "crf_constrained_decode", "potentials", "allowed", "transitions", "lengths")
add(field, "crf_multitag_sequence_score", "potentials", "allowed", "lengths", "transitions")
add(field, "crf_log_norm", "potentials", "lengths", "transitions")
add(field, "crf_sequence_score", "potentials", "tags", "lengths", "transitions")
add(field, "crf_unary_score", "tags", "lengths", "potentials")
add(field, "crf_binary_score", "tags", "lengths", "transitions")


def saved_data():
    data = Data(0)
    return data.normal(WIDTH, 5, 4), data.one_hot[:WIDTH]


def saved_models(kit):
    """Compiled models, which the fixture has as `.h5` files after one step."""
    tfa, keras = kit.tfa, kit.keras
    layers, x, y = keras.layers, *saved_data()
    inputs = keras.Input(x.shape[1:])
    hidden = tfa.layers.WeightNormalization(layers.Conv1D(4, 1, activation=tfa.activations.mish))(
        inputs
    )
    hidden = tfa.layers.StochasticDepth(1.0)([inputs, tfa.layers.GroupNormalization(2)(hidden)])
    hidden = tfa.layers.GELU()(tfa.layers.InstanceNormalization()(hidden))
    hidden = tfa.layers.WeightNormalization(layers.Dense(3), data_init=False)(hidden)
    hidden = layers.Flatten()(hidden)
    model = keras.Model(inputs, layers.Dense(WIDTH, "sigmoid")(hidden))
    ranger = tfa.optimizers.Lookahead(tfa.optimizers.RectifiedAdam(0.01), sync_period=2)
    metrics = [tfa.metrics.F1Score(WIDTH, "macro"), tfa.metrics.CohenKappa(WIDTH)]
    model.compile(ranger, tfa.losses.SigmoidFocalCrossEntropy(), metrics)
    yield "layers", (model, x, y)

    _, potentials, _, chain = tfa.layers.CRF(WIDTH)(inputs)
    model = keras.Model(inputs, layers.Add()([layers.GlobalAveragePooling1D()(potentials), chain]))
    cycle = tfa.optimizers.TriangularCyclicalLearningRate(0.01, 0.1, 2)
    model.compile(
        tfa.optimizers.AdamW(0.01, cycle), tfa.losses.PinballLoss(0.3), [tfa.metrics.RSquare()]
    )
    yield "field", (model, x, y)
