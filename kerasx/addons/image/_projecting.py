"""Projective transforms of a batch, with the numbers and the gradient of TensorFlow's kernel."""

from typing import Any

from kerasx.addons.image import _images, _sampling


def project(
    ops: Any, images: Any, transforms: Any, size: Any, interpolation: str, mode: str, fill: Any
) -> Any:
    def forward(images: Any, settings: Any) -> Any:
        return _project(ops, images, settings[0], size, interpolation, mode, settings[1])

    def backward(upstream: Any, settings: Any) -> Any:
        """As in addons, the gradient is moved back by the inverse, which only approximates it."""
        inverse, own_size = _inverse(ops, settings[0]), ops.shape(images)[1:3]
        return _project(ops, upstream, inverse, own_size, interpolation, mode, 0.0)

    settings = ops.stop_gradient(transforms), fill
    own = getattr(ops, "project", lambda *_: None)
    if (done := own(images, settings[0], size, interpolation, mode, fill)) is not None:
        return done
    if not _images.is_float(images):
        return forward(images, settings)
    return ops.with_gradient(forward, backward, images, settings)


def _project(
    ops: Any, images: Any, transforms: Any, size: Any, interpolation: str, mode: str, fill: Any
) -> Any:
    rows, columns = (ops.cast(ops.arange(each), "float32") for each in size)
    # TensorFlow's graph optimizer drops the new axes of a slice such as `[:, n, None]` of a stack.
    a0, a1, a2, b0, b1, b2, c0, c1 = (ops.reshape(transforms[:, n], [-1, 1, 1]) for n in range(8))
    divisor = c0 * columns + c1 * rows[:, None] + 1
    is_defined = divisor != 0
    y = ops.where(is_defined, (b0 * columns + b1 * rows[:, None] + b2) / divisor, -2.0)
    x = (a0 * columns + a1 * rows[:, None] + a2) / divisor
    height, width = (ops.cast(ops.tensor(each), "float32") for each in ops.shape(images)[1:3])
    if mode != "constant":
        y = ops.where(is_defined, _inside(ops, y, height, mode), -2.0)
        x = _inside(ops, x, width, mode)
    if interpolation == "nearest":
        return _sampling.nearest(ops, images, y, x, fill)
    return _sampling.bilinear(ops, images, y, ops.where(is_defined, x, 0.0), fill)


def _inside(ops: Any, at: Any, size: Any, mode: str) -> Any:
    """Maps the coordinates that are outside the image to those whose values they get."""
    last = size - 1
    if mode == "reflect":
        period = 2 * size
        before = at + period * ops.floor(-at / period)
        before = ops.where(before < -size, before + period, -before - 1)
        after = at - period * ops.floor(at / period)
        after = ops.where(after >= size, period - after - 1, after)
        at = ops.where(at < 0, before, ops.where(at > last, after, at))
    elif mode == "wrap":
        # The kernel counts the turns by `size - 1`, though each is `size` long.
        turns = ops.floor(ops.abs(at) / ops.where(last > 0, last, 1.0))
        at = ops.where(at < 0, at + size * (turns + 1), ops.where(at > last, at - size * turns, at))
    return ops.clip(at, last * 0, last)


def _inverse(ops: Any, transforms: Any) -> Any:
    a, b, c, d, e, f, g, h = (transforms[:, n] for n in range(8))
    adjugate = [e - f * h, c * h - b, b * f - c * e, f * g - d, a - c * g, c * d - a * f]
    adjugate += [d * h - e * g, b * g - a * h]
    return ops.stack(adjugate, 1) / (a * e - b * d)[:, None]
