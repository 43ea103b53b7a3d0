"""Where the image functions run. `test_same_numbers.py` has their numbers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops
from scipy import ndimage

from kerasx.addons import image
from tests.addons.contract import JIT, assert_resumes, reloaded

IMAGES = np.random.default_rng(0).uniform(0, 255, (12, 8, 9, 3)).astype("float32")
FOR_ANY_RANK = [
    lambda x: image.rotate(x, 0.4),
    lambda x: image.translate(x, [1.25, -2], "bilinear", "reflect"),
    lambda x: image.shear_x(x, 0.3, 7),
    lambda x: image.gaussian_filter2d(x, (3, 4)),
    lambda x: image.mean_filter2d(x, 3, "SYMMETRIC"),
    lambda x: image.median_filter2d(x, 3, "CONSTANT", 5),
    lambda x: image.equalize(x, 16),
    lambda x: image.sharpness(x, 1.5),
    lambda x: image.blend(x, x * 0, 0.25),
]
FOR_BATCHES = [
    lambda x: image.cutout(x, 4, (3, 3)),
    lambda x: image.dense_image_warp(x, x[..., :2] / 100),
    lambda x: image.resampler(x, x[..., :2] / 30),
    lambda x: image.interpolate_bilinear(x, x[:, 0, :, :2] / 30),
]


def assert_same(found, functions, images):
    for each, function in zip(found, functions, strict=True):
        expected = ops.convert_to_numpy(function(images))
        assert np.asarray(each).dtype == expected.dtype
        np.testing.assert_allclose(each, expected, atol=2e-3)


@pytest.mark.later_cases("slow")
@pytest.mark.parametrize(
    ("images", "shape"),
    [
        (IMAGES, [None] * 4),
        (IMAGES[0].astype("uint8"), None),
        (IMAGES[0], [None, None, 3]),
        (IMAGES[0, ..., 0], None),
    ],
    ids=["batch", "decoded", "colour", "gray"],
)
def test_in_a_pipeline_with_unknown_shapes(images, shape):
    functions = FOR_ANY_RANK + FOR_BATCHES * (images.ndim == 4)
    spec = tf.TensorSpec(shape, images.dtype)
    dataset = tf.data.Dataset.from_generator(lambda: [images], output_signature=spec)
    [found] = dataset.map(lambda x: [each(x) for each in functions]).as_numpy_iterator()
    assert_same(found, functions, images)


def test_a_pipeline_gives_each_image_its_own_angle_and_rectangle():
    def change(x, n):
        return image.cutout(image.rotate(x, n[:, 0], "bilinear"), 2, tf.stack([n[:, 0]] * 2, 1))

    arrays = IMAGES[:8, :, :8].astype("uint8"), np.arange(8, dtype="float32")[:, None]
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})
    try:
        [found] = tf.data.Dataset.from_tensors(arrays).map(change)
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    np.testing.assert_allclose(np.float32(found), change(*map(tf.constant, arrays)), atol=1)


def test_a_model_may_have_unknown_sizes_and_constant_arrays():
    inputs, points = keras.Input((None, None, 3), 12), IMAGES[:, 0, :, :2] / 30
    blurred = keras.Model(inputs, image.median_filter2d(inputs))
    assert_same([blurred.predict_on_batch(IMAGES)], [image.median_filter2d], IMAGES)
    inputs = keras.Input(IMAGES.shape[1:], 12)
    read = reloaded(keras.Model(inputs, image.resampler(inputs, points)))
    assert_same([read.predict_on_batch(IMAGES)], [lambda x: image.resampler(x, points)], IMAGES)


@pytest.mark.slow
def test_in_a_compiled_model_and_from_its_file():
    functions, inputs = FOR_ANY_RANK + FOR_BATCHES, keras.Input(IMAGES.shape[1:])
    model = keras.Model(inputs, [each(inputs) for each in functions])
    model.compile(jit_compile=JIT)
    assert_same(model.predict_on_batch(IMAGES), functions, IMAGES)
    assert_same(reloaded(model).predict_on_batch(IMAGES), functions, IMAGES)


@pytest.mark.slow
def test_a_model_trains_through_them_and_resumes_with_the_same_rectangles():
    def build():
        keras.utils.set_random_seed(0)
        inputs = keras.Input(IMAGES.shape[1:])
        hidden = keras.layers.Conv2D(2, 1, name="first")(image.random_cutout(inputs, 4))
        hidden = image.gaussian_filter2d(image.rotate(hidden, 0.3, "bilinear"))
        model = keras.Model(inputs, keras.layers.GlobalAveragePooling2D()(hidden))
        model.compile("sgd", "mse", jit_compile=JIT)
        return model

    model = assert_resumes(build, IMAGES / 255, np.ones((12, 2)))
    assert (model.get_weights()[0] != build().get_weights()[0]).all()


def test_random_rectangles_are_whole_and_differ():
    dataset = tf.data.Dataset.from_tensors(np.ones((50, 8, 9, 1), "float32")).repeat(2)
    first, second = dataset.map(lambda x: image.random_cutout(x, (2, 4), seed=1))
    assert (np.sum(first, (1, 2, 3)) == 8 * 9 - 8).all()
    assert len(np.unique(first, axis=0)) > 10 and np.any(first != second)


@pytest.mark.parametrize("size", [3, 5, 7, 11])
def test_filters_are_those_of_scipy(size):
    gray = np.random.default_rng(size).normal(size=(13, 12)).astype("float32")
    blurred = ndimage.gaussian_filter(gray, 1, radius=size // 2, mode="mirror")
    for function, expected in [
        (image.median_filter2d, ndimage.median_filter(gray, size, mode="mirror")),
        (image.mean_filter2d, ndimage.uniform_filter(gray, size, mode="mirror")),
        (image.gaussian_filter2d, blurred),
    ]:
        np.testing.assert_allclose(ops.convert_to_numpy(function(gray, size)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: image.rotate(IMAGES, 0.1, "cubic"), "interpolation='cubic'"),
        (lambda: image.rotate(IMAGES, [0.1, 0.2]), "each of the 12 images"),
        (lambda: image.rotate(IMAGES[0, 0, 0], 0.1), "2, 3 or 4 axes"),
        (lambda: image.mean_filter2d(IMAGES, 0), "filter_shape=0"),
        (lambda: image.median_filter2d(IMAGES, 21), "which has 8 pixels"),
        (lambda: image.gaussian_filter2d(IMAGES, sigma=-1), "sigma=-1"),
        (lambda: image.cutout(IMAGES, 3), "mask_size=3"),
        (lambda: image.dense_image_warp(IMAGES, IMAGES), "2 coordinates"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ValueError, match=message):
        call()
