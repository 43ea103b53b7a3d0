"""What the image functions share: ranks, dtypes, and their use on a `keras.Input`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import keras

Function = TypeVar("Function", bound=Callable[..., Any])
_FUNCTIONS: dict[str, Callable[..., Any]] = {}


def as_batch(ops: Any, image: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Returns the image with four axes, and what gives a result the image's own rank."""
    image = ops.tensor(image)
    match ops.rank(image):
        case None:
            return ops.batch_of_unknown_rank(image)
        case 2:
            return image[None, :, :, None], lambda done: ops.reshape(done, ops.shape(done)[1:3])
        case 3:
            return image[None], lambda done: ops.reshape(done, ops.shape(done)[1:])
        case 4:
            return image, lambda done: done
    raise ValueError(f"An image must have 2, 3 or 4 axes. Received: shape {tuple(image.shape)}")


def dtype_of(array: Any) -> str:
    return keras.backend.standardize_dtype(array.dtype)


def is_float(array: Any) -> bool:
    return "float" in dtype_of(array)


def widened(ops: Any, array: Any) -> Any:
    return array if dtype_of(array) == "float64" else ops.cast(array, "float32")


def narrowed(ops: Any, values: Any, like: Any) -> Any:
    """Integers are truncated, as in addons, but a rounding error must not take 100 down to 99."""
    return ops.cast(values if is_float(like) else values * (1 + 1e-6), like.dtype)


def check_rank(ops: Any, name: str, array: Any, *ranks: int) -> None:
    if ops.rank(array) not in (None, *ranks):
        raise ValueError(
            f"`{name}` must have {' or '.join(map(str, ranks))} axes. "
            f"Received: {name} of shape {tuple(array.shape)}"
        )


def image_function(function: Function) -> Function:
    """On a `keras.Input` or a layer's symbolic output, the function becomes a layer."""
    _FUNCTIONS[function.__name__] = function

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(each, keras.KerasTensor) for each in (*args, *kwargs.values())):
            return function(*args, **kwargs)
        settings = inspect.signature(function).bind(*args, **kwargs).arguments
        names = [name for name, each in settings.items() if isinstance(each, keras.KerasTensor)]
        inputs = [settings.pop(name) for name in names]
        return ImageFunction(function.__name__, names, settings)(inputs)

    # AutoGraph has nothing to do here, and would take seconds to find that out.
    call.autograph_info__ = None  # type: ignore[attr-defined]
    return call  # type: ignore[return-value]


@keras.saving.register_keras_serializable("kerasx")
class ImageFunction(keras.Layer):
    def __init__(
        self, function: str, input_names: list[str], settings: dict[str, Any], **kwargs: Any
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.function, self.input_names = function, list(input_names)
        self.settings = settings
        is_random = function.startswith("random")
        self.seeds = {"seed": keras.random.SeedGenerator(settings.get("seed"))} if is_random else {}

    def call(self, inputs: list[Any]) -> Any:
        given = dict(zip(self.input_names, inputs, strict=True))
        return _FUNCTIONS[self.function](**{**self.settings, **self.seeds, **given})

    def compute_output_spec(self, inputs: list[Any]) -> Any:
        # JAX can't mirror an axis whose length is a symbol.
        if self.function.endswith("filter2d") and None in inputs[0].shape[1:]:
            return keras.KerasTensor(inputs[0].shape, inputs[0].dtype)
        return super().compute_output_spec(inputs)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ImageFunction":
        settings = keras.saving.deserialize_keras_object(config["settings"])
        return cls(**{**config, "settings": settings})

    def get_config(self) -> dict[str, Any]:
        own = {"function": self.function, "input_names": self.input_names}
        settings = keras.saving.serialize_keras_object(dict(self.settings))
        return {**super().get_config(), **own, "settings": settings}
