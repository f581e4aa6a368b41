import re

import numpy as np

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
    assert "mean" not in cells(draw_cloud(0)._repr_html_())
    assert "maximum" in cells(draw_cloud(dtype=int)._repr_html_())


def test_a_clouds_table():
    fields = {"x": [5403000.25, 5403001.75], "y": [0, 0], "z": [1, 3], NAMES[0]: [np.nan, 4]}
    html = sb.PointCloud(fields | {"note": ["<a>", None]}, crs='PROJCS["<i>"]')._repr_html_()
    assert set(re.findall(r"<(\w+)", html)) == {"b", "div", "table", "tr", "th", "td"}
    assert np.reshape(cells(html)[4:], (-1, 7)).tolist() == [
        ["field", "type", "mean", "deviation", "minimum", "maximum", "missing"],
        ["x", "float64", "5403001", "0.75", "5403000.25", "5403001.75", "0"],
        ["y", "int64", "0", "0", "0", "0", "0"],
        ["z", "int64", "2", "1", "1", "3", "0"],
        ["&lt;script&gt;alert(1)&lt;/script&gt;", "float64", "4", "0", "4", "4", "1"],
        ["note", "object", "", "", "", "", "1"],
    ]
