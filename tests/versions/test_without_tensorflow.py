"""The manual's install for JAX and PyTorch leaves nothing out."""

import importlib.metadata
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support import BACKEND, ROOT, only_on

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
NEEDED = [each for each in PROJECT["dependencies"] if not each.startswith(("tensorflow", "numpy"))]


def with_dependencies(requirements):
    found, seen, waiting = {}, set(), list(map(Requirement, requirements))
    while waiting:
        wanted = waiting.pop()
        package = importlib.metadata.distribution(wanted.name)
        found[package.name] = package
        for extra in {"", *wanted.extras}:
            if (package.name, extra) not in seen:
                seen.add((package.name, extra))
                needs = map(Requirement, package.requires or ())
                waiting += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
    return found.values()


def link_packages(requirements, folder):
    """Makes `folder` hold what `pip install` would put in an empty environment."""
    folder.mkdir()
    for package in with_dependencies(requirements):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (folder / name).exists():
                (folder / name).symlink_to(package.locate_file(name))


def test_the_instructions_name_every_dependency_but_tensorflow():
    text = (ROOT / "docs/versions.md").read_text("utf-8")
    assert shlex.split(re.search(r"--no-deps \.\npip install (.+)", text)[1]) == NEEDED
    assert any(each.startswith("tensorflow") for each in PROJECT["dependencies"])


@pytest.mark.slow
@only_on("jax", "torch")
def test_every_piece_runs_without_tensorflow():
    # `BayesianOptimization` needs scikit-learn, and the tests' own modules import pytest.
    extras = (PROJECT["optional-dependencies"][name] for name in (BACKEND, "mlflow", "wandb"))
    packages = [*NEEDED, *(each for extra in extras for each in extra), "scikit-learn", "pytest"]
    link_packages(packages, site := Path("site").resolve())
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [site, ROOT]))}
    command = [sys.executable, "-S", "-m", "tests.versions.pieces"]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    assert Path("done").exists()
