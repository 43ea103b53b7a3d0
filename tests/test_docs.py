"""The code in the docs and in the docstrings runs."""

import doctest
import inspect
import re
import shutil

import keras
import numpy as np
import pytest

import kerasx
from tests.checkpoints.tf2_models import small
from tests.support import BACKEND, ROOT, linear

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(autouse=True)
def _tensorflow_2_runs(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/tf2", tmp_path / "tf2")


def code_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def public_names(module=kerasx):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public_names(value)
        else:
            yield f"{module.__name__}.{name}", value


def marked(page):
    """CI runs each page on the default backend, and the README's code on all."""
    others = [pytest.mark.slow, *[pytest.mark.lengthy] * (BACKEND != "tensorflow")]
    return pytest.param(page, id=page.name, marks=[] if page.name == "README.md" else others)


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if code_in(page)])
def test_page(page):
    if page.name == "tape-steps.md" and BACKEND != "tensorflow":
        pytest.skip("A tape exists only on TensorFlow.")
    namespace = {"__name__": page.stem}
    try:
        for block in code_in(page):
            exec(compile(block, str(page), "exec"), namespace)
    finally:
        keras.config.set_dtype_policy("float32")
    assert "kerasx" in "".join(code_in(page))


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_every_public_name_is_in_the_reference():
    text = "".join(page.read_text("utf-8") for page in (ROOT / "docs/api").glob("*.md"))
    listed = set(re.findall(r"^::: (.+)", text, re.MULTILINE))
    assert listed == set(dict(public_names())) - {"kerasx.callbacks.TensorBoardFix"}


@pytest.mark.lengthy  # `test_without_tensorflow.py` runs them on the other backends.
def test_every_public_name_has_an_example_that_runs():
    """They share a compiled `model`, its `build(hp)`, data `x` and `y`, and two epochs in "run"."""
    x = np.random.default_rng(0).normal(size=(128, 4)).astype("float32")
    shared = {"keras": keras, "kerasx": kerasx, "np": np, "x": x, "y": x[:, 0], "model": linear()}
    shared["build"] = lambda hp: linear(optimizer=hp.Choice("optimizer", ["sgd", "adam"]))
    shared["old_model"], shared["tfa"] = small(), kerasx.addons
    save = kerasx.callbacks.ModelCheckpoint("run")
    shared["model"].fit(x, x[:, 0], epochs=2, validation_data=(x, x[:, 0]), callbacks=[save])
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE)
    for name, value in {value: (name, value) for name, value in public_names()}.values():
        test = doctest.DocTestParser().get_doctest(value.__doc__, dict(shared), name, None, 0)
        assert test.examples, f"{name} has no example"
        report = []
        assert not runner.run(test, out=report.append).failed, "".join(report)
