"""Small files written here, as people and other programs save them."""

import csv
import io
import struct
import tracemalloc
import warnings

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
    "numbers in the title": "Survey of 12 03 2020\nOrigin,10,20,30\nx,y,z,i\n" + ROWS,
    "matlab": "% x y z i\n" + ROWS.replace(",", " "),
    "remarks": ROWS.replace("\n", " # a remark, with a comma\n"),
    "a quote in a comment": "x,y,z,i\n" + ROWS.replace("\n", '\n# a 5" pipe,"open\n'),
    "a point commented out": "x,y,z,i\n#1,2,3,4\n" + ROWS + "//5,6,7,8\n",
    "units": "x,y,z,i\nm,m,m,-\n" + ROWS,
    "units between spaces": "X [m] Y [m] Z [m] i\n" + ROWS.replace(",", " "),
    "a comment of three words": "# made by me\n" + ROWS.replace(",", " "),
    "introduced header": "# Columns: x y z i\n" + ROWS,
    "hash in the header": "x,y,z,# returns\n" + ROWS,
    "numbers in the header": "x,y,z,550\n" + ROWS,
    "old mac": ("x,y,z,i\n" + ROWS).replace("\n", "\r"),
    "paraview": '"Points:0","Points:1","Points:2","i"\n' + ROWS,
    "arcgis": "POINT_X,POINT_Y,POINT_Z,i\n" + ROWS,
    "survey": "E,N,H,i\n" + ROWS,
    "veloview": "Points_m_XYZ:0,Points_m_XYZ:1,Points_m_XYZ:2,i\n" + ROWS,
    "ros": "field.x,field.y,field.z,i\n" + ROWS,
    "receiver": "Grid Easting_usft,Grid Northing_usft,Ell. Ht,i\n" + ROWS,
    "zone": "X_UTM,Y_UTM,Z value,i\n" + ROWS,
    "plain before decorated": "X,Y,Z,X_UTM\n" + ROWS,
    "local tangent plane": "East,North,Up,Height\n" + ROWS,
    "german comment": "# Nord Ost Hoehe i\n-2.25 665187.5 0.125 7\n5.5 4 6 8\n",
    "blank eastings": "Easting,Northing,Elevation,Lon,Lat,Ellipsoidal height,i\n"
    + "".join(f",,,{row}\n" for row in ROWS.split()),
    "height beside elevation": "East_m,North_m,Elev_m,Height\n" + ROWS,
    "two scans": "1\n" + ROWS.replace("\n", "\n1\n", 1).replace(",", " "),
    "unicode text": ("x,y,z,Höhe\n" + ROWS).replace(",", "\t").encode("utf-16"),
    "other order": ",name,Easting,Northing,Elevation,i\n"
    "0,a b,665187.5,-2.25,0.125,7\n1,c,4,5.5,6,8\n",
}


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return sb.read_points(tmp_path / name, **options)


