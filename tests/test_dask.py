import os
import signal
import time

import numpy as np
import pytest

import sparsebn as sb
from sparsebn.testing import reference_batch_norm
from tests.support import assert_close, draw, draw_parameters, run_python

dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")
sbd = pytest.importorskip("sparsebn.dask")

X = (1e5 + draw((500, 4))).astype(np.float32)


@pytest.mark.parametrize(
    "options", [{}, {"is_test": True}, {"unbiased": True, "momentum": 0.5}], ids=str
)
@pytest.mark.parametrize("chunks", [500, 3, ((0, 1, 0, 499), (1, 3))], ids=str)
def test_it_gives_batch_norms_result(options, chunks):
    vectors, residual = draw_parameters(4), draw(X.shape, 2).astype(np.float32)
    options = options | {"activation": "relu", "residual": residual}
    expected = sb.batch_norm(X, *vectors, **options)
    result = sbd.batch_norm(da.from_array(X, chunks), *vectors, **options)
    for lazy, ours, theirs in zip(result, dask.compute(*result[:5]), expected, strict=False):
        assert lazy.dtype == ours.dtype == theirs.dtype
        assert_close(ours, theirs)


def test_unknown_chunks_channels_first_and_narrowing():
    x = da.from_array(X, (50, 4))
    kept = x[da.arange(500, chunks=50) % 170 < 90]
    y = sbd.batch_norm(kept, residual=kept * 0, dtype="float16").y.compute()
    assert y.dtype == np.float16
    assert reference_batch_norm(X[np.arange(500) % 170 < 90]).error(y) <= 1

    images = draw((6, 3, 40), axis=1)
    y = sbd.batch_norm(da.from_array(images, (4, 2, 25)), data_layout="NCL").y
    assert reference_batch_norm(images, data_layout="NCL").error(y.compute()) <= 1
    assert sbd.moments(da.from_array(images, 2), "NCL").compute().count == 240


def test_it_is_lazy_but_checks_its_arguments_at_once():
    x = da.from_delayed(dask.delayed(pytest.fail)("computed"), (5, 4), np.float32)
    assert sbd.batch_norm(x).y.shape == (5, 4)
    with pytest.raises(ValueError, match=r"scale has shape \(1,\)"):
        sbd.batch_norm(x, scale=[1])
    with pytest.raises(ValueError, match="residual has chunks"):
        sbd.batch_norm(x, residual=X)
    with pytest.raises(TypeError, match="cast first"):
        sbd.moments(x.astype(int))


def from_loader(load, tiles=3):
    blocks = [dask.delayed(load)(tile) for tile in range(tiles)]
    return da.concatenate([da.from_delayed(block, X.shape, X.dtype) for block in blocks])


@pytest.mark.parametrize(
    "augment", [lambda rng: X + np.float32(rng.normal(0, 9)), lambda rng: rng.permutation(X)]
)
def test_a_loader_that_does_not_repeat_itself_is_refused_unless_it_is_persisted(augment):
    rng = np.random.default_rng(0)
    x = from_loader(lambda _: augment(rng))
    with pytest.raises(ValueError, match=r"came out differently .* x\.persist\(\)"):
        sbd.batch_norm(x).y.compute(scheduler="sync")
    x = x.persist(scheduler="sync")
    assert reference_batch_norm(x.compute()).error(sbd.batch_norm(x).y.compute()) <= 1


@pytest.mark.parametrize(("later", "loads_per_tile"), [({"retries": 2}, 2), ({"priority": 1}, 1)])
def test_every_load_runs_where_its_annotations_say(tmp_path, later, loads_per_tile):
    distributed = pytest.importorskip("distributed")

    def load(tile):
        with (tmp_path / "loads").open("a") as log:
            log.write(f"{distributed.get_worker().name} ")
        return X

    with dask.annotate(workers=[1], priority=2):
        x = from_loader(load, 6)
    with dask.annotate(**later):
        x = x + 0
    options = {"dashboard_address": None, "local_directory": tmp_path, "processes": False}
    options |= {"protocol": "tcp://", "host": "127.0.0.1"}
    with (
        dask.config.set({"optimization.fuse.active": False}),  # Or Dask itself drops annotations.
        distributed.Client(**options, n_workers=2, threads_per_worker=1),
    ):
        y = sbd.batch_norm(x).y.compute()
    assert reference_batch_norm(np.tile(X, (6, 1))).error(y) <= 1
    assert (tmp_path / "loads").read_text().split() == ["1"] * 6 * loads_per_tile


