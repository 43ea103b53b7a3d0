"""What to use for the names of tensorflow-addons that kerasx doesn't have."""

from collections.abc import Callable
from typing import NoReturn

_INNER_STEP = "`crf_decode` and `crf_log_norm`, which return the result and not the steps to it"

# This table gives, for each module, each name's successor and how the successor differs.
SUCCESSORS = {
    "": {
        "register_all": "`import kerasx.addons`, which registers its classes by itself",
        "__version__": "`kerasx.__version__`; the numbers are those of addons 0.23",
    },
    "metrics": {
        "MeanMetricWrapper": "`keras.metrics.MeanMetricWrapper`, whose function must be written "
        "for the backend in use",
    },
    "optimizers": {
        "KerasLegacyOptimizer": "`keras.optimizers.Optimizer`, whose subclasses write `build` and "
        "`update_step` in place of the `_resource_apply` methods",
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
    "image": "adjust_hsv_in_yiq connected_components euclidean_dist_transform interpolate_spline "
    "random_hsv_in_yiq sparse_image_warp",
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
        if name in SUCCESSORS.get(part, ()):
            message += f". Its successor is {SUCCESSORS[part][name]}."
        elif name in ENDED.get(part, "").split():
            message += ". There is no successor to it, in Keras or in kerasx."
        raise AttributeError(message)

    return explain
