import pickle
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest

import sparsebn as sb
from sparsebn.dtypes import PRECISIONS, numpy_dtype
from sparsebn.jit import single_threaded
from tests.support import DTYPES, assert_close, assert_same, draw, f64, run_python


def with_holes(shape, seed=0, dtype="float64"):
    values = draw(shape, seed)
    values[np.random.default_rng(seed).random(shape) < 0.1] = np.nan
    return values.astype(numpy_dtype(dtype))


def standardized(values):
    wide = f64(values)
    return (wide - np.nanmean(wide, axis=0)) / np.nanstd(wide, axis=0)


def exact_moments(column):
    numbers = [Fraction(number) for number in column[~np.isnan(column)].tolist()]
    mean = sum(numbers) / len(numbers)
    return mean, sum((number - mean) ** 2 for number in numbers) / len(numbers)


@pytest.fixture
def cloud():
    rng = np.random.default_rng(0)
    x, y, z = (draw((400, 3)) * [50, 20, 2] + [636_000, 849_000, 400]).T
    line = rng.choice(np.uint16([7326, 7331]), 400)
    fields = {
        "intensity": (rng.integers(0, 200, 400) * (1 + 9 * (line == 7331))).astype(np.uint16),
        "range": with_holes((400, 1), 1, "float32")[:, 0],
        "classification": rng.choice(np.uint8([2, 6]), 400),
        "gps_time": 3e8 + rng.random(400),
        "line": line,
    }
    return sb.PointCloud({"x": x, "y": y, "z": z} | fields, crs="EPSG:25832")


@pytest.mark.parametrize("shape", [(9, 1), (1000, 3), (333, 16), (500, 70), (70_001, 5)], ids=str)
@pytest.mark.parametrize("order", "CF")
def test_missing_values_are_skipped_and_stay_missing(shape, order):
    values = np.asarray(with_holes(shape), order=order)
    values.flags.writeable = False
    scaler = sb.Scaler().fit(values)
    assert_close(scaler.mean_, np.nanmean(values, axis=0), 1e-12)
    assert_close(scaler.scale_, np.nanstd(values, axis=0), 1e-12)
    assert_same(scaler.data_min_, np.nanmin(values, axis=0))
    assert_same(scaler.data_max_, np.nanmax(values, axis=0))
    assert_same(scaler.n_missing_, np.isnan(values).sum(axis=0))
    assert_close(scaler.transform(values), standardized(values), 1e-12)
    assert_close(scaler.inverse_transform(scaler.transform(values)), values, 1e-14)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("by", [None, 3])
def test_floats_keep_their_dtype_and_the_accuracy_guarantee(dtype, by):
    values = with_holes((500, 4), dtype=dtype)
    values[:, 3] = 1
    scaled = sb.Scaler([0, 1, 2], by=by).fit_transform(values)
    assert scaled.dtype == values.dtype
    assert_close(scaled[:, :3], standardized(values[:, :3]), PRECISIONS[dtype].tolerance)


@pytest.mark.parametrize("by", [None, 4])
def test_hard_columns_are_exact_whole_or_in_tiles(by):
    values = with_holes((5000, 5))
    values[:, 0] = 3e8 + 1e-3 * values[:, 0]
    values[::4, 1] += 1e9  # All that a sample of every fourth row sees.
    values[:, 2] *= 1e-30
    values[:4000, 3], values[:, 4] = np.nan, 5
    tiles = np.split(values, [0, 1, 700, 700, 4500])
    for data in (values, tiles, iter(tiles[::-1])):
        scaler = sb.Scaler(range(4), by=by).fit(data)
        scaled = scaler.transform(values)
        for channel in range(4):
            mean, variance = exact_moments(values[:, channel])
            assert scaler.var_.ravel()[channel] == pytest.approx(float(variance), 1e-12, 0)
            row = np.nanargmax(values[:, channel])
            expected = float(Fraction(values[row, channel]) - mean) / float(variance) ** 0.5
            assert scaled[row, channel] == pytest.approx(expected, 1e-12)


