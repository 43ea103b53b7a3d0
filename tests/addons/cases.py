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


def extended(name, arguments, settings, kit, data):
    kind = kit.tfa.optimizers.extend_with_decoupled_weight_decay(getattr(kit.optimizers, name))
    made, path = kind(0.05, learning_rate=0.1), []
    variables = [kit.variable(data.normal(3), each) for each in ("kernel", "bias")]
    for step in range(4):
        gradients = [kit.tensor(each.numpy() + data.normal(3)) for each in variables]
        pairs = list(zip(gradients, variables, strict=True))
        made.apply_gradients(pairs, decay_var_list=variables[:1] if step == 2 else None)
        path.append([each.numpy().copy() for each in variables])
    return [np.array(path)]


add(extended, "Adamax")


def fitted(name, arguments, settings, kit, data):
    """A small model's weights after `fit`. Its name would match the regex, and must not."""
    layers, tfa = kit.keras.layers, kit.tfa
    body = [layers.Embedding(30, 3), layers.LayerNormalization(), layers.Flatten()]
    stack = [kit.keras.Input((2,)), *body, layers.Dense(3), layers.Dense(4)]
    model = kit.keras.Sequential(stack, name="normal_or_not")
    model.set_weights([data.normal(*each.shape) for each in model.get_weights()])
    pairs = [(kit.optimizers.SGD(0.1, 0.5), model.layers[-1]), (tfa.optimizers.LazyAdam(0.1), body)]
    given = {"MultiOptimizer": [pairs], "LazyAdam": [0.1], "LAMB": [0.1]}[name]
    model.compile(getattr(tfa.optimizers, name)(*given, **settings), "mse")
    words = data.rng.integers(0, 30, (ROWS, 2))
    model.fit(words, data.reals, batch_size=4, epochs=2, shuffle=False, verbose=0)
    return model.get_weights()


add(fitted, "LazyAdam", decay=0.1)
add(fitted, "MultiOptimizer")
add(fitted, "LAMB", weight_decay=0.3, exclude_from_weight_decay=["norm", "embed"])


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
add(layer, "Sparsemax", (3, 4, 2), axis=1)
for kind in ("Average", "Max"):
    add(layer, f"Adaptive{kind}Pooling1D", (2, 6, 2), output_size=3)
    add(layer, f"Adaptive{kind}Pooling2D", (2, 4, 6, 2), output_size=(2, 3))
    first = {"output_size": 2, "data_format": "channels_first"}
    add(layer, f"Adaptive{kind}Pooling3D", (1, 2, 2, 4, 6), **first)


def attention(name, arguments, settings, kit, data):
    made, (count, *mask_shape) = getattr(kit.tfa.layers, name)(3, 2, **settings), arguments
    query, *others = [data.normal(2, 3, 4), data.normal(2, 5, 3), data.normal(2, 5, 2)][:count]
    mask = data.rng.random((*mask_shape, 3, 5)) < 0.5
    keywords = {"mask": kit.tensor(mask | (np.arange(5) == 1))} if mask_shape else {}

    def call(query):
        return made([query, *map(kit.tensor, others)], **keywords)

    call(kit.tensor(query))
    made.set_weights([data.normal(*each.shape) / 2 for each in made.get_weights()])
    return call(kit.tensor(query)) if made.return_attn_coef else kit.with_gradients(call, query)


add(attention, "MultiHeadAttention", 2)
add(attention, "MultiHeadAttention", 3, 2, output_size=5, use_projection_bias=False)
add(attention, "MultiHeadAttention", 3, 2, 2, return_attn_coef=True)


def spectral(name, arguments, settings, kit, data):
    made = getattr(kit.tfa.layers, name)(getattr(kit.keras.layers, arguments[0])(3, 2), **settings)
    x = kit.tensor(data.classes[None] % 3 if "Embedding" in arguments else data.normal(2, 5, 4))
    made(x)
    made.w.assign(data.normal(*made.w.shape))
    made.u.assign(data.normal(*made.u.shape))
    return [*(made(x, training=each) for each in (False, True, True, False)), made.w, made.u]


add(spectral, "SpectralNormalization", "Conv1D")
add(spectral, "SpectralNormalization", "Embedding", power_iterations=3)


def activation(name, arguments, settings, kit, data):
    function = functools.partial(getattr(kit.tfa.activations, name), **settings)
    return kit.with_gradients(function, 3 * data.reals)


add(activation, "gelu")
add(activation, "mish")
add(activation, "hardshrink", lower=-1.0)
add(activation, "softshrink", upper=2.0)
add(activation, "tanhshrink")
add(activation, "sparsemax", axis=0)