def test_with_query_planning():
    code = """
        import dask.array as da, numpy as np, sparsebn as sb, sparsebn.dask as sbd
        assert da.array_expr_enabled()
        values = np.random.default_rng(0).normal(5, 2, (99, 4))
        x = da.from_array(values, (10, 3)) * 2
        for options in ({}, {"is_test": True, "mean": np.ones(4), "variance": np.ones(4)}):
            lazy = sbd.batch_norm(x, residual=x, **options)
            expected = sb.batch_norm(2 * values, residual=2 * values, **options)
            for ours, theirs in zip(lazy[:5], expected):
                np.testing.assert_allclose((ours + 0).compute(), theirs, atol=1e-12)
        print(sbd.moments(x.persist()).compute().count)
    """
    assert run_python(code, DASK_ARRAY__QUERY_PLANNING="True") == "99"


def test_tasks_start_no_threads_of_their_own():
    code = """
        import dask.array as da, numba, sparsebn.dask
        sparsebn.dask.batch_norm(da.ones((400_000, 4), chunks=(200_000, 4), dtype="f4")).y.compute()
        try:
            numba.threading_layer()
        except ValueError:
            print("never started")
    """
    assert run_python(code) == "never started"


def test_persisted_and_shuffled_arrays_on_a_cluster(tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"dashboard_address": None, "local_directory": tmp_path, "processes": False}
    with distributed.Client(**options, protocol="tcp://", host="127.0.0.1"):
        x = da.from_array(X, (50, 4))
        for source in (x.persist(), x.persist() + 0, x.rechunk((77, 2), method="p2p")):
            assert reference_batch_norm(X).error(sbd.batch_norm(source).y.compute()) <= 1


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_four_times_the_workers_memory_from_disk_to_disk_despite_a_killed_worker(tmp_path):
    distributed = pytest.importorskip("distributed")
    tiles, rows, limit = 342, 750_000, 500e6
    tile = draw((rows, 4)).astype(np.float32)
    assert tiles * tile.nbytes >= 4 * 2 * limit
    for shift in range(3):
        np.save(tmp_path / f"{shift}.npy", tile + 100 * shift)
    sources = [tmp_path / f"{n % 3}.npy" for n in range(tiles)]
    # First, so that the workers find the kernels compiled: compiling takes much of their memory.
    layer = sb.BatchNorm(4).fit(np.load(path) for path in sources[:3])
    expected = [layer(np.load(path), out=np.empty((rows, 4), np.float16)) for path in sources[:3]]

    blocks = [dask.delayed(np.load, pure=False)(path) for path in sources]
    x = da.concatenate([da.from_delayed(block, (np.nan, 4), np.float32) for block in blocks])

    folder = tmp_path / "out"
    folder.mkdir()
    y = sbd.batch_norm(x, dtype="float16").y.to_delayed().ravel()
    writes = [dask.delayed(np.save)(folder / f"{n}.npy", block) for n, block in enumerate(y)]
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with (
        dask.config.set(
            {"distributed.worker.memory.target": False, "distributed.worker.memory.spill": False}
        ),
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, memory_limit=limit, **options
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        victim = next(iter(client.run(os.getpid).values()))
        done = client.compute(dask.delayed(len)(writes))
        while len(os.listdir(folder)) < tiles // 3 and not done.done():
            time.sleep(0.01)
        os.kill(victim, signal.SIGKILL)
        assert done.result(timeout=200) == tiles

    for n in range(tiles):
        path = folder / f"{n}.npy"
        assert np.load(path).tobytes() == expected[n % 3].tobytes()
        path.unlink()