@pytest.mark.parametrize("by", [None, 2])
def test_threads_do_not_change_a_bit(by):
    values = with_holes((100_000, 3))
    values[:, 2] = np.arange(100_000) % 7
    with single_threaded():
        alone = sb.Scaler(by=by).fit_transform(values)
    assert_same(sb.Scaler(by=by).fit_transform(values), alone)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_constant_channel_becomes_zero_and_comes_back(dtype):
    values = np.full((3001, 2), [0.1, 636_546.4], dtype)
    scaler = sb.Scaler(shared=[(0, 1)]).fit(np.array_split(values, 7))
    assert scaler.scale_.tolist() == [1, 1]
    assert not scaler.transform(values).any()
    assert_same(scaler.inverse_transform(scaler.transform(values)), values)


def test_a_cloud_keeps_all_that_is_not_scaled(cloud):
    scaler = sb.Scaler().fit(cloud)
    scaled = scaler.transform(cloud)
    assert scaler.features_ == ("x", "y", "z", "intensity", "range")
    assert (list(scaled.fields), scaled.crs) == (list(cloud.fields), cloud.crs)
    assert all(scaled[name] is cloud[name] for name in ("classification", "gps_time", "line"))
    assert (scaled["intensity"].dtype, scaled["range"].dtype) == (np.float64, np.float32)
    assert_close(scaled.features(scaler.features_), standardized(cloud.features(scaler.features_)))
    assert_close(scaled.xyz, standardized(cloud.xyz), 1e-9)
    assert_close(scaler.inverse_transform(scaled).xyz, cloud.xyz, 1e-15)


def test_a_frame_keeps_its_index_and_its_other_columns(cloud):
    pandas = pytest.importorskip("pandas")
    frame = cloud.to_pandas().assign(site="east").set_axis([5] * 400)
    frame["intensity"] = frame["intensity"].astype("UInt16").mask(frame["line"] == 7331)
    before, scaler = frame.copy(), sb.Scaler().fit(frame)
    scaled = scaler.transform(frame.iloc[:, ::-1])
    assert scaler.features_ == sb.Scaler().fit(cloud).features_
    assert list(scaled) == list(frame)[::-1]
    others = ["classification", "gps_time", "line", "site"]
    pandas.testing.assert_frame_equal(scaled[others], frame[others])
    assert_close(scaled["intensity"], standardized(frame["intensity"].astype(float)), 1e-12)
    scaled.iloc[0, 1] = 0
    pandas.testing.assert_frame_equal(frame, before)
    reordered = sb.Scaler().fit(cloud.xyz).transform(pandas.DataFrame(cloud.xyz)[[2, 0, 1]])
    assert_close(reordered[[0, 1, 2]], standardized(cloud.xyz), 1e-9)
    table = pandas.DataFrame({"age": [1, 3], "label": [0, 1], "ok": [True, False]})
    assert sb.Scaler().fit(table).features_ == ("age",)


def test_voxels_keep_their_sites_and_labels(cloud):
    x = cloud.voxelize(20, ["z", "classification", "range"])
    scaler = sb.Scaler().fit(x)
    y = scaler.transform(x)
    assert (y.indices is x.indices, y.grid, y.channel_names) == (True, x.grid, x.channel_names)
    assert_same(y.values[:, 1], x.values[:, 1])
    assert_close(y.values[:, ::2], standardized(x.values[:, ::2]), 1e-12)
    assert_same(scaler.transform(cloud.voxelize(20, ["range", "z"])).values, y.values[:, ::-2])
    assert_close(scaler.transform(cloud)["z"], (cloud["z"] - scaler.mean_[0]) / scaler.scale_[0])


def test_tensors_and_masked_arrays_come_back_as_such():
    masked = np.ma.masked_equal([[1], [-9999], [3]], -9999)
    assert sb.Scaler().fit_transform(masked).tolist() == [[-1], [None], [1]]
    torch = pytest.importorskip("torch")
    scaled = sb.Scaler().fit_transform(torch.tensor([[1], [3]], dtype=torch.bfloat16))
    assert (scaled.dtype, scaled.tolist()) == (torch.bfloat16, [[-1], [1]])


