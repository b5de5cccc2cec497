"""The docstrings: they are complete, and their examples run."""

import doctest
import importlib
import runpy
import shutil

import numpy as np
import pandas as pd
import pytest
import style
from helpers import ROOT, TINY

import mpvaa_jax as mpvaa

SOURCES = sorted((ROOT / "mpvaa_jax").rglob("*.py"))


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def test_every_public_function_and_class_is_described():
    assert [problem for path in SOURCES for problem in style.problems(path)] == []


def test_the_style_rules_notice_what_is_missing(tmp_path):
    source = (
        '"""A module."""\ndef f(x) -> int:\n    """Does it."""\n    a, b = 1, 2\n    raise ValueError\nclass C: ...\n'
    )
    (tmp_path / "bad.py").write_text(source)
    found = " ".join(style.problems(tmp_path / "bad.py", is_public=lambda path, name: True))
    for complaint in ("describe ['x']", "needs Returns", "needs Raises", "C has no docstring", "its own assignment"):
        assert complaint in found
    (tmp_path / "inner.py").write_text(
        '"""A module."""\ndef f(x):\n    """Does it.\n\n    Args:\n        x: It.\n    """\n'
    )
    assert "needs only a sentence" in style.problems(tmp_path / "inner.py")[0]


def example_modules():
    for path in SOURCES:
        if ">>> " in path.read_text():
            marks = [pytest.mark.slow] if '"runs/' in path.read_text() else []
            yield pytest.param(path, id=module_name(path), marks=marks)


@pytest.mark.parametrize("path", list(example_modules()))
def test_the_examples_of_a_module_give_what_they_show(path, request, tmp_path, monkeypatch):
    """An example may use `mpvaa`, `np` and `pd`, and the README's data/records and runs/first, here small ones."""
    if "data/records" in path.read_text():
        shutil.copytree(request.getfixturevalue("folder"), tmp_path / "data" / "records")
    if "runs/first" in path.read_text():
        shutil.copytree(request.getfixturevalue("model").path, tmp_path / "runs" / "first")
    if "runs/sketch" in path.read_text():
        shutil.copytree(request.getfixturevalue("sketch").path, tmp_path / "runs" / "sketch")
    shutil.copy(TINY, tmp_path / "small.toml")
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(module_name(path))
    names = {"mpvaa": mpvaa, "np": np, "pd": pd}
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    failed, attempted = doctest.testmod(module, extraglobs=names, optionflags=flags)
    assert (failed, attempted) == (0, path.read_text().count(">>> "))


def test_the_api_reference_is_up_to_date():
    made = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["reference"]()
    assert (ROOT / "docs" / "api.md").read_text() == made, "Run `make reference`."
    assert [name for name in mpvaa.__all__ if f"### `{name}" not in made] == []
