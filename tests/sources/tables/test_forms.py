"""A table saved in any ordinary way gives what pandas reads from the clean file."""

import csv
import gzip
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from gpufeed import DataError
from gpufeed.sources import DetectionCsv, Table
from gpufeed.sources.tables import clean
from gpufeed.sources.tables.read import read_table
from tests.support.opened import opened

CLEAN = """kind,body mass,count,ok
café,1.5,3,true
"tea, green",-0.25,40,false
café,,5,true
maté,1e-3,600,false
"tea, green",12.75,7,true
"""
ROWS = list(csv.reader(io.StringIO(CLEAN)))
FRAME = pd.read_csv(io.StringIO(CLEAN))


def saved(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def with_commas(delimiter):
    return saved([[cell.replace(".", ",") for cell in row] for row in ROWS], delimiter=delimiter)


def each_line(change):
    return "".join(change(line) + "\n" for line in CLEAN.splitlines())


FORMS = {
    "clean": CLEAN,
    "semicolons": saved(delimiter=";"),
    "tabs": saved(delimiter="\t"),
    "pipes": saved(delimiter="|"),
    "decimal commas": with_commas(";"),
    "decimal commas and tabs": with_commas("\t"),
    "quoted decimal commas": with_commas(","),
    "bom": CLEAN.encode("utf-8-sig"),
    "two boms": ("\ufeff" + CLEAN).encode("utf-8-sig"),
    "utf-16": saved(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "big-endian utf-16": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "separate accents": CLEAN.replace("é", "e\u0301", 1),
    "crlf": saved(lineterminator="\r\n"),
    "cr": saved(lineterminator="\r"),
    "no last line end": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("false\n", "false\n\n") + "\n\n",
    "rows of separators": CLEAN.replace("false\n", "false\n,,,\n"),
    "a row of spaces": CLEAN.replace("false\n", "false\n   \n"),
    "title": "Drinks of 2024\n\n" + CLEAN,
    "padded title": "Drinks,,,\n,,,\n" + CLEAN,
    "title with commas": "Drinks, by mass\n" + saved(delimiter=";"),
    "title over two lines": '"Drinks\nof 2024"\n' + CLEAN,
    "comments": "# Exported: today\n# by, a, b, c\n" + CLEAN,
    "group names": "About,,Amounts,More\n" + CLEAN,
    "sep line": "sep=;\n" + saved(delimiter=";"),
    "code fence": f"```csv\n{CLEAN}```\n",
    "names in capitals": CLEAN.replace("kind,body mass", " KIND ,Body_Mass "),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "spaces after separators": "".join(", ".join(f'"{cell}"' for cell in row) + "\n" for row in ROWS),
    "spaces round values": CLEAN.replace("café,", " café , ").replace(",40,", ", 40 ,"),
    "quoted line breaks": saved([[*row, "two\nlines"] for row in ROWS]),
    "trailing separators": each_line(lambda line: line + ","),
    "trailing separators below the header": each_line(lambda line: line if "kind" in line else line + ","),
    "a trailing separator in the header": CLEAN.replace("ok\n", "ok,\n"),
    "pandas' index": FRAME.to_csv(),
    "true and false in capitals": CLEAN.replace("true", "TRUE").replace("false", "False"),
    "signs": CLEAN.replace(",40,", ",+40,").replace("-0.25", "−0.25"),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip of utf-16": gzip.compress(CLEAN.encode("utf-16")),
    **{f"{mark} for missing": CLEAN.replace("é,,", f"é,{mark},") for mark in ("NA", "N/A", "null", "None", " NA ")},
}


def write(tmp_path, content):
    path = tmp_path / "table.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def check(source, **options):
    samples = opened(Table(source, target="kind", missing="keep", **options))
    np.testing.assert_array_equal(samples.columns["features"].data, FRAME.iloc[:, 1:].to_numpy(np.float32))
    assert [samples.classes[label] for label in samples.columns["target"].data] == FRAME["kind"].tolist()
    return " ".join(samples.notes)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_values(tmp_path, form):
    check(write(tmp_path, FORMS[form]), features=["body mass", "count", "ok"])


@pytest.mark.parametrize("form", FORMS)
def test_the_short_way_for_large_files_gives_them_too(tmp_path, monkeypatch, form):
    monkeypatch.setattr(clean, "HEAD_BYTES", 90)
    check(write(tmp_path, FORMS[form]), features=["body mass", "count", "ok"])


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ("semicolons", "';' (`delimiter`)"),
        ("decimal commas", "Decimal commas are read in 'body mass' (`decimal`)"),
        ("title", "header is row 3"),
        ("pandas' index", "'Unnamed: 0' is not a feature"),
        ("rows of separators", "Blank rows are left out: 2"),
        ("gzip", "gzip"),
    ],
)
def test_guesses_are_reported(tmp_path, form, words):
    assert words in check(write(tmp_path, FORMS[form]))


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (saved(delimiter=":"), {"delimiter": ":"}),
        (saved(delimiter="\t"), {"delimiter": "tab"}),
        (saved(delimiter=" ").replace("é  ", "é   NA "), {"delimiter": " "}),
        *((CLEAN.encode(name), {"encoding": name}) for name in ("mac_roman", "cp1252", "utf-16-le")),
        ("a,b,c,d\n" + CLEAN, {"skip_rows": 1}),
        (saved(ROWS[1:]), {"header": ROWS[0]}),
        (CLEAN.replace("é,,", "é,?,"), {"na_values": "?"}),
        (CLEAN.replace("é,,", "é,-999.0,"), {"na_values": [-999]}),
        (with_commas(";"), {"decimal": ","}),
    ],
)
def test_every_guess_can_be_overridden(tmp_path, content, options):
    check(write(tmp_path, content), **options)


