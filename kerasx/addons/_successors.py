"""What to use for the names of tensorflow-addons that kerasx doesn't have."""

from collections.abc import Callable
from typing import NoReturn

_POOLING = (
    "`keras.layers.{}`, of Keras 3.13 and later, which also takes sizes that `output_size` doesn't "
    "divide"
)
_INNER_STEP = "`crf_decode` and `crf_log_norm`, which return the result and not the steps to it"
_DECAY = (
    "`weight_decay=` of any Keras optimizer, which multiplies it by the learning rate: divide "
    "addons' value by that"
)

# This table gives, for each module, each name's successor and how the successor differs.
SUCCESSORS = {
    "": {
        "image": "`keras.ops.image` and Keras's augmentation layers, whose arguments differ: "
        "`affine_transform` for `transform`, `rotate`, `translate` and the shears, "
        "`map_coordinates` for the warps and `resampler`, `gaussian_blur` for `gaussian_filter2d`, "
        "and the layers `Equalization`, `RandomErasing` and `RandomSharpness`. The rest has none",
        "register_all": "`import kerasx.addons`, which registers its classes by itself",
        "__version__": "`kerasx.__version__`; the numbers are those of addons 0.23",
    },
    "activations": {
        "hardshrink": "`keras.activations.hard_shrink`, which has one `threshold` for `lower` and "
        "`upper`",
        "softshrink": "`keras.activations.soft_shrink`, which has one `threshold` for `lower` and "
        "`upper`",
        "sparsemax": "`keras.activations.sparsemax`, which calls its first argument `x`",
        "tanhshrink": "`keras.activations.tanh_shrink`, which differs only in its name",
    },
    "callbacks": {},
    "layers": {
        **{
            name: _POOLING.format(name)
            for kind in ("Average", "Max")
            for name in (f"Adaptive{kind}Pooling{rank}D" for rank in (1, 2, 3))
        },
        "MultiHeadAttention": "`keras.layers.MultiHeadAttention`, which takes `(num_heads, "
        "key_dim)` and not `(head_size, num_heads)`, is called as `(query, value, key)` and not "
        "`([query, key, value])`, and has biases unless `use_bias=False`",
        "Sparsemax": '`keras.layers.Activation("sparsemax")`, which has no `axis`',
        "SpectralNormalization": "`keras.layers.SpectralNormalization`, which calls its vector "
        "`vector_u` and not `u`",
    },
    "losses": {},
    "metrics": {
        "MeanMetricWrapper": "`keras.metrics.MeanMetricWrapper`, whose function must be written "
        "for the backend in use",
    },
    "optimizers": {
        "DecoupledWeightDecayExtension": _DECAY,
        "extend_with_decoupled_weight_decay": _DECAY,
        "KerasLegacyOptimizer": "`keras.optimizers.Optimizer`, whose subclasses write `build` and "
        "`update_step` in place of the `_resource_apply` methods",
        "LazyAdam": "`keras.optimizers.Adam`, which also moves the rows that a batch doesn't touch",
        "MultiOptimizer": "`kerasx.scale_rates`, which gives layers rates of their own within one "
        "optimizer, or `keras.optimizers.MultiOptimizer`, which takes a map from variables and not "
        "a list of pairs",
    },
    "text": dict.fromkeys(
        ("CrfDecodeForwardRnnCell", "crf_decode_backward", "crf_decode_forward", "crf_forward"),
        _INNER_STEP,
    ),
}

# This table gives, for each module, the names that have no successor.
ENDED = {
    "": "options rnn seq2seq types",
    "activations": "lisht rrelu snake",
    "callbacks": "TQDMProgressBar",
    "layers": "CorrelationCost ESN EmbeddingBag FilterResponseNormalization MaxUnpooling2D "
    "MaxUnpooling2DV2 Maxout NoisyDense PoincareNormalize PolynomialCrossing Snake "
    "SpatialPyramidPooling2D TLU",
    "losses": "SparsemaxLoss sparsemax_loss",
    "metrics": "GeometricMean HarmonicMean KendallsTauB KendallsTauC SpearmansRank",
    "optimizers": "COCOB ConditionalGradient NovoGrad ProximalAdagrad Yogi",
    "text": "parse_time skip_gram_sample skip_gram_sample_with_text_vocab",
}


def explainer(module: str) -> Callable[[str], NoReturn]:
    """The `__getattr__` for one of this package's public modules."""
    part = module.removeprefix("kerasx.addons").lstrip(".")

    def explain(name: str) -> NoReturn:
        message = f"module {module!r} has no attribute {name!r}"
        if name in SUCCESSORS[part]:
            message += f". Its successor is {SUCCESSORS[part][name]}."
        elif name in ENDED[part].split():
            message += ". There is no successor to it, in Keras or in kerasx."
        raise AttributeError(message)

    return explain