def test_a_bare_matrix_is_taken_only_where_its_order_is_plain(cloud):
    scaler = sb.Scaler(["z", "x"]).fit(cloud)
    assert_close(scaler.transform(cloud.features(["z", "x"])), standardized(cloud.xyz[:, ::-2]))
    with pytest.raises(ValueError, match=r"could be \['x', 'z'\] or \['z', 'x'\]"):
        scaler.fit(cloud.voxelize(5, ["x", "z"])).transform(np.ones((1, 2)))
    with pytest.raises(ValueError, match="was fitted on a matrix"):
        sb.Scaler().fit(np.ones((1, 8))).transform(cloud)


@pytest.mark.parametrize(
    "relabel", [np.asarray, np.float32, lambda n: n * -1e7 + 0.5, lambda n: n.astype(str)]
)
def test_each_group_has_its_own_statistics(cloud, relabel):
    cloud = cloud.with_fields(line=relabel(cloud["line"]))
    parts = [cloud["line"] == line for line in np.unique(cloud["line"])]
    scaler = sb.Scaler(["intensity", "range"], by="line").fit(cloud[part] for part in parts[::-1])
    assert scaler.groups_ == tuple(np.unique(cloud["line"]).tolist())
    scaled, values = scaler.transform(cloud), cloud.features(scaler.features_)
    for group, part in enumerate(parts):
        assert_close(scaler.mean_[group], np.nanmean(f64(values[part]), axis=0), 1e-12)
        assert_close(scaled[part].features(scaler.features_), standardized(values[part]))
    assert_close(scaler.inverse_transform(scaled)["intensity"], cloud["intensity"], 1e-12)
    assert len(scaler.transform(cloud[:0])) == 0


@pytest.mark.parametrize("groups", [3, 20_000])
@pytest.mark.parametrize("kind", ["int64", "category", "string"])
def test_groups_agree_with_pandas(groups, kind):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(with_holes((70_000, 2)) + 1e3, columns=["a", "b"])
    frame["g"] = pandas.Series(np.random.default_rng(0).integers(-1, groups, 70_000)).astype(kind)
    frame.loc[1000:9000, "g"] = frame["g"][0]  # A long run, with one stranger in it.
    frame.loc[5000, "g"] = frame["g"][1]
    grouped = frame.groupby("g", observed=True)
    deviation = grouped.transform("std", ddof=0).replace(0, 1)
    expected = (frame[["a", "b"]] - grouped.transform("mean")) / deviation
    assert_close(sb.Scaler(by="g").fit_transform(frame)[["a", "b"]], expected, 1e-7)


def test_a_shared_scale_keeps_shapes(cloud):
    scaler = sb.Scaler(shared=[("x", "y", "z")]).fit(cloud)
    scale = np.sqrt(cloud.xyz.var(axis=0).mean())
    assert_close(scaler.transform(cloud).xyz, (cloud.xyz - cloud.xyz.mean(axis=0)) / scale, 1e-9)
    assert_close(scaler.scale_[3], cloud["intensity"].std(), 1e-12)
    uncentred = sb.Scaler(shared=("x", "y", "z"), with_mean=False).fit_transform(cloud)
    assert_close(uncentred.xyz, cloud.xyz / scale, 1e-12)


def test_narrow_results_are_restored_in_full_width(cloud):
    scaler = sb.Scaler(dtype="float16").fit(cloud)
    scaled = scaler.transform(cloud)
    restored = scaler.inverse_transform(scaled)
    assert [part[name].dtype for part in (scaled, restored) for name in ("x", "range")] == [
        *("float16", "float16", "float64", "float32")
    ]
    assert abs(restored["x"] - cloud["x"]).max() < 2e-3 * scaler.scale_[0]
    with pytest.raises(ValueError, match=r"'z' lies so far .* overflows float16"):
        scaler.transform(cloud.with_fields(z=1e9))
    with pytest.raises(ValueError, match="would round data's column 0, which is not scaled"):
        sb.Scaler([2], dtype="float32").fit_transform(cloud.xyz)