def image(name, arguments, settings, kit, data):
    """An argument is a shape, for images from 0 to 4 or points among them, or else a value."""
    settings, function = dict(settings), getattr(kit.tfa.image, name)
    dtype, has_gradient = settings.pop("dtype", "float32"), settings.pop("gradient", True)
    shapes = [each for each in arguments if isinstance(each, tuple)]
    arrays = [np.float32(data.rng.uniform(-1, 6, each)) for each in shapes]
    top = 4 if has_gradient and dtype == "float32" else 256
    arrays[0] = data.rng.uniform(0, top, shapes[0]).astype(dtype)

    def call(*tensors):
        return function(*tensors, *arguments[len(shapes) :], **settings)

    value = call(*map(kit.tensor, arrays))
    is_same_dtype = kit.tensor(float(dtype in str(value.dtype)))
    if top == 256:
        return [value, is_same_dtype]
    probe = kit.tensor(data.normal(*value.shape))
    return [is_same_dtype, *kit.with_gradients(lambda *each: call(*each) * probe, *arrays)]


BATCH, COLOUR, GRAY, BYTES = (2, 5, 6, 2), (5, 6, 3), (5, 6), {"dtype": "uint8"}
for mode in ("constant", "reflect", "wrap", "nearest"):
    far = [1.9, 0.83, -7.1, -0.61, 2.3, 3.3, 0.011, -0.02]
    add(image, "transform", BATCH, far, "nearest", mode, fill_value=1.5)
    add(image, "transform", GRAY, far, "BILINEAR", mode, [7, 4], fill_value=1.5)
add(image, "rotate", BATCH, [0.3, -2.0])
add(image, "rotate", COLOUR, 0.7, "bilinear", **BYTES)
add(image, "translate", BATCH, [[1.5, -0.5], [-2.5, 1.0]])
add(image, "translate", COLOUR, [0.3, -1.2], "bilinear", "reflect")
add(image, "translate_xy", COLOUR, [2, -1], [9, 8, 7], **BYTES)
add(image, "shear_x", COLOUR, 0.4, [9, 8, 7], **BYTES)
add(image, "shear_y", COLOUR, -0.7, 128, **BYTES)
add(image, "gaussian_filter2d", BATCH)
add(image, "gaussian_filter2d", GRAY, [4, 3], [0.7, 2.0], "CONSTANT", 2)
add(image, "gaussian_filter2d", COLOUR, 5, 1.5, "SYMMETRIC", **BYTES)
add(image, "mean_filter2d", BATCH)
add(image, "mean_filter2d", COLOUR, [2, 5], "SYMMETRIC")
add(image, "median_filter2d", BATCH)
add(image, "median_filter2d", GRAY, [2, 3], "CONSTANT", 1)
add(image, "median_filter2d", COLOUR, 5, **BYTES)
add(image, "median_filter2d", (6, 7), [9, 11], "SYMMETRIC", **BYTES)
add(image, "dense_image_warp", BATCH, (2, 5, 6, 2))
add(image, "interpolate_bilinear", BATCH, (2, 9, 2))
add(image, "interpolate_bilinear", BATCH, (2, 9, 2), "xy")
add(image, "resampler", BATCH, (2, 3, 4, 2))
add(image, "cutout", BATCH, [2, 4], [[0, 1], [3, 5]], 7.0)
add(image, "cutout", BATCH, 2, **BYTES)
add(image, "equalize", (2, 20, 30, 2), **BYTES)
add(image, "equalize", (30, 20), gradient=False)
add(image, "sharpness", COLOUR, 1.7, **BYTES)
add(image, "sharpness", BATCH, 0.3, gradient=False)


def of_values(name, arguments, settings, kit, data):
    function = getattr(kit.tfa.image, name, None) or getattr(kit.tfa.image.transform_ops, name)
    return [function(*(kit.tensor(np.float32(n)) if np.ndim(n) else n for n in arguments))]


add(of_values, "blend", [[0, 100, 255]], [[201, 200, 3]], 0.3)
add(of_values, "blend", [[0, 100, 255]], [[201, 200, 3]], 1.6)
add(of_values, "angles_to_projective_transforms", [0.3, -1], 5.0, 8.0)
add(of_values, "translations_to_projective_transforms", [[3, -1], [0, 2]])
add(of_values, "flat_transforms_to_matrices", far)
add(of_values, "matrices_to_flat_transforms", [[1, 2, 3], [4, 5, 6], [7, 8, 2]])
CASES["compose_transforms"] = lambda kit, data: [
    kit.tfa.image.compose_transforms([kit.tensor(np.float32(n)) for n in (far, far[::-1])])
]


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
