"""The compiled code's cache, under a copy of the package that each test may spoil."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import ROOT, run_python

JOB = """
    import sparsebn as sb
    from numba.core.event import install_recorder
    assert sb.__file__.startswith(__import__("os").getcwd())
    with install_recorder("numba:compile") as compilations:
        y = sb.batch_norm([[3.0]], [1], [4], is_test=True, epsilon=0).y
    print(y.item(), "compiled" if compilations.buffer else "loaded")
"""


@pytest.fixture
def package(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(ROOT / "sparsebn", tmp_path / "sparsebn", ignore=ignore)


def job(package, **environment):
    return run_python(JOB, cwd=package.parent, NUMBA_CACHE_DIR="", **environment)


def test_two_processes_fill_it_at_once_and_an_upgrade_retires_it(package):
    with ThreadPoolExecutor(2) as pool:
        assert {line.split()[0] for line in pool.map(job, [package] * 2)} == {"1.0"}
    assert job(package) == "1.0 loaded"

    # Numba itself looks only at the date and size of the kernel's own file.
    helper = package / "backends" / "cpu" / "coefficients.py"
    dated = helper.stat().st_mtime
    helper.write_text(helper.read_text().replace("(x - centre, slope", "(x + centre, slope"))
    os.utime(helper, (dated, dated))
    assert job(package) == "2.0 compiled"


def test_entries_that_a_crash_cut_short_are_replaced(package):
    job(package)
    index, data = sorted(package.rglob("*.nbi"))[0], sorted(package.rglob("*.nbc"))[1]
    index.write_bytes(b"")
    data.write_bytes(data.read_bytes()[:1000])
    assert (job(package), job(package)) == ("1.0 compiled", "1.0 loaded")


def test_nowhere_to_write(package, tmp_path):
    # A file where each cache folder would go stops root too, which permissions would not.
    for marker in package.rglob("__init__.py"):
        marker.with_name("__pycache__").touch()
    (home := tmp_path / "home").touch()
    assert job(package, HOME=str(home), XDG_CACHE_HOME=str(home)) == "1.0 compiled"
