import io

import numpy as np
import pytest

import sparsebn as sb
from tests.support import assert_close, draw_cloud

matplotlib = pytest.importorskip("matplotlib")

MATHS = r"$\nonsense$"  # As mathematics, it would not parse.
XYZ = [[100.5, 0.5, 9.5], [100.5, 0.5, 0.5], [102.5, 1.5, 0.5]]


@pytest.fixture
def ax():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    yield figure.subplots()
    figure.savefig(io.BytesIO(), dpi=20)


def drawn(ax):
    """The colours of the pixels that have one, from the lower left."""
    picture = np.asarray(ax.images[0].get_array())
    return picture[picture[..., 3] > 0][:, :3]


def test_the_cloud_is_seen_from_above_in_world_coordinates(ax):
    x = sb.voxelize(XYZ, [[0.5], [2], [3]], 1, names=[MATHS])
    assert sb.plot_cloud(x, MATHS, ax) is ax
    assert ax.images[0].get_array()[..., 3].tolist() == [[1, 0, 0], [0, 0, 1]]
    assert ax.images[0].get_extent() == [100, 103, 0, 2]
    assert_close(drawn(ax), matplotlib.colormaps["viridis"]([0.0, 1.0])[:, :3])


@pytest.mark.parametrize("white", [1.0, 255, 65535])
def test_true_colour(ax, white):
    red, green, blue = np.array([[1, 0, 0.2], [0, 1, 0], [0, 0.4, 1]]).T * white
    sb.plot_cloud(sb.read_points(XYZ).with_fields(red=red, green=green, blue=blue), ax=ax)
    assert_close(drawn(ax), [[1, 0, 0.2], [0, 0.4, 1]])


@pytest.mark.parametrize(
    ("name", "values", "legend"),
    [
        ("classification", [6, 40, 2], ["2 ground", "40", "6 building"]),
        ("predicted", [6, 2, np.nan], ["missing", "2", "6"]),
        ("note", [MATHS, "b", "_a"], ["_a", "b", MATHS]),
    ],
)
def test_classes_have_a_legend_in_their_colours(ax, name, values, legend):
    sb.plot_cloud(sb.read_points(XYZ).with_fields(**{name: values}), name, ax)
    texts = [text.get_text() for text in ax.get_legend().get_texts()]
    shades = dict(zip(texts, ax.get_legend().get_patches(), strict=True))
    assert sorted(texts) == sorted(legend)
    assert_close(drawn(ax), [shades[legend[n]].get_facecolor()[:3] for n in (2, 0)])


def test_each_cloud_of_a_batch_has_its_own_panel(ax):
    clouds = [sb.read_points(points).voxelize(1) for points in (XYZ, XYZ[:1])]
    sb.plot_cloud(sb.stack(clouds), "z", ax)
    assert [len(drawn(panel)) for panel in ax.figure.axes[1:]] == [2, 1]
    last = ax.figure.axes[-1]
    (bar,) = last.child_axes
    ax.figure.draw_without_rendering()
    assert bar.get_window_extent().x0 > last.get_window_extent().x1


def test_a_stray_does_not_shrink_the_picture(ax):
    xyz = np.vstack([np.random.default_rng(0).uniform(5000, 5010, (99, 3)), [0, 0, 0]])
    sb.plot_cloud(sb.read_points(xyz), ax=ax)
    np.testing.assert_allclose(ax.images[0].get_extent(), [5000, 5010] * 2, atol=0.5)
    assert ax.texts[0].get_text() == "1 far away not shown"


def test_each_channel_has_its_own_histograms(ax):
    values = np.arange(100.0)
    fields = {"x": 5e6 + values, "y": values, "z": values, MATHS: np.where(values, 0.5, np.nan)}
    before = sb.PointCloud(fields)
    after = before.with_fields(x=values / 50 - 1, **{MATHS: before[MATHS] * 0})
    assert sb.plot_distributions(before, after, ax) is ax
    panels = ax.figure.axes[1:]
    assert [panel.get_ylabel() for panel in panels[::2]] == ["x", MATHS]
    for panel, column in zip(panels, (fields["x"], after["x"], [0.5] * 99, [0] * 99), strict=True):
        counts, edges, _ = panel.patches[0].get_data()
        assert counts.tolist() == np.histogram(column, edges)[0].tolist()
        assert counts.sum() == len(column)
        assert np.ptp(edges) <= max(1.1 * np.ptp(column), 2)
    assert panels[-1].texts[0].get_text() == "1 missing"


def test_nothing_to_draw_and_an_unknown_channel(ax):
    assert not sb.plot_cloud(draw_cloud(0), ax=ax).images
    assert not sb.plot_cloud(sb.read_points(XYZ).with_fields(label=1)[:0], "label", ax).images
    with pytest.raises(ValueError, match="one of the channels"):
        sb.plot_cloud(draw_cloud(), "height", ax)
    with pytest.raises(ValueError, match="before has 4 channels, but after has 3"):
        sb.plot_distributions(draw_cloud(), draw_cloud(channels=3), ax)
