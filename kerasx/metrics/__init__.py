"""Scores for embeddings."""

from kerasx.metrics.retrieval import retrieval_scores

__all__ = ["retrieval_scores"]
