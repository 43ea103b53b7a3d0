"""`retrieval_scores` on 50,000 embeddings, beside the matrix products that it can't do without."""

import tracemalloc

import numpy as np
from measure import seconds

import kerasx

ROWS = 50_000


def products(points: np.ndarray) -> None:
    room = np.empty((500, ROWS))
    for chunk in np.split(points, ROWS // len(room)):
        np.matmul(chunk, points.T, out=room)


if __name__ == "__main__":
    embeddings = np.random.default_rng(0).normal(size=(ROWS, 128)).astype("float32")
    labels, score = np.arange(ROWS) % 500, kerasx.metrics.retrieval_scores
    peer = seconds(lambda: products(embeddings.astype("float64")))
    tracemalloc.start()
    took = seconds(lambda: score(embeddings, labels, k=(1, 10)))
    peak = tracemalloc.get_traced_memory()[1]
    print(f"{took:.1f} s, +{peak / 2**20:.0f} MB; its products {peer:.1f} s: {took / peer:.2f}x")