def test_columns_without_a_header_are_numbered_from_zero(tmp_path):
    samples = opened(Table(write(tmp_path, "1.5,2,a\n3,4,b\n"), header=False, target=2))
    assert samples.columns["features"].data.tolist() == [[1.5, 2], [3, 4]]


@pytest.mark.parametrize("names", ["0,1", "1999,2000", "# x,y"])
def test_headers_that_programs_write_are_headers(tmp_path, names):
    assert opened(Table(write(tmp_path, f"{names}\n1.5,2\n3,4\n"))).columns["features"].data.tolist() == [
        [1.5, 2],
        [3, 4],
    ]


@pytest.mark.parametrize(
    ("column", "decimal", "expected"),
    [
        (["1,234", "12"], ".", [1234, 12]),
        (["1,234", "12"], ",", [1.234, 12]),
        (["1.234,5", "1\u00a0000"], ",", [1234.5, 1000]),
        (["1,234,567.5", "0.5"], ".", [1234567.5, 0.5]),
        (["1.234", "2.500"], None, [1.234, 2.5]),
        (["1,234", "0,5"], None, [1.234, 0.5]),
    ],
)
def test_decimal_settles_the_marks(tmp_path, column, decimal, expected):
    path = write(tmp_path, saved([["x", "y"], *([cell, 1] for cell in column)], delimiter=";"))
    values = opened(Table(path, decimal=decimal)).columns["features"].data[:, 0]
    np.testing.assert_array_equal(values, np.float32(expected))


def test_another_columns_decimal_commas_settle_a_doubtful_one(tmp_path):
    values = opened(Table(write(tmp_path, "x;y\n1,234;0,5\n"))).columns["features"].data
    np.testing.assert_array_equal(values, np.float32([[1.234, 0.5]]))


def test_a_row_of_markers_is_missing_values_and_not_a_blank_row(tmp_path):
    for content in "x,y\n1,2\nNA,NA\n\n3,4\n", pd.DataFrame({"x": [1, None, 3]}).to_csv(index=False):
        values = opened(Table(write(tmp_path, content), missing="keep")).columns["features"].data
        np.testing.assert_array_equal(values[:, 0], [1, np.nan, 3])


def test_na_can_be_a_class(tmp_path):
    path = write(tmp_path, "x,region\n1,NA\n2,EU\n3,None\n")
    with pytest.raises(DataError, match="keep_default_na"):
        opened(Table(path, target="region"))
    assert opened(Table(path, target="region", keep_default_na=False)).classes == ("EU", "NA", "None")


def test_typed_tables_give_the_same(tmp_path):
    shuffled = FRAME.set_axis([7, 3, 9, 1, 2])
    shuffled.to_parquet(tmp_path / "table.bin")
    nullable = FRAME.convert_dtypes().astype({"kind": "category"})
    objects = FRAME.astype(object).assign(count=[3, "40", 5.0, 600, 7])
    for source in tmp_path / "table.bin", shuffled, nullable, objects, pa.table(FRAME):
        check(source)


def test_the_reader_gives_each_columns_kind(tmp_path):
    sheet = read_table(write(tmp_path, ",a,b,c,d,e,f\n0,1,0.5,true,x,1,\n1,2.0,2,false,y,?,\n"))
    assert [column.kind for column in sheet.columns[1:]] == ["whole", "fraction", "boolean", "text", "mixed", "empty"]
    assert [column.is_index for column in sheet.columns[:2]] == [True, False]


@pytest.mark.parametrize("whole", [False, True])
def test_a_large_file_matches_pandas(tmp_path, whole):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(0, 256, (20_000, 12)) if whole else rng.normal(size=(6000, 12))).add_prefix("x")
    frame["code"] = rng.choice(["01", "001", "2"], len(frame))
    path = write(tmp_path, frame.to_csv(index=False))
    assert read_table(path, spelled=["code"]).columns[0].cells.type != pa.string()
    samples = opened(Table(path, target="code", target_type="class"))
    np.testing.assert_array_equal(samples.columns["features"].data, frame.iloc[:, :12].to_numpy(np.float32))
    assert [samples.classes[label] for label in samples.columns["target"].data] == frame["code"].tolist()


def test_a_cell_may_be_longer_than_the_csv_modules_limit(tmp_path):
    before = csv.field_size_limit()
    path = write(tmp_path, f'x,mask\n1,"{"7 " * before}\n"\n2,b\n')
    assert opened(Table(path, drop="mask")).columns["features"].data.tolist() == [[1], [2]]
    assert csv.field_size_limit() == before


def test_the_column_0_is_not_false():
    assert [repr(Table("t.csv", time=given).time) for given in (0, False)] == ["0", "False"]
    assert [repr(DetectionCsv("t.csv", label=given).label) for given in (0, False)] == ["0", "False"]