@pytest.mark.parametrize("style", TEXTS)
def test_text_as_people_save_it(tmp_path, style):
    cloud = read(tmp_path, "POINTS.CSV", TEXTS[style])
    assert (cloud.xyz.tolist(), cloud.dropped) == (XYZ, 0)
    assert cloud.features(list(cloud.fields)[-1:]).tolist() == [[7], [8]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds three numbers"),
        ("name,x,y,z\na,1,2,3\nTotal,1,2,3\n", "its last row is a 'Total'"),
        ('x,y,z\n"1,234.5",2,3\n', "without grouping"),
        ("1001 412000 5300000 101\n1005 412010 5300020 102\n", "a point's number or name"),
        ("x,y\n1.5,2,3\n", "names 2 columns, but it has 3"),
        pytest.param("1" * 10**5 + "x 2 3\n", "holds three numbers", id="a long cell"),
        ('x,y,z\n"1,234.5","2,345.5",3\n4,5,6\n', "point 1, column 1 holds '1,234.5'"),
        ("a,b,c,d\n" + ROWS, "does not say which columns are x, y and z"),
        ("x,y,z\n" + ROWS, "names 3 columns, but it has 4"),
        ("x,y,z,z\n" + ROWS, "more than one field is called 'z'"),
        ("3\n" + ROWS, "holds 2 of 3 points"),
        (ROWS[:-7], "truncated"),
        ("1 2 3\n4 5\n6 7 8\n", "point 2, column 3 holds ''"),
        (ROWS + "1,2,3,4,5\n", "Expected 4 fields in line 3"),
        (ROWS + "1,oops,3,4\n", "point 3, column 2 holds 'oops'"),
        ("1,234;5,678;9,012\n", "decimals or thousands"),
        ("1,2,3,4x\n" + ROWS, "point 1, column 4 holds '4x'"),
        ("x,y,z,i\n" + ROWS + "x,y,z,i\n" + ROWS, "point 3, column 1 holds 'x'"),
        ("1,412000.125,5300000.25,101.5,TREE\n", "a point's number or name"),
        ("7 412000 5300000 101\n8 412010 5300000 102\n", "a point's number or name"),
        ("CP1,412000.125,5300000.25,101.5\n", "a point's number or name"),
        ("1.5\t\t2.5\t3.5\n", "a point's number or name"),
        (",0,1,2\n0,1.5,2.5,3.5\n", "does not say which columns"),
        ("0,1,2\n1.5,2.5,3.5\n", "does not say which columns"),
        ("0 1 2\n1.5 2.5 3.5\n", "does not say which columns"),
        ("0\t1\t2\t3\n1.5\t2.5\t3.5\t4\n", "does not say which columns"),
        ("0;1;2\n1,5;2,5;3,5\n", "does not say which columns"),
        ("1,412000.125,5300000.25,TREE\n", "a point's number or name"),
        ("x,y,z\n\u22121.5,\u22122.5,\u22123.5\n4,5,6\n", "point 1, column 1 holds"),
        ("# a,b,c,d\n" + ROWS, "does not say which columns"),
        ("# time x y depth\n0.5 1 2 3\n", "does not say which columns"),
        ("X (m),X (ft),y,z\n" + ROWS, "does not say which columns"),
        ("Point ID X Y Z\n1 2 3 4\n", "names 5 columns, but it has 4"),
        ("2\n1 2 3\n4 5 6\n2\n7 8 9\n", "holds 3 of 4 points"),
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


@pytest.mark.parametrize(("write", "encoding"), FILES)
def test_neither_a_cloud_nor_a_traceback_keeps_its_file_open(tmp_path, write, encoding):
    """Windows would not let the file be corrected, and a notebook keeps its last traceback."""
    path = tmp_path / f"points.{write.__name__}"
    cloud = read(tmp_path, path.name, write(encoding))
    with pytest.raises(ValueError, match="columns") as kept:
        sb.read_points(path, columns=list("abcdefghijk"))
    path.write_bytes(b"")
    path.unlink()
    assert (cloud.xyz.tolist(), kept.tb is None) == (XYZ, False)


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


@pytest.mark.parametrize(
    "cell",
    ['"mast #2"', "pole #4", "#4", "http://a // b", '"two\n# lines"', '"5"" # pipe"', "#ff00aa"],
)
@pytest.mark.parametrize("first", [True, False])
def test_a_hash_in_a_cell_is_text(tmp_path, cell, first):
    rows = [("#" if first else "note", "x,y,z"), *((cell, f"{n},2,3") for n in range(3))]
    rows.insert(3, ("kerb", "7,2,3"))
    content = "\n# a comment\n".join(",".join(row if first else row[::-1]) for row in rows)
    cloud = read(tmp_path, "points.csv", content)
    assert cloud["x"].tolist() == [0, 1, 7, 2]
    assert cloud[rows[0][0]][[0, 1, 3]].tolist() == [next(csv.reader([cell]))[0]] * 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_excels_encodings(tmp_path, encoding):
    content = "Rechtswert;Hochwert;Höhe;Fläche m²\r\n1,5;2,5;3,5;Böschung 5€\r\n"
    cloud = read(tmp_path, "points.csv", content.encode(encoding))
    assert (cloud.xyz.tolist(), cloud["Fläche m²"][0]) == ([[1.5, 2.5, 3.5]], "Böschung 5€")


@pytest.mark.parametrize("header", ["x,y,z\n", ""])
@pytest.mark.parametrize(
    "row", ["1,,3", ",,3", "NA,NA,NA", "-nan(ind),1.#QNAN,-1.#IND", "#N/A,2,3"]
)
def test_a_first_row_without_a_position_is_counted(tmp_path, header, row):
    cloud = read(tmp_path, "points.csv", f"{header}{row}\n4,5,6\n")
    assert (cloud.kept.tolist(), cloud.dropped) == ([False, True], 1)


@pytest.mark.parametrize("header", ["", ",0,1,2,3\n", "Nr,Hoch,Rechts,Kote,Art\n"])
def test_names_settle_the_columns(tmp_path, header):
    content = header + "1,5300000.25,412000.125,101.5,7\nCP2,1,2,3,KERB\n"
    cloud = read(tmp_path, "points.csv", content, columns=["id", "y", "x", "z", "code"])
    assert cloud.xyz.tolist() == [[412000.125, 5300000.25, 101.5], [2, 1, 3]]
    assert (cloud["id"].tolist(), cloud["code"].tolist()) == (["1", "CP2"], ["7", "KERB"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"columns": ["x", "y", "z"]}, "columns has 3 names, but there are 4"),
        ({"columns": ["y", "x", "z", "i"]}, "columns renames and cannot reorder"),
        ({"columns": "x,y,z,i"}, "columns must be a count or a list"),
        ({"dtype": "float64"}, "dtype is only for .bin"),
    ],
)
def test_options_that_do_not_fit(tmp_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, "points.csv", TEXTS["plain"], **options)


