import array
import collections
import json
import random
from pathlib import Path

import keras
import numpy as np
import pytest
import safetensors.numpy

from kerasx.checkpoints._storage import _codec

LEAVES = [
    *(None, True, 2**80, -0.0, 0.1, float("inf"), float("nan"), "007", "é\n\ud800", b"\xff\x00"),
    *(np.float32(0.1), np.int8(3), np.bool_(True), Path("a b"), {1, 2}, array.array("d", [0.1])),
    *(
        np.zeros((0, 2)),
        np.arange(6).reshape(2, 3),
        np.array(1.5, "float16"),
        np.array(["a", "bc"]),
    ),
    collections.deque([1], maxlen=3),
]


def random_tree(rng, depth=3):
    if not depth or rng.random() < 0.3:
        return rng.choice(LEAVES)
    items = [random_tree(rng, depth - 1) for _ in range(rng.randrange(4))]
    keys = rng.sample(["a", "$", "1", 1, (1, 2), None], len(items))
    return rng.choice([items, tuple(items), dict(zip(keys, items, strict=True))])


@pytest.mark.parametrize("inline", [False, True])
def test_values_come_back_as_they_were(inline):
    rng = random.Random(0)
    for _ in range(300):
        tree, arrays = random_tree(rng), None if inline else {}
        text = json.dumps(_codec.encode(tree, "tree", arrays), allow_nan=False)
        arrays = safetensors.numpy.load(safetensors.numpy.save(arrays)) if arrays else arrays
        assert repr(_codec.decode(json.loads(text), arrays)) == repr(tree)


def test_a_tensor_comes_back_as_a_tensor():
    arrays = {}
    node = _codec.encode(keras.ops.cast(keras.ops.arange(3), "bfloat16"), "tensor", arrays)
    safetensors.numpy.save_file(arrays, "file")
    tensor = _codec.decode(node, safetensors.numpy.load_file("file"))
    assert keras.backend.standardize_dtype(tensor.dtype) == "bfloat16"
    assert keras.ops.convert_to_numpy(tensor).tolist() == [0, 1, 2]
