"""The compiled code's cache, in folders that each test may spoil."""

import gc
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numba
import numpy as np
import pytest
from numba.core.event import install_recorder

from sparsebn.jit import SOLO, Constant, Crew, Integers, Kernel, cache, for_each_chunk, inlined
from tests.support import ROOT, run_python

KERNELS = """
from sparsebn.jit import Integers, Kernel, inlined

@inlined
def helper(number):
    return number + 1

@Kernel
def kernel(numbers: Integers) -> int:
    return helper(numbers[0])
"""
JOB = """
import numpy as np, kernels
from numba.core.event import install_recorder
{before}
with install_recorder("numba:run_pass") as compilations:
    result = kernels.kernel[()](np.array([5]))
print(result, "compiled" if compilations.buffer else "loaded")
"""
DAY = 24 * 3600


@pytest.fixture
def job(tmp_path):
    """Runs a kernel in a fresh process."""
    (tmp_path / "kernels.py").write_text(KERNELS)

    def run(before="", **environment):
        usual = {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
        usual["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
        return run_python(JOB.format(before=before), cwd=tmp_path, **usual | environment)

    return run


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache for this process."""
    monkeypatch.setattr(cache, "_folders", lambda: [tmp_path])
    return tmp_path


def run_anew(function, key, *arguments):
    with install_recorder("numba:run_pass") as compilations:
        return Kernel(function)[key](*arguments), "compiled" if compilations.buffer else "loaded"


def doubled(number: int) -> int:
    return 2 * number


def applied(function: Constant[object], number: float) -> float:
    return function(number)


def adding(amount):
    def add(number: float) -> float:
        return number + amount

    return add


@pytest.mark.slow
def test_a_second_process_runs_batch_norm_without_starting_the_compiler():
    code = """
        import sys, numpy as np, sparsebn as sb
        x = np.arange(1e6, dtype="f4").reshape(-1, 4)
        sb.batch_norm_grad(x, x, sb.batch_norm(x, activation="relu"))
        print("numba.np.arraymath" in sys.modules)
    """
    run_python(code, PYTHONHASHSEED="1")
    assert run_python(code, PYTHONHASHSEED="2") == "False"


def test_an_upgrade_under_a_running_process_does_not_pass_old_code_off_as_new(job):
    upgrade = f"open('kernels.py', 'w').write({KERNELS.replace('+ 1', '+ 2')!r})"
    assert (job(upgrade), job(), job()) == ("6 compiled", "7 compiled", "7 loaded")


def test_a_helper_that_was_reloaded_in_place_is_compiled_again(folder):
    inner = inlined(lambda number: number + 1)
    outer = inlined(lambda number: inner(number))
    assert run_anew(applied, outer, 5.0) == (6, "compiled")
    inner.__code__ = (lambda number: number + 2).__code__
    assert run_anew(applied, outer, 5.0) == (7, "compiled")


def test_closures_of_one_name_have_an_entry_each(folder):
    for how in "compiled", "loaded":
        for amount in 1, 2:
            assert run_anew(adding(amount), (), 5.0) == (5 + amount, how)
            assert run_anew(applied, adding(amount), 5.0) == (5 + amount, how)
    kernel = Kernel(applied)
    assert [kernel[adding(amount)](5.0) for amount in (1, 2)] == [6, 7]


class Activation(NamedTuple):
    function: object
    derivative: object


@pytest.mark.parametrize("pair", [tuple, Activation._make])
def test_a_constant_may_be_a_tuple_of_plain_functions(folder, pair):
    def both(functions: Constant[object], number: float) -> float:
        first, second = functions
        return first(number) * second(number)

    for amount, how in (2, "compiled"), (3, "compiled"), (2, "loaded"):
        key = (pair([adding(1), adding(amount)]),)
        assert run_anew(both, key, 5.0) == (6 * (5 + amount), how)


def test_a_named_tuple_of_functions_and_numbers_reaches_a_task(folder):
    class Options(NamedTuple):
        name: str
        activation: Activation
        slope: float
        flag: bool

    @inlined
    def task(chunk, options, out):
        out[chunk] = options.activation.derivative(chunk) * options.slope + options.flag

    def fill(options: Constant[Options], crew: Crew, out: Integers) -> None:
        for_each_chunk(crew, len(out), False, task, (options, out))

    options, out = Options("some", Activation(adding(1), adding(2)), 10.0, True), np.zeros(3, int)
    run_anew(fill, (options,), SOLO, out)
    assert out.tolist() == [21, 31, 41]


@pytest.mark.slow
def test_processors_and_settings_that_share_a_folder_keep_to_their_own_entries(job):
    others = [{"NUMBA_CPU_NAME": "generic"}, {"NUMBA_BOUNDSCHECK": "1"}]
    # Numba picks this up only once it is compiling, after the key was made.
    assert job("import os; os.environ['NUMBA_BOUNDSCHECK'] = '1'") == "6 compiled"
    assert [job(**setting) for setting in ({}, *others)] == ["6 compiled"] * 3
    assert [job(**setting) for setting in ({}, others[0])] == ["6 loaded"] * 2


@pytest.mark.parametrize("library", [numba, np, sys])
def test_another_version_of_a_library_has_its_own_entries(folder, monkeypatch, library):
    run_anew(doubled, (), 4)
    name = "version" if library is sys else "__version__"
    monkeypatch.setattr(library, name, getattr(library, name) + "1")
    assert run_anew(doubled, (), 4) == (8, "compiled")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:1000] + bytes(4096) + data[5096:],
        lambda data: data[:500] + bytes([data[500] ^ 1]) + data[501:],
    ],
    ids=["empty", "cut short", "zeroed page", "flipped bit"],
)
def test_a_damaged_entry_is_replaced(folder, spoil):
    run_anew(doubled, (), 4)
    (entry,) = folder.iterdir()
    entry.write_bytes(spoil(entry.read_bytes()))
    assert [run_anew(doubled, (), 4) for _ in range(2)] == [(8, "compiled"), (8, "loaded")]


def test_a_long_name_leaves_room_in_windowss_260_characters(folder):
    function = adding(1)
    function.__name__ = function.__qualname__ = "long" * 80
    assert [run_anew(function, (), 5.0) for _ in range(2)] == [(6, "compiled"), (6, "loaded")]
    assert [len(entry.name) for entry in folder.iterdir()] == [60]


def test_an_entry_that_is_open_costs_at_most_a_compilation(folder, monkeypatch):
    """Windows neither replaces nor deletes it."""
    run_anew(doubled, (), 4)
    (entry,) = folder.iterdir()
    entry.write_bytes(b"damaged")
    monkeypatch.setattr(cache, "_MAX_BYTES", 0)
    with entry.open("rb"):
        assert run_anew(doubled, (), 4) == (8, "compiled")
    assert list(folder.iterdir()) == [entry]


def test_a_folder_whose_path_is_too_long_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_folders", lambda: [tmp_path / ("long" * 80), tmp_path])
    assert [run_anew(doubled, (), 4) for _ in range(2)] == [(8, "compiled"), (8, "loaded")]


def test_an_entry_under_another_name_is_not_used(folder):
    cache.write_entry("one", b"code")
    (folder / "one.kernel").rename(folder / "two.kernel")
    assert cache.read_entry("two") is None


def test_idle_entries_go_and_so_do_the_oldest_past_the_limit(folder, monkeypatch):
    ages = {"idle": 40, "used": 41, "old": 20, "recent": 2}
    for name in ages:
        cache.write_entry(name, bytes(1000))
    (folder / "other.pyc").touch()
    for path in folder.iterdir():
        os.utime(path, (time.time() - ages.get(path.stem, 99) * DAY,) * 2)
    assert cache.read_entry("used")
    cache.write_entry("new", bytes(1000))
    assert {path.stem for path in folder.iterdir()} == {"used", "old", "recent", "new", "other"}
    monkeypatch.setattr(cache, "_MAX_BYTES", 3500)
    cache.write_entry("new", bytes(1000))
    assert {path.stem for path in folder.iterdir()} == {"used", "recent", "new", "other"}


@pytest.mark.slow
def test_processes_fill_it_at_once(job, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        assert {line.split()[0] for line in pool.map(job, [""] * 3)} == {"6"}
    assert job() == "6 loaded"
    assert len(list(tmp_path.glob("sparsebn/*"))) == 1


@pytest.mark.skipif(os.name != "posix", reason="limits the size of files")
def test_a_full_disk_costs_only_the_entry(job, tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    assert job(limit) == "6 compiled"
    assert not list(tmp_path.glob("sparsebn/*"))


def test_a_read_only_install_uses_the_home_folder_or_none(job, tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(ROOT / "sparsebn", tmp_path / "sparsebn", ignore=ignore)
    # A file where a folder would go stops root too, which permissions would not.
    (blocked := package / "jit" / "__pycache__").touch()
    for home, how in (
        (blocked, "compiled"),
        (tmp_path / "a", "compiled"),
        (tmp_path / "a", "loaded"),
    ):
        homes = {"XDG_CACHE_HOME": str(home), "LOCALAPPDATA": str(home)}
        assert job(NUMBA_CACHE_DIR="", **homes) == f"6 {how}"


def test_numba_is_extended_only_in_ways_that_the_keys_follow():
    for path in (ROOT / "sparsebn" / "jit").glob("*.py"):
        unseen = ["@overload", "@register_jitable", "lower_builtin(", "type_callable(", "@unbox"]
        known = {"primitives": unseen[2:4], "operands": unseen[4:], "outlines": unseen[4:]}
        allowed = known.get(path.stem, [])
        assert [word for word in unseen if word in path.read_text("utf-8")] == allowed, path.name


def test_a_disabled_compiler_is_named(job):
    with pytest.raises(AssertionError, match="unset NUMBA_DISABLE_JIT"):
        job(NUMBA_DISABLE_JIT="1")


def test_a_helper_may_print_and_have_its_bounds_checked(job, tmp_path):
    source = KERNELS.replace("    return number + 1", "    print(number)\n    return number + 1")
    (tmp_path / "kernels.py").write_text(source)
    assert [job().split() for _ in range(2)] == [["5", "6", "compiled"]] * 2
    (tmp_path / "kernels.py").write_text(KERNELS.replace("[0]", "[1]"))
    with pytest.raises(AssertionError, match="IndexError"):
        job(NUMBA_BOUNDSCHECK="1")


def test_the_garbage_collector_runs_again_even_if_compiling_fails(folder):
    with pytest.raises(numba.TypingError):
        run_anew(adding("text"), (), 5.0)
    assert gc.isenabled()
