"""Values as the protocol buffers that TensorBoard reads. It is imported when they are needed."""

import copy
import io
import json
import textwrap
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

Summary: TypeAlias = Any


class Series(NamedTuple):
    tag: str
    kind: Literal["scalar", "histogram", "image"]
    buckets: int = 30


def encode(series: Series, value: Any) -> Summary:
    from tensorboard.plugins.histogram.summary_v2 import histogram_pb
    from tensorboard.plugins.scalar.summary_v2 import scalar_pb

    if series.kind == "image":
        return _images(series.tag, np.asarray(value))
    values = np.asarray(value).astype("float64")
    if series.kind == "histogram":
        return histogram_pb(series.tag, values[np.isfinite(values)], series.buckets)
    return scalar_pb(series.tag, values.item())


def prefixed(prefix: str, summary: Summary) -> Summary:
    renamed = copy.deepcopy(summary)
    for value in renamed.value:
        value.tag = prefix + value.tag
    return renamed


def json_text(tag: str, content: Any) -> Summary:
    from tensorboard.plugins.text.summary_v2 import text_pb

    # The text is indented so that Markdown leaves it as it is.
    return text_pb(tag, textwrap.indent(json.dumps(content, indent=2, ensure_ascii=False), "    "))


def model_graph(model_json: str) -> Summary:
    from tensorboard.compat.proto.summary_pb2 import SummaryMetadata

    plugin = {"plugin_name": "graph_keras_model", "content": b"1"}
    return _strings("keras", model_json.encode(), SummaryMetadata(plugin_data=plugin))


def _images(tag: str, images: np.ndarray) -> Summary:
    from tensorboard.plugins.image.metadata import create_summary_metadata

    if images.dtype.kind not in "iu":
        images = np.nan_to_num(images.astype("float32")).clip(0, 1) * 255.5
    files = map(_png, images.clip(0, 255).astype("uint8"))
    _, height, width, _ = images.shape
    content = [b"%d" % width, b"%d" % height, *files]
    return _strings(tag, content, create_summary_metadata(None, None))


def _png(pixels: np.ndarray) -> bytes:
    import PIL.Image

    file = io.BytesIO()
    PIL.Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(file, "PNG")
    return file.getvalue()


def _strings(tag: str, content: bytes | list[bytes], metadata: Any) -> Summary:
    from tensorboard.compat.proto import summary_pb2
    from tensorboard.util.tensor_util import make_tensor_proto

    tensor = make_tensor_proto(content)
    return summary_pb2.Summary(value=[{"tag": tag, "metadata": metadata, "tensor": tensor}])
