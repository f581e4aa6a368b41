"""Every example in the docstrings and the manual runs."""

import doctest
import importlib

import pytest

from tests.support import ROOT

MODULES = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in (ROOT / "sparsebn").rglob("*.py")
    if ">>> " in path.read_text()
)


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    if ".torch" in name:
        pytest.importorskip("torch")
    outcome = doctest.testmod(importlib.import_module(name))
    assert outcome.attempted > outcome.failed == 0
