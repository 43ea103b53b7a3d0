"""Takes a path or a URL to a local path."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kerasx.checkpoints._storage._remote._bucket import Bucket, Url
from kerasx.checkpoints._storage._remote._mirror import Mirror

Options = Mapping[str, Any] | None

_URL = re.compile(r"(?P<chain>(?:\w+::)*)(?P<protocol>\w{2,})://(?P<host>[^/]*)/?(?P<key>.*)", re.S)


def to_local(name: str, path: str, storage_options: Options = None) -> str:
    """Returns the local path that stands in for a URL, offline. `name` is the argument's name."""
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(
            "`storage_options` must be a dict of arguments for the fsspec driver. "
            f"Received: storage_options of type {type(storage_options).__name__}"
        )
    if storage_options is None and isinstance(path, Url):
        storage_options = path.storage_options
    if path.startswith("file://"):
        return path.removeprefix("file://")
    if not (url := _URL.fullmatch(path)):
        if re.match(r"(s3|gs|gcs):[/\\]", path) and not Path(path).exists():
            raise ValueError(
                f"`{name}` has lost a slash, as a URL does in a `pathlib.Path`. Pass it as text. "
                f"Received: {name}={path!r}"
            )
        return path
    _check(name, url)
    mirror = Mirror.of(Bucket(url["protocol"], url["host"], dict(storage_options or {})))
    return os.fspath(mirror.folder / url["key"].strip("/"))


def _check(name: str, url: re.Match[str]) -> None:
    if "?" in url[0] or re.match(r"[^/@]*:.*@", f"{url['host']}/{url['key']}"):
        raise ValueError(
            f"`{name}` must have no password and no query, since messages show it. Pass those in "
            f"`storage_options`. Received: a URL that starts with {url['protocol']}://"
        )
    parts = url["key"].rstrip("/").split("/") if url["key"] else []
    if url["chain"] or not url["host"] or {"", ".", ".."} & set(parts) or "{" in url["host"]:
        raise ValueError(
            f"`{name}` must be a URL like s3://bucket/folder/name, with one protocol and no part "
            f"that is empty, `.` or `..`. Received: {name}={url[0]!r}"
        )
