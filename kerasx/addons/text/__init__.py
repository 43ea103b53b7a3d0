"""The conditional random fields of tensorflow-addons."""

from kerasx.addons import _successors
from kerasx.addons.text.crf import (
    crf_binary_score,
    crf_constrained_decode,
    crf_decode,
    crf_filtered_inputs,
    crf_log_likelihood,
    crf_log_norm,
    crf_multitag_sequence_score,
    crf_sequence_score,
    crf_unary_score,
    viterbi_decode,
)
from kerasx.addons.text.crf_wrapper import CRFModelWrapper

__all__ = [
    "CRFModelWrapper",
    "crf_binary_score",
    "crf_constrained_decode",
    "crf_decode",
    "crf_filtered_inputs",
    "crf_log_likelihood",
    "crf_log_norm",
    "crf_multitag_sequence_score",
    "crf_sequence_score",
    "crf_unary_score",
    "viterbi_decode",
]

__getattr__ = _successors.explainer(__name__)
