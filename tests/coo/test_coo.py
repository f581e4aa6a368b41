import pickle

import numpy as np
import pytest
import scipy.sparse

import sparsebn as sb
from sparsebn.dtypes import numpy_dtype
from tests.support import DTYPES, assert_same, draw, draw_cloud

ONES = np.ones((3, 2))


def test_construction_neither_copies_nor_sorts():
    indices = np.array([[4, 0, 4], [1, 2, 1]], np.int32)
    x = sb.SparseCOO(indices, ONES)
    assert x.indices is indices
    assert x.values is ONES
    assert (x.shape, x.nnz, x.dtype) == ((5, 3, 2), 3, np.float64)
    assert (x.kmaps, x.indices_dict, x.grid, x.channel_names) == ({}, {}, None, None)
    assert np.shares_memory(sb.SparseCOO.from_coords(indices.T, ONES).indices, indices)
    assert sb.SparseCOO([[], []], ONES[:0]).shape == (0, 0, 2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": np.zeros((3, 4), int)}, ValueError, "look transposed"),
        ({"indices": [0, 1, 2]}, ValueError, r"must be \[sparse_dim, 3\]"),
        ({"indices": [[0.0, 1, 2]]}, TypeError, "int32 or int64, not float64"),
        ({"indices": np.zeros((1, 3), np.uint8)}, TypeError, "int32 or int64, not uint8"),
        ({"indices": [[0, -1, 2]]}, ValueError, "reach -1 on axis 0"),
        ({"shape": (2, 2)}, ValueError, "reach 2 on axis 0"),
        ({"shape": (3,)}, ValueError, "1 grid sizes and then 2 channels"),
        ({"shape": (3, 5)}, ValueError, "1 grid sizes and then 2 channels"),
        ({"values": np.ones(3)}, ValueError, r"must be \[nnz, C\]"),
        ({"values": [["a"]] * 3}, TypeError, "must hold numbers"),
        ({"kmaps": []}, TypeError, "kmaps must be a dict"),
        ({"channel_names": ["x"]}, ValueError, "must be 2 names"),
        ({"grid": 0.5}, TypeError, "must be a VoxelGrid"),
        ({"grid": sb.VoxelGrid(1)}, ValueError, "grid has 3 axes"),
    ],
)
def test_construction_checks(change, error, message):
    with pytest.raises(error, match=message):
        sb.SparseCOO(**{"indices": [[0, 1, 2]], "values": ONES} | change)


def test_with_values_does_not_read_the_indices():
    x = draw_cloud(channel_names=list("abcd"))
    x.indices[0, 0] = -1
    wider = x.with_values(np.ones((50, 7)))
    assert (wider.shape[-1], wider.channel_names) == (7, None)
    assert wider.kmaps is x.kmaps
    with pytest.raises(ValueError, match="3 rows, but there are 50 sites"):
        x.with_values(ONES)


@pytest.mark.parametrize("dtype", ["float16", "int16"])
def test_astype_names_the_channel_that_would_overflow(kind, dtype):
    x = sb.SparseCOO([[0, 1]], kind([[1, 1e5], [2, 3]]), channel_names=["z", "intensity"])
    with pytest.raises(ValueError, match=rf"channel 1 \('intensity'\) would overflow {dtype}"):
        x.astype(dtype)
    assert_same(x.with_values(x.values[:, :1]).astype(dtype).values, [[1], [2]])


def test_astype_keeps_what_was_infinite_already():
    assert sb.SparseCOO([[0]], [[np.inf]]).astype(np.float16).values == np.inf


@pytest.mark.parametrize("source", DTYPES)
def test_astype_of_many_rows_rounds_once_and_still_refuses_overflow(source):
    ties = 1 + 2.0 ** -np.array([8, 11, 24]) + 2.0**-40
    values = np.resize([*draw((331,)), *ties, 1e-7, -0.0, np.nan, -np.inf], (7001, 5))
    x = sb.SparseCOO(np.zeros((1, 7001), int), values.astype(numpy_dtype(source)))
    for target in map(numpy_dtype, DTYPES):
        assert x.astype(target).dtype == target
        assert_same(x.astype(target).values, x.values.astype(target))
    if source != "float16":
        x.values[-1, 3] = -70_000
        with pytest.raises(ValueError, match="channel 3 would overflow float16"):
            x.astype("float16")