def test_a_channel_without_values_stays_missing_but_takes_no_new_ones(cloud):
    holed = cloud.with_fields(range=np.where(cloud["line"] == 7326, np.nan, cloud["range"]))
    scaler = sb.Scaler(by="line").fit(holed)
    assert_same(np.isnan(scaler.transform(holed)["range"]), np.isnan(holed["range"]))
    with pytest.raises(ValueError, match="values for 'range' in the group 7326"):
        scaler.transform(cloud)


def test_the_first_tile_may_be_empty(cloud):
    scaler = sb.Scaler(by="line").partial_fit(cloud[:0]).partial_fit(cloud)
    assert_same(scaler.mean_, sb.Scaler(by="line").fit(cloud).mean_)


def test_a_refused_tile_changes_nothing(cloud):
    scaler = sb.Scaler(by="line").fit(cloud)
    state = pickle.dumps(scaler)
    with pytest.raises(ValueError, match=r"infinity.* \['range'\]"):
        scaler.partial_fit([cloud, cloud.with_fields(range=np.inf)])
    with pytest.raises(ValueError, match=r"lacks the features \['intensity', 'range'\]"):
        scaler.partial_fit(sb.PointCloud({axis: cloud[axis] for axis in "xyz"}))
    with pytest.raises(ValueError, match=r"groups \[9\] in by='line'.* \[7326, 7331\]"):
        scaler.transform(cloud.with_fields(line=9))
    with pytest.raises(ValueError, match="by='line' is missing in 400 rows"):
        scaler.transform(cloud.with_fields(line=np.nan))
    assert pickle.dumps(scaler) == state
    assert_same(pickle.loads(state).transform(cloud).xyz, scaler.transform(cloud).xyz)


@pytest.mark.parametrize("role", ["features", "by", "shared", "dtype"])
@pytest.mark.parametrize(
    "wrong", ["colour", 1.5, [], [["z"], "z"], {"a": 1}, True, np.int8], ids=str
)
def test_a_wrong_argument_is_named(cloud, role, wrong):
    if (role, wrong) == ("shared", []):
        wrong = [()]
    with pytest.raises((TypeError, ValueError), match=role):
        sb.Scaler(**{role: wrong}).fit(cloud)


@pytest.mark.parametrize(
    "data", [None, "tile.laz", 3, {"x": [1]}, [], [1, 2], [["a"]], [[1], [2, 3]], np.ones((0, 2))]
)
def test_wrong_data_is_named(data):
    fitted = sb.Scaler().fit([[1.0]])
    for method in (sb.Scaler().fit, sb.Scaler().fit_transform, fitted.inverse_transform):
        with pytest.raises((TypeError, ValueError), match="data"):
            method(data)
    with pytest.raises(ValueError, match="call fit first"):
        sb.Scaler().transform([[1.0]])


def test_a_generator_is_held_one_tile_at_a_time():
    sb.Scaler().fit(np.ones((9, 4)))
    tracemalloc.start()
    sb.Scaler().fit(np.full((100_000, 4), float(n)) for n in range(5))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * 100_000 * 4 * 8


def test_the_notebook_table():
    x = sb.SparseCOO([[0, 1, 2]], [[2, 7], [np.nan, 7], [6, 7]], channel_names=["<i>", "line"])
    html = sb.Scaler(by="line").fit(x)._repr_html_()
    assert "<th>&lt;i&gt; in 7.0</th><td>4</td><td>2</td><td>2</td><td>6</td><td>1</td>" in html
    assert "not yet" in sb.Scaler()._repr_html_()


def test_it_needs_neither_scikit_learn_nor_pandas():
    code = """
        import sys, sparsebn as sb
        sys.modules["sklearn"] = sys.modules["pandas"] = None
        print(sb.Scaler().fit_transform([[1], [3]]).tolist())
    """
    assert run_python(code) == "[[-1.0], [1.0]]"


@pytest.mark.parametrize("axes", [["X", "Y", "Z"], ["Easting", "Northing", "Elevation"]])
def test_a_frame_with_coordinates_under_other_names_is_a_cloud(axes):
    columns = [*axes, "Intensity", "ReturnNumber", "GpsTime"]
    frame = pytest.importorskip("pandas").DataFrame(np.eye(6), columns=columns)
    assert sb.Scaler().fit(frame).features_ == (*axes, "Intensity")
