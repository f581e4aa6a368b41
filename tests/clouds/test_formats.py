"""Small files written here, as people and other programs save them."""

import io
import struct
import tracemalloc

import numpy as np
import pytest

import sparsebn as sb
from tests.support import assert_same

XYZ = [[665187.5, -2.25, 0.125], [4.0, 5.5, 6.0]]
ROWS = "665187.5,-2.25,0.125,7\n4.0,5.5,6.0,8\n"
TEXTS = {
    "plain": "x,y,z,i\n" + ROWS,
    "no header": ROWS,
    "semicolons": ("x,y,z,i\n" + ROWS).replace(",", ";"),
    "decimal commas": ("x,y,z,i\n" + ROWS).replace(",", ";").replace(".", ","),
    "spaces and decimal commas": ROWS.replace(",", " ").replace(".", ","),
    "tabs": ("x,y,z,i\n" + ROWS).replace(",", "\t"),
    "aligned": "  " + ROWS.replace(",", " \t "),
    "padded": ROWS.replace(",", " , "),
    "windows": "\ufeff" + ("x,y,z,i\n" + ROWS).replace("\n", "\r\n"),
    "comments": "# made 2020 1 2 3\n\nx,y,z,i\n" + ROWS.replace("\n", "\n# note\n\n"),
    "title": "Site survey\n\nX,Y,Z,i\n" + ROWS + ",,,\n",
    "quoted": '"X (m)","Y (m)","Z (m)","i"\n"665187.5","-2.25","0.125","7"\n"4","5.5","6","8"',
    "cloudcompare": "//X,Y,Z,i\n2\n" + ROWS,
    "commented header": "# x y z i\n" + ROWS.replace(",", " "),
    "reversed": "i,z,y,x\n7,0.125,-2.25,665187.5\n8,6,5.5,4\n",
    "count": "2\n" + ROWS.replace(",", " "),
    "trailing delimiters": ("x,y,z,i\n" + ROWS).replace("\n", ",\n"),
    "other order": ",name,Easting,Northing,Elevation,i\n"
    "0,a b,665187.5,-2.25,0.125,7\n1,c,4,5.5,6,8\n",
}


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return sb.read_points(tmp_path / name)


@pytest.mark.parametrize("style", TEXTS)
def test_text_as_people_save_it(tmp_path, style):
    cloud = read(tmp_path, "POINTS.CSV", TEXTS[style])
    assert (cloud.xyz.tolist(), cloud.dropped) == (XYZ, 0)
    assert cloud.features(list(cloud.fields)[-1:]).tolist() == [[7], [8]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds three numbers"),
        ("a,b,c,d\n" + ROWS, "does not say which columns are x, y and z"),
        ("x,y,z\n" + ROWS, "names 3 columns, but it has 4"),
        ("x,y,z,z\n" + ROWS, "more than one field is called 'z'"),
        ("3\n" + ROWS, "holds 2 of 3 points"),
        (ROWS[:-7], "truncated"),
        ("1 2 3\n4 5\n6 7 8\n", "point 2, column 3 holds ''"),
        (ROWS + "1,2,3,4,5\n", "Expected 4 fields in line 3"),
        (ROWS + "1,oops,3,4\n", "point 3, column 2 holds 'oops'"),
        ("1,234;5,678;9,012\n", "decimals or thousands"),
        ("x,y,z\n1,,3\n4,5,6\n", "its first row, '1,,3', does not hold three numbers"),
        ("1,2,3,4x\n" + ROWS, "point 1, column 4 holds '4x'"),
        (ROWS.encode("utf-16"), "not UTF-8"),
    ],
)
def test_unclear_text_names_the_cause(tmp_path, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, "points.txt", content)


def test_spreadsheet_errors_are_missing_values_not_comments(tmp_path):
    cloud = read(
        tmp_path, "points.csv", "x,y,z,i,empty\n" + (ROWS + "#N/A,1,2,3\n").replace("\n", ",\n")
    )
    assert (cloud.xyz.tolist(), cloud.dropped, list(cloud.fields)[3:]) == (XYZ, 1, ["i", "empty"])