@pytest.mark.parametrize("dtype", ["float16", "float32", ">f8", "int32", "complex64"])
@pytest.mark.parametrize(("rows", "channels", "side"), [(3, 1, 1), (9000, 19, 9), (40, 3, 2**40)])
def test_coalesce_gives_each_sites_exact_sum(dtype, rows, channels, side):
    rng = np.random.default_rng(0)
    indices = rng.choice(rng.integers(0, side, 9), (3, rows))
    values = rng.integers(-9, 9, (rows, channels + 1)).astype(dtype)[:, 1:]
    sites, places = np.unique(indices, axis=1, return_inverse=True)
    sums = np.zeros((sites.shape[1], channels), dtype)
    np.add.at(sums, places.ravel(), values)
    merged = sb.SparseCOO(indices, values).coalesce()
    assert (merged.indices.tolist(), merged.values.tolist()) == (sites.tolist(), sums.tolist())


def test_coalesce_names_the_channel_whose_sum_would_overflow():
    with pytest.raises(ValueError, match="channel 1 would overflow float16"):
        sb.SparseCOO([[0, 0]], np.float16([[1, 4e4], [1, 4e4]])).coalesce()


def test_coalesce_sorts_adds_and_drops_stale_maps():
    values = np.float16([[2048], [5], [1], [1]])
    x = sb.SparseCOO([[1, 0, 1, 1], [0, 3, 0, 0]], values, kmaps={"a": 1}, indices_dict={"b": 2})
    merged = x.coalesce()
    assert merged.indices.tolist() == [[0, 1], [3, 0]]
    assert merged.values.tolist() == [[5], [2050]]
    assert (merged.dtype, merged.kmaps, merged.indices_dict) == (np.float16, {}, {})
    assert merged.coalesce() is merged
    assert x.to_dense()[1, 0, 0] == 2050


@pytest.mark.parametrize("rows", [0, 50])
def test_dense_and_scipy_round_trips(rows):
    x = draw_cloud(rows)
    assert_same(x.to_scipy().toarray(), x.to_dense())
    for back in (sb.SparseCOO.from_dense(x.to_dense()), sb.SparseCOO.from_scipy(x.to_scipy())):
        assert (back.shape, back.dtype) == (x.shape, x.dtype)
        assert_same(back.indices, x.coalesce().indices)
        assert_same(back.values, x.coalesce().values)


def test_scipy_keeps_all_zero_sites_and_takes_any_format():
    x = sb.SparseCOO([[0, 2]], np.float16([[0, 0], [1, 2]]))
    assert sb.SparseCOO.from_scipy(x.to_scipy()).values.tolist() == [[0, 0], [1, 2]]
    back = sb.SparseCOO.from_scipy(scipy.sparse.csr_array([[0, 0], [0, 7]]))
    assert (back.indices.tolist(), back.values.tolist()) == ([[1]], [[0, 7]])


def test_to_dense_refuses_an_absurd_size():
    with pytest.raises(ValueError, match="over max_bytes"):
        sb.SparseCOO([[0], [0], [0]], [[1.0]], (10**6, 10**6, 10**6, 1)).to_dense()


def test_pickle_and_repr():
    x = draw_cloud(kmaps={"k": 1}, grid=sb.VoxelGrid(0.5), channel_names=list("abcd"))
    back = pickle.loads(pickle.dumps(x))
    assert_same(back.values, x.values)
    assert repr(back) == (
        "SparseCOO(shape=(2, 9, 9, 9, 4), nnz=50, dtype=float32, "
        "channel_names=('a', 'b', 'c', 'd'), "
        "grid=VoxelGrid(voxel_size=(0.5, 0.5, 0.5), origin=(0.0, 0.0, 0.0)), kmaps=['k'])"
    )
