"""What a `filepath` stands for: Keras's files, if any, and a folder of states."""

import os
import re
import string
from pathlib import Path
from typing import Any

KERAS_SUFFIXES = (".keras", ".h5")

PathLike = str | os.PathLike[str]


class Filepath:
    """A path that may have placeholders, as in `run/cp-{epoch:03d}.weights.h5`."""

    def __init__(self, filepath: PathLike) -> None:
        text = os.fspath(filepath) if isinstance(filepath, str | os.PathLike) else None
        if not isinstance(text, str) or not text:
            raise ValueError(f"`filepath` must be a path. Received: filepath={filepath!r}")
        check_local("filepath", text)
        self.text = text
        self.has_keras_files = text.endswith(KERAS_SUFFIXES)
        parts = Path(text).parts
        # The braces of a folder that is there are part of its name.
        there = max(count for count in range(len(parts) + 1) if Path(*parts[:count]).is_dir())
        parts = (*map(escaped, parts[:there]), *parts[there:])
        try:
            fields = [_fields(part) for part in parts]
        except ValueError as error:
            raise ValueError(
                f"`filepath` has a bad placeholder ({error}). A brace that is part of a name is "
                f"written twice. Received: filepath={text!r}"
            ) from None
        self.fields = {field for each in fields for field in each}
        if self.fields and not self.has_keras_files:
            raise ValueError(
                "A `filepath` with placeholders must end in `.keras`, `.weights.h5` or `.h5`; "
                f"any other is one folder for the whole run. Received: filepath={text!r}"
            )
        varying = [index for index, each in enumerate(fields) if each]
        fixed = min([*varying, len(parts) - self.has_keras_files])
        # The deepest folder that all the files share, and their template below it.
        self.root = Path(*(part.format() for part in parts[:fixed])).absolute()
        self._template = "/".join(parts[fixed:])

    @property
    def store_folder(self) -> Path:
        if not self.has_keras_files:
            return self.root
        # Without the format specs, so that `{epoch:03d}` can become `{epoch:04d}` within a run.
        name = "".join(literal + (field or "") for literal, field, _, _ in _parse(self._template))
        return self.root / f"{name.replace('/', '-')}.state"

    def within(self, subfolder: str) -> str:
        """The same `filepath`, moved down into a folder."""
        return str(Path(escaped(self.root / subfolder), self._template))

    def format(self, values: dict[str, Any]) -> str:
        """A file's path below `root`."""
        try:
            return self._template.format(**values)
        except KeyError as error:
            raise KeyError(
                f"`filepath` has the placeholder {error}, which is not among {sorted(values)}. "
                f"Received: filepath={self.text!r}"
            ) from None

    def matches(self) -> dict[Path, dict[str, str]]:
        """The files that fit the template, each with the text in its placeholders."""
        if not self.has_keras_files:
            return {}
        pattern, fields = "", []
        for literal, field, _, _ in _parse(self._template):
            pattern += re.escape(literal)
            if field is not None:
                pattern += r" *(\d+)" if field in ("epoch", "batch") else r"([^/]+?)"
                fields.append(field)
        found = {}
        for path in self.root.glob("/".join("*" for _ in self._template.split("/"))):
            match = re.fullmatch(pattern, path.relative_to(self.root).as_posix())
            if match and path.is_file():
                found[path] = dict(zip(fields, match.groups(), strict=True))
        return found


def check_local(name: str, path: str) -> None:
    if re.match(r"\w{2,}://", path):
        raise ValueError(
            f"`{name}` must be local or mounted, as saves rely on an atomic rename. "
            f"Received: {name}={path!r}"
        )


def escaped(path: PathLike) -> str:
    """A path whose braces are no placeholders."""
    return os.fspath(path).replace("{", "{{").replace("}", "}}")


_parse = string.Formatter().parse


def _fields(text: str) -> list[str]:
    fields = [field for _, field, _, _ in _parse(text) if field is not None]
    if any(not field or field.isdigit() for field in fields):
        raise ValueError("it has no name")
    return fields
