import io
import re

import numpy as np
import pytest

import sparsebn as sb
from tests.support import assert_close, draw_cloud

NAMES = ["<script>alert(1)</script>", r"$\nonsense$", "_a&b", "z"]


def cells(html):
    return re.findall(r"<t[hd]>(.*?)</t[hd]>", html)


def test_html_shows_the_facts_and_keeps_names_as_text():
    x = draw_cloud(channel_names=NAMES, kmaps={"<i>": 1})
    for html in (x._repr_html_(), sb.batch_norm_coo(x)._repr_html_()):
        assert set(re.findall(r"<(\w+)", html)) == {"b", "div", "table", "tr", "th", "td"}
        assert {"&lt;script&gt;alert(1)&lt;/script&gt;", "&lt;i&gt;", "(2, 9, 9, 9, 4)"} <= set(
            cells(html)
        )
        assert_close(float(cells(html)[cells(html).index("z") + 1]), x.values[:, 3].mean())


def test_html_of_odd_things():
    assert "68 more" in cells(sb.BatchNorm(100)._repr_html_())
    assert "(3, 2)" in cells(sb.batch_norm(np.ones((3, 2)))._repr_html_())
    for x in (draw_cloud(0), draw_cloud(dtype=int)):
        assert "mean" not in cells(x._repr_html_())


@pytest.fixture
def ax():
    return pytest.importorskip("matplotlib.figure").Figure().subplots()


def test_the_cloud_is_seen_from_above_in_world_coordinates(ax):
    xyz = [[100.5, 0.5, 9.5], [100.5, 0.5, 0.5], [102.5, 1.5, 0.5]]
    x = sb.voxelize(xyz, [[1], [2], [3]], 1, names=[NAMES[1]])
    assert sb.plot_cloud(x, NAMES[1], ax) is ax
    (image,) = ax.images
    assert image.get_array().filled(0).tolist() == [[1, 0, 0], [0, 0, 3]]
    assert image.get_extent() == [100, 103, 0, 2]
    ax.figure.savefig(io.BytesIO())  # As mathematics, the name would not parse.


def test_distributions(ax):
    x = draw_cloud(channel_names=NAMES)
    y = sb.batch_norm_coo(x).y
    assert sb.plot_distributions(x, y, ax) is ax
    assert [label.get_text() for label in ax.get_yticklabels()] == NAMES
    for medians, cloud in zip(ax.lines, (x, y), strict=True):
        assert_close(medians.get_xdata(), np.median(cloud.values, axis=0))
    ax.figure.savefig(io.BytesIO())


def test_nothing_to_draw_and_an_unknown_channel(ax):
    assert not sb.plot_cloud(draw_cloud(0), ax=ax).images
    with pytest.raises(ValueError, match="one of the channels"):
        sb.plot_cloud(draw_cloud(), "height", ax)