@pytest.mark.parametrize(
    ("suffix", "rest", "names"),
    [
        ("pts", "-90 200 100 50", ["intensity", "red", "green", "blue"]),
        ("xyz", "200 100 50", ["red", "green", "blue"]),
        ("xyz", "200 1 6", ["column_3", "column_4", "column_5"]),
        ("xyz", "200 100 50 7", ["column_3", "column_4", "column_5", "column_6"]),
        ("txt", "200 100 50", ["column_3", "column_4", "column_5"]),
    ],
)
def test_colours_are_named_only_where_the_format_orders_them(tmp_path, suffix, rest, names):
    assert list(read(tmp_path, f"a.{suffix}", f"1.5 2.5 3.5 {rest}\n").fields)[3:] == names


def test_longitude_and_latitude_declare_degrees(tmp_path):
    cloud = read(tmp_path, "a.csv", "Lat,Lon,Alt\n60,10,100\n60.01,10.01,160\n")
    assert cloud.xyz[0].tolist() == [10, 60, 100]
    assert cloud.default_voxel_size() == (1e-5, 5e-6, 1)


@pytest.mark.parametrize(
    ("suffix", "header"),
    [
        ("csv", ""),
        ("ply", "ply\nformat ascii 1.0\nelement vertex 99\n{0} x\n{0} y\n{0} z\nend_header\n"),
        ("pcd", "FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nWIDTH 99\nDATA ascii\n"),
    ],
)
def test_ascii_coordinates_keep_their_digits(tmp_path, suffix, header):
    xyz = np.random.default_rng(0).uniform(0, (5e5, 5e6, 1e-3), (99, 3)).tolist()
    rows = "".join(f"{x} {y} {z}\n" for x, y, z in xyz)
    assert read(tmp_path, f"a.{suffix}", header.format("property float") + rows).xyz.tolist() == xyz


@pytest.mark.parametrize(("name", "value"), [("gps_time", 40000.123456), ("id", 2**24 + 1)])
def test_ascii_time_and_long_numbers_keep_their_digits(tmp_path, name, value):
    header = f"FIELDS x y z {name}\nSIZE 4 4 4 4\nTYPE F F F F\nPOINTS 1\nDATA ascii\n"
    assert read(tmp_path, "a.pcd", f"{header}1 2 3 {value}\n")[name].tolist() == [value]


@pytest.mark.parametrize("kind", "FU")
def test_a_point_of_nans_does_not_change_the_others_colours(tmp_path, kind):
    header = f"FIELDS x y z rgb\nSIZE 4 4 4 4\nTYPE F F F {kind}\nWIDTH 2\nDATA ascii\n"
    cloud = read(tmp_path, "a.pcd", header + "1 2 3 16711937\nnan nan nan nan\n")
    assert cloud.features(["red", "green", "blue"]).tolist() == [[255, 1, 1]]


def test_binary_pcd_may_end_in_zeros_but_not_in_more_points(tmp_path):
    assert read(tmp_path, "a.pcd", pcd("binary") + bytes(4000)).xyz.tolist() == XYZ
    with pytest.raises(ValueError, match="more than its header's 1 points"):
        read(tmp_path, "a.pcd", pcd("binary", points=1))


def test_a_point_number_in_pts_is_not_x(tmp_path):
    with pytest.raises(ValueError, match="a point's number"):
        read(tmp_path, "a.pts", "1 412000.1 5300000.2 5.5\n2 412001.1 5300001.2 5.5\n")


