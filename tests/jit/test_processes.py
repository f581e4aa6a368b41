"""Threads and forks, each in a process of its own because failing means dying."""

import sys
import textwrap

import pytest

from tests.jit.layers import LAYERS, environment_for
from tests.support import run_python

PRELUDE = """
import os, numpy as np, sparsebn as sb
x = np.random.default_rng(0).normal(5, 2, (300_000, 7)).astype(np.float32)
def step():
    result = sb.batch_norm(x)
    return result.y.tobytes() + sb.batch_norm_grad(x, x[::-1], result).x_grad.tobytes()
def thread_count():
    return len(os.listdir("/proc/self/task"))
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(params=LAYERS)
def layer(request):
    return environment_for(request.param, 3)


def test_thread_counts_python_threads_and_forks_give_the_same_bits(layer):
    code = """
import numba
from concurrent.futures import ThreadPoolExecutor
expected = step()
for threads in (1, 2, 3):
    numba.set_num_threads(threads)
    assert step() == expected
with ThreadPoolExecutor(8) as pool:
    assert all(pool.map(lambda _: step() == expected, range(24)))
if hasattr(os, "fork"):
    if (child := os.fork()) == 0:
        os._exit(step() != expected)
    assert os.waitpid(child, 0)[1] == 0
assert step() == expected
print(numba.threading_layer())
"""
    assert run_python(PRELUDE + code, **layer).split()[-1] == layer["NUMBA_THREADING_LAYER"]


@linux_only
@pytest.mark.parametrize(
    ("setup", "environment", "started"),
    [
        ("", {"NUMBA_NUM_THREADS": "3"}, 2),
        ("", {"NUMBA_NUM_THREADS": "1"}, 0),
        ("", {"OMP_NUM_THREADS": "1"}, 0),
        ("import numba; numba.set_num_threads(2)", {"NUMBA_NUM_THREADS": "4"}, 1),
    ],
)
def test_thread_limits(setup, environment, started):
    code = f"sb.batch_norm(x[:9])\n{setup}\nn = thread_count(); step(); print(thread_count() - n)"
    assert run_python(PRELUDE + code, NUMBA_THREADING_LAYER="omp", **environment) == str(started)


def test_a_call_on_few_threads_leaves_the_users_settings_alone(layer):
    code = """
import multiprocessing, numba
sb.batch_norm(x[:10_000])
step()
multiprocessing.set_start_method("spawn")  # Raises if it has been fixed.
print(numba.get_num_threads())
"""
    assert run_python(PRELUDE + code, **layer) == "3"


def test_the_users_own_prange_runs_beside_calls_on_the_workqueue_layer():
    code = """
import numba, threading
@numba.njit("f8(i8)", parallel=True, nogil=True)
def total(count):
    result = 0.0
    for number in numba.prange(count):
        result += np.sqrt(number)
    return result
expected = step()
thread = threading.Thread(target=lambda: [total(10**7) for _ in range(20)])
thread.start()
while thread.is_alive():
    assert step() == expected
"""
    run_python(PRELUDE + code, **environment_for("workqueue", 2))


@linux_only
def test_a_fork_while_another_thread_compiles_and_a_crew_from_before_it():
    code = """
        import os, signal, threading, time, numba
        from numba.core import event
        from sparsebn.jit import Kernel, crew_for
        from tests.jit.chunks import order_of
        crew = crew_for(1 << 30, 2)
        order_of(crew, 8, False)

        @Kernel
        def doubled(number: int) -> int:
            return 2 * number
        class Lingering(event.Listener):
            def on_start(self, _):
                if threading.current_thread() is not threading.main_thread():
                    compiling.set()
                    time.sleep(0.3)
            def on_end(self, _):
                pass
        compiling = threading.Event()
        event.register("numba:compile", Lingering())
        threading.Thread(target=numba.njit(lambda: 0)).start()
        compiling.wait()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            order_of(crew, 8, False)
            os._exit(doubled[()](4))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), doubled[()](5))
    """
    assert run_python(code, **environment_for("omp", 2)) == "8 10"


@linux_only
def test_pytorchs_thread_limit_is_left_alone_and_followed_for_tensors():
    pytest.importorskip("torch")
    code = """
import torch
torch.set_num_threads(1)
sb.batch_norm(x[:9])
before = thread_count()
sb.batch_norm(torch.from_numpy(x))
assert thread_count() == before
step()
print(torch.get_num_threads())
"""
    assert run_python(PRELUDE + code) == "1"


@pytest.mark.parametrize(
    ("start", "imported"), [("fork", "before"), ("fork", "after"), ("spawn", "before")]
)
def test_dataloader_workers(tmp_path, start, imported):
    pytest.importorskip("torch")
    code = f"""
        import numpy as np, torch
        {"import sparsebn" if imported == "before" else ""}
        torch.ones(1 << 22).exp().sum()  # Starts OpenMP in the parent.
        def collate(_):
            import sparsebn
            return float(sparsebn.batch_norm(np.arange(1e6, dtype="f4").reshape(-1, 4)).y.std())
        if __name__ == "__main__":
            options = {{"num_workers": 2, "multiprocessing_context": "{start}", "timeout": 100}}
            loader = torch.utils.data.DataLoader(range(4), collate_fn=collate, **options)
            print([round(deviation, 3) for deviation in loader])
    """
    (script := tmp_path / "train.py").write_text(textwrap.dedent(code))
    printed = run_python(f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')")
    assert printed == "[1.0, 1.0, 1.0, 1.0]"


def test_importing_loads_no_optional_package():
    code = """
        import sys, sparsebn, sparsebn.testing
        optional = "torch triton paddle laspy ml_dtypes dask matplotlib pandas".split()
        print([name for name in optional if name in sys.modules])
    """
    assert run_python(code) == "[]"
