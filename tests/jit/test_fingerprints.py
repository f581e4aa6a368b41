"""What changes a kernel's key in the cache, and what does not."""

import sys
from types import ModuleType

import pytest

from sparsebn.jit.fingerprints import fingerprint

ELSEWHERE = """
FAR = 11
UNUSED = 12
"""
SOURCE = '''
from functools import cache
from typing import NamedTuple
import numpy as np
from numba import types
import elsewhere
from sparsebn.jit import by_itemsize, inlined
from sparsebn.jit.primitives import WORD, primitive

LIMIT, TABLE, NAMES, KIND = 100, np.arange(2000.0), {"a", "b", "c"}, np.float32
UNRELATED = 5

class Pair(NamedTuple):
    low: int; high: int

@cache
def worked_out():
    return 21

@primitive(lambda number: types.int64)
def tripled(site, number):
    return site.builder.mul(number, WORD(3 + worked_out()))

height = by_itemsize(lambda size: 32 // size)

def scaled_by(factor):
    return inlined(lambda number: number * factor)

scaled = scaled_by(0.0)

@inlined
def helper(number, step=7):
    """Some words."""
    return helper(tripled(number) + LIMIT + step) + elsewhere.FAR  # A remark.

def unrelated():
    return 13

def kernel(x):
    return helper(Pair(height(x), 1).low), scaled(TABLE[0]), NAMES, KIND, {"p", "q"}
'''


def key(monkeypatch, old="", new=""):
    assert old in ELSEWHERE + SOURCE
    for name, source in ("elsewhere", ELSEWHERE), ("kernels", SOURCE):
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        exec(source.replace(old, new), vars(module))
    return fingerprint(module.kernel)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (").low", ").high"),
        ("+ LIMIT", "- LIMIT"),
        ("= 100,", "= 101,"),
        ("= 100,", "= 100.0,"),
        ("np.arange(2000.0)", "np.where(np.arange(2000) == 999, 0, np.arange(2000.0))"),
        ('"c"}', '"d"}'),
        ("np.float32", "np.float64"),
        ("low: int; high: int", "high: int; low: int"),
        ("return 21", "return 22"),
        ("builder.mul", "builder.add"),
        ("types.int64", "types.uint64"),
        ("32 // size", "64 // size"),
        ("scaled_by(0.0)", "scaled_by(-0.0)"),
        ("step=7", "step=8"),
        ("FAR = 11", "FAR = 10"),
    ],
)
def test_all_that_a_kernel_reaches_counts(monkeypatch, old, new):
    assert key(monkeypatch, old, new) != key(monkeypatch)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("UNRELATED = 5", "UNRELATED = 6\n\n\n"),
        ("UNUSED = 12", "UNUSED = 0"),
        ("return 13", "return 14"),
        ("def unrelated", "@inlined\ndef unrelated"),
        ("Some words.", "Other words."),
        ("A remark.", "Another."),
    ],
)
def test_nothing_else_does(monkeypatch, old, new):
    assert key(monkeypatch, old, new) == key(monkeypatch)