def test_millimetres_after_decimal_commas(tmp_path):
    cloud = read(tmp_path, "a.csv", "x;y;z\n" + "100,125;-20,250;3,500\n" * 10)
    assert cloud.xyz.tolist() == [[100.125, -20.25, 3.5]] * 10


def test_ascii_values_must_fit_their_type(tmp_path):
    with pytest.raises(ValueError, match="'red' is declared as uint8, but holds 300"):
        read(tmp_path, "a.ply", ply("ascii").replace(b" 200", b" 300"))


def test_packed_colours_printed_as_an_integer(tmp_path):
    cloud = read(tmp_path, "a.pcd", pcd("ascii").replace(b"F F F U", b"F F F F"))
    assert cloud.features(["red", "green", "blue"]).tolist() == [[1, 2, 3]] * 2


POINT = ["float x", "float y", "float z"]
VERTICES = ("vertex", POINT, [("fff", 1, 2, 3), ("fff", 4, 5, 6)])
CORNERS = ["list uchar int vertex_indices"]
ELEMENTS = {
    "pcl": [VERTICES, ("face", [], []), ("camera", ["float view_px"], [("f", 0)])],
    "faces first": [("face", CORNERS, [("B3i", 3, 0, 1, 0)] * 2), VERTICES],
    "mixed faces first": [
        ("face", CORNERS, [("B3i", 3, 0, 1, 0), ("B4i", 4, 0, 1, 0, 1)]),
        VERTICES,
    ],
    "another name": [("testing", *VERTICES[1:])],
    "a camera with a position": [("camera", POINT, [("fff", 9, 9, 9)] * 3), VERTICES],
    "a list among the points": [
        (
            "vertex",
            ["float32 x", "list ushort int view", "float y", "double z"],
            [("fH2ifd", 1, 2, 7, 7, 2, 3), ("fHfd", 4, 0, 5, 6)],
        ),
        ("face", CORNERS, []),
    ],
}


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
@pytest.mark.parametrize("style", ELEMENTS)
def test_ply_gives_its_points_whatever_else_it_holds(tmp_path, style, encoding):
    header, body = ["ply", f"format {encoding} 1.0", "comment end_header é", "obj_info a"], b""
    for name, properties, rows in ELEMENTS[style]:
        header += [f"element {name} {len(rows)}", *(f"property {p}" for p in properties)]
        for layout, *values in rows:
            packed = struct.pack("<>"["big" in encoding] + layout, *values)
            body += f"{' '.join(map(str, values))}\r\n".encode() if encoding == "ascii" else packed
    content = "\r\n".join([*header, "end_header", ""]).encode() + body
    filters = list(warnings.filters)
    assert read(tmp_path, "a.ply", content).xyz.tolist() == [[1, 2, 3], [4, 5, 6]]
    assert warnings.filters == filters
    with pytest.raises(ValueError, match="cannot read"):
        read(tmp_path, "a.ply", content[:-4])


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian"])
def test_ply_with_more_points_than_it_says(tmp_path, encoding):
    with pytest.raises(ValueError, match="than its header says"):
        read(tmp_path, "a.ply", ply(encoding, points=1))


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_npy_with_any_names_order_or_objects(tmp_path):
    np.save(path := tmp_path / "points.npy", np.ones(2, [(name, ">f4") for name in "xyz\u03c1"]))
    assert sb.read_points(path)["\u03c1"].tolist() == [1, 1]
    np.save(path, np.asfortranarray(XYZ))
    assert sb.read_points(path).xyz.tolist() == XYZ
    np.save(path, np.array(XYZ, object))
    with pytest.raises(ValueError, match="pickled"):
        sb.read_points(path)


def test_a_masked_matrix_or_record_has_missing_values():
    matrix = np.ma.masked_equal([[1, 2, 3, -9], [-9, 5, 6, 7]], -9)
    for table in (matrix, matrix.view([(name, int) for name in "xyzw"])):
        cloud = sb.read_points(table, columns=list("xyzw"))
        assert (cloud.xyz.tolist(), cloud.dropped, np.isnan(cloud["w"][0])) == (
            [[1, 2, 3]],
            1,
            True,
        )


def test_a_matrix_with_a_row_for_each_axis_is_not_three_points():
    with pytest.raises(ValueError, match="transpose"):
        sb.read_points(np.ones((3, 500)))