def pcd(encoding, points=2):
    fields = [(axis, "<f8") for axis in "xyz"] + [("rgb", "<u4"), ("_", "u1", 3), ("ü/v", "<i2", 2)]
    rows = np.array([(*xyz, 0x010203, (0, 0, 0), (-1, 9)) for xyz in XYZ], fields)
    header = (
        "# .PCD\n#\n#\nVERSION 0.7\nFIELDS x y z rgb _ ü/v\nSIZE 8 8 8 4 1 2\nTYPE F F F U U I\n"
        f"COUNT 1 1 1 1 3 2\nWIDTH {points}\nHEIGHT 1\nPOINTS {points}\nDATA {encoding}\n"
    ).encode()
    if encoding == "ascii":
        return header + "".join(f"{x}\t{y}  {z} 66051 0 0 0 -1 9 \r\n" for x, y, z in XYZ).encode()
    if encoding == "binary":
        return header + rows.tobytes()
    by_field = b"".join(rows[name].tobytes() for name in rows.dtype.names)
    packed = pytest.importorskip("lzf").compress(by_field, 1000)
    return header + struct.pack("<II", len(packed), len(by_field)) + packed


def ply(encoding, points=2):
    properties = "".join(f"property double {axis}\n" for axis in "xyz") + "property uchar red\n"
    header = f"ply\nformat {encoding} 1.0\nelement vertex {points}\n{properties}end_header\n"
    if encoding == "ascii":
        return (header + "".join(f"{x} {y} {z} 200\n" for x, y, z in XYZ)).encode()
    order = ">" if "big" in encoding else "<"
    return header.encode() + b"".join(struct.pack(f"{order}dddB", *xyz, 200) for xyz in XYZ)


def npy(encoding, points=2):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"descr": "<f8", "fortran_order": False, "shape": (points, 3)}
    )
    return file.getvalue() + np.array(XYZ).tobytes()


FILES = [(pcd, encoding) for encoding in ("ascii", "binary", "binary_compressed")]
FILES += [(ply, encoding) for encoding in ("ascii", "binary_little_endian", "binary_big_endian")]
FILES += [(npy, "")]


@pytest.mark.parametrize(("write", "encoding"), FILES)
def test_every_field_arrives(tmp_path, write, encoding):
    cloud = read(tmp_path, f"points.{write.__name__}", write(encoding))
    assert cloud.xyz.tolist() == XYZ
    assert {name: column[1] for name, column in list(cloud.fields.items())[3:]} == {
        pcd: {"red": 1, "green": 2, "blue": 3, "ü/v_0": -1, "ü/v_1": 9},
        ply: {"red": 200},
        npy: {},
    }[write]


@pytest.mark.parametrize(("write", "encoding"), FILES)
def test_truncation_and_false_counts_are_refused_in_little_memory(tmp_path, write, encoding):
    name = f"points.{write.__name__}"
    read(tmp_path, name, write(encoding))
    tracemalloc.start()
    for content in (write(encoding)[:-8], write(encoding, 3), write(encoding, 2 * 10**9), b""):
        with pytest.raises(ValueError, match=f"cannot read .*{name}"):
            read(tmp_path, name, content)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5e6


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(("write", "encoding"), [*FILES, (None, "")])
def test_a_mutated_file_is_read_or_refused(tmp_path, write, encoding):
    whole = np.frombuffer(write(encoding) if write else TEXTS["cloudcompare"].encode(), np.uint8)
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(300):
        mutated = whole.copy()
        mutated[rng.integers(len(whole), size=2)] = rng.choice(list(b'019 \n-.,"eF\0\xff'), 2)
        try:
            outcomes.add(
                len(read(tmp_path, f"x.{write.__name__ if write else 'csv'}", mutated.tobytes()))
                <= 4
            )
        except ValueError as error:
            outcomes.add(str(error)[:11])
    assert outcomes == {True, "cannot read"}


def test_tables_in_place_of_a_file():
    frame = pytest.importorskip("pandas").DataFrame(XYZ, columns=["X", "Y", "Z"])
    frame = frame.assign(label=[3, 4], name=["a", "b"], depth=np.float32([1, 2]))
    for table in (frame, frame.to_records(index=False), frame.to_dict("list")):
        cloud = sb.read_points(table)
        assert_same(cloud.xyz, XYZ)
        assert cloud.voxelize(1).channel_names == ("x", "y", "z", "depth")
