"""Files with wild numbers in them, read by a process that has little memory to spare."""

import json
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import sparsebn as sb
from tests.clouds import test_formats as formats
from tests.clouds.test_readers import write_las
from tests.support import draw_cloud, run_python

SPARE_BYTES = 1 << 30
WILD = [b"0", b"-1", b"65535", b"2000000000", b"9" * 30, b"1e99", b"null", b"[]", b'""']


def with_wild_numbers(text):
    """Each number in turn, replaced by each wild one."""
    for number in list(re.finditer(rb"\d+", text))[:40]:
        for wild in WILD:
            yield text[: number.start()] + wild + text[number.end() :]


def saved_files():
    x = draw_cloud(9, grid=sb.VoxelGrid(1))
    sb.KernelMap.of(x, 3, 2, key="map")
    sb.save("x.npz", x, sb.BatchNorm(4))
    arrays = dict(np.load("x.npz"))
    header = json.loads(arrays.pop("sparsebn").item())
    for text in with_wild_numbers(json.dumps(header).encode()):
        np.savez("x.npz", sparsebn=text.decode(), **arrays)
        yield sb.load, "x.npz"
        yield sb.load_layer, "x.npz"


def point_files():
    contents = [(write.__name__, write(encoding)) for write, encoding in formats.FILES]
    for suffix, content in [*contents, ("csv", formats.TEXTS["cloudcompare"].encode())]:
        for text in with_wild_numbers(content):
            Path(f"x.{suffix}").write_bytes(text)
            yield sb.read_points, f"x.{suffix}"
    for path in Path("x.las"), Path("x.laz"):
        write_las(path, 9)
        whole = path.read_bytes()
        for place in range(len(whole)):
            path.write_bytes(whole[:place] + b"\x7f" + whole[place + 1 :])
            yield sb.read_points, path


def fuzz():
    import resource

    def read(function, path):
        try:
            function(path)
        except ValueError as error:
            return "out of memory" if "MemoryError" in str(error) else "refused"
        return "read"

    warnings.simplefilter("ignore")
    for module in ("pandas", "charset_normalizer", "laspy"):
        __import__(module)
    read(*next(saved_files()))
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_BYTES,) * 2)
    for files in (saved_files, point_files):
        print(sorted({read(*file) for file in files()}))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_each_file_is_read_or_refused_within_a_memory_cap(tmp_path):
    for package in ("pandas", "charset_normalizer", "laspy", "lzf"):
        pytest.importorskip(package)
    code = f"import os, tests.test_fuzz as t; os.chdir({str(tmp_path)!r}); t.fuzz()"
    assert run_python(code, RAYON_NUM_THREADS="1").splitlines() == ["['read', 'refused']"] * 2
