"""Time and memory of `retrieval_scores` on 50,000 embeddings, beside their distance matrix."""

import functools
import tracemalloc

import numpy as np
from measure import seconds

import kerasx

if __name__ == "__main__":
    rng, rows = np.random.default_rng(0), 50_000
    embeddings = rng.normal(size=(rows, 128)).astype("float32")
    tracemalloc.start()
    labels = np.arange(rows) % 500
    took = seconds(
        functools.partial(kerasx.metrics.retrieval_scores, embeddings, labels, k=(1, 10))
    )
    peak = tracemalloc.get_traced_memory()[1]
    print(f"{took:.0f} s, +{peak / 2**20:.0f} MB: {peak / (4 * rows**2):.3f}x the whole matrix")
