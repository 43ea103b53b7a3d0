"""What a save does with an accelerator's variables, with the CPU standing in for it."""

import types

import keras
import numpy as np
import pytest

from kerasx._model import _arrays, _devices, _generators
from kerasx._storage._copies import Copies
from tests.support import At, Crash, classifier, only_on, outcome, train


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(_devices, "is_on_host", lambda tensor: False)


@pytest.mark.slow
def test_a_run_resumes_and_the_fetched_arrays_are_its_only_copy(accelerator, monkeypatch):
    def take(copies, arrays, *arguments, **keywords):
        plain_take(copies, arrays, *arguments, **keywords)
        kernel = "model/Dense/kernel"
        are_shared.append(np.shares_memory(copies.arrays[kernel], arrays[kernel]))

    are_shared, plain_take = [], Copies.take
    monkeypatch.setattr(Copies, "take", take)
    with pytest.raises(Crash):
        train(classifier(), after=[At(batch=8)], saving={"save_freq": 3})
    train(resumed := classifier(), saving={"save_freq": 3})
    train(whole := classifier(), "whole")
    assert outcome(resumed) == outcome(whole) and are_shared and all(are_shared)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8", "bool"])
def test_values_keep_their_dtype(accelerator, dtype):
    values = np.arange(6).reshape(2, 3).astype(dtype)
    variable = keras.Variable(values, dtype=dtype, trainable=False)
    on_device = _devices.view(variable)
    [fetched] = _devices.fetch({"key": on_device}).values()
    for found in (fetched, _arrays.view(variable)):
        assert (found.dtype, found.tobytes()) == (values.dtype, values.tobytes())
    assert (on_device.shape, on_device.nbytes) == (values.shape, values.nbytes)
    variable.assign(_arrays.for_assignment(values[::-1].copy()))
    assert fetched.tobytes() == values.tobytes() != _arrays.view(variable).tobytes()


@only_on("torch")
def test_bfloat16_is_viewed_in_place():
    variable = keras.Variable(np.ones(4), dtype="bfloat16")
    assert _arrays.view(variable).ctypes.data == variable.value.data_ptr()


@only_on("torch")
@pytest.mark.parametrize("size", [3, 5_000_000])
def test_a_device_s_checksum_sees_a_change_and_a_swap(size):
    import torch

    tensors = [torch.zeros(size, dtype=torch.int8) for _ in range(4)]
    tensors[2][-1] = tensors[3][0] = 1
    first, same, *others = (_devices.OnDevice(each).checksum() for each in tensors)
    assert first == same and len({first, *others}) == 3


@only_on("torch")
@pytest.mark.parametrize("name", ["mps", "xpu"])
def test_the_generators_of_apple_s_and_intel_s_gpus_are_saved(name, monkeypatch):
    import torch

    generator = torch.Generator()
    stand_in = types.SimpleNamespace(
        device_count=lambda: 1,
        is_initialized=lambda: True,
        get_rng_state=lambda device: generator.get_state(),
        set_rng_state=lambda state, device: generator.set_state(state),
    )
    monkeypatch.setattr(torch, name, stand_in)
    state, first = _generators.capture(), torch.rand(3, generator=generator)
    _generators.restore(state)
    assert torch.equal(torch.rand(3, generator=generator), first)
