"""What is ambiguous or damaged gets a message with its place, and nothing else is ever raised."""

import gzip
import io
import re
import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from gpufeed import ConfigError, DataError, GpufeedError
from gpufeed.sources import Table
from gpufeed.sources.tables import clean, limits
from tests.support.opened import damaged, opened

BAD = [
    ('x,y\n5,1\n"1,234",2\n', "row 3, column 'x': '1,234' is ambiguous: it could be 1234 or 1.234. Set `decimal`"),
    ("x;y\n1,234;1\n2,500;2\n", "row 2, column 'x': '1,234' is ambiguous"),
    ("x;y\n0,5;3.750\n1,5;4.100\n", "row 2, column 'y': '3.750' is ambiguous"),
    ("x,y\n1,600\n2,1.024\n3,480\n", "row 3, column 'y': '1.024' is ambiguous"),
    ("x;y\n1.234,5;1\n", "'1.234,5' seems to group its thousands"),
    ("x;y\n1,5;1\n2.5;1\n3,5;1\n", "row 3, column 'x': '2.5' has a decimal point"),
    ("x,y\n1,2\n3,?\n", "row 3, column 'y': '?' is not a number. Correct it or, if it marks a missing value"),
    ("Title\n\nx,y\n\n1,2\n,,\n3,?\n", "row 7, column 'y'"),
    ("x,y\r\n1,2\r\n\r\n3,?\r\n", "row 4, column 'y'"),
    ('x,y\n"1\n\n",2\n3,?\n', "row 3 (line 5), column 'y'"),
    ("x,y\n1,2\n3,\n", "row 3, column 'y': the value is missing"),
    ("x,y\n1,a\n", "'a' is text, not a number. Name the column in `categorical`"),
    ("x,y\n1,inf\n", "row 2, column 'y': 'inf' is not a finite float32"),
    ("x,y\n1,1e39\n", "'1e39' is not a finite float32"),
    ("x,y\n1,2\n3,4\n5\n", "row 4: '5' has 1 cells"),
    ("x,y\n1,2\n3,4,5\n6,7\n", "row 3: '3,4,5' has 3 cells"),
    ("x,y\n1,5,2,5\n3,5,4,5\n", "row 2: '1,5,2,5' has 4 cells"),
    ('x,y\n1,2\n3,"4\n5,6\n', "row 3: a quote in"),
    ('x,y\n1,2\n3,"4\n5,"6"\n7,8\n', "row 3: a quote in"),
    ('x,y\n1,2\n3,"4', "row 3: a quote in"),
    ("1.5,2\n3,4\n", "row 1: '1.5,2' looks like data"),
    ("1.5,NA\n3,4\n", "row 1: '1.5,NA' looks like data"),
    ("x,x\n1,2\n", "columns 1 and 2 are both called 'x'"),
    ("x,y\n1,2\nx,y\n3,4\n", "row 3: the header comes again"),
    ("n,x\na,1\nb,2\nTotal,3\n", "row 4: this row, 'Total', sums the rows above it"),
    ("", "the file is empty"),
    ("x,y\n", "no rows of data"),
    ("x,y\n1,2\n\0\0\0", "row 3: a NUL byte"),
    ("x,y\n1,привет\n".encode("cp1251"), "line 2: b'\\xef\\xf0\\xe8\\xe2\\xe5\\xf2' is not valid utf-8"),
    ("x,y\n1,é\n2,é\n".encode() + b"3,\xe9\n", "line 4: b'\\xe9' is not valid utf-8"),
    (gzip.compress(b"x,y\n1,2\n" * 9)[:-9], "gzip data is damaged"),
    (b"PK\x03\x04rest", "Excel workbook"),
    (b"PAR1\x15\x00rest", "Parquet file is damaged"),
]


def write(tmp_path, content):
    path = tmp_path / "table.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize(("content", "words"), BAD, ids=[words[:40] for _, words in BAD])
def test_the_message_names_the_place_and_the_cause(tmp_path, content, words):
    with pytest.raises(DataError, match=re.escape(words)) as caught:
        opened(Table(write(tmp_path, content)))
    assert "table.csv" in str(caught.value)


def test_a_fault_deep_in_a_large_file_has_its_row(tmp_path):
    rows = ["0.5,1.5"] * 90_000
    for cell in "?", "", '"2':
        path = write(tmp_path, "\n".join(["x,y", *rows, f"1,{cell}", *rows[:5]]))
        with pytest.raises(DataError, match="row 90002"):
            opened(Table(path))


@pytest.mark.parametrize("options", [{"delimiter": ",,"}, {"encoding": "utf-9"}, {"encoding": "hex"}, {"decimal": ";"}])
def test_wrong_options_are_refused_at_once(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Table("table.csv", **options)


def test_a_gzip_bomb_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_UNPACKED", 1 << 20)
    with pytest.raises(DataError, match="unpacks to more than 500 times"):
        opened(Table(write(tmp_path, gzip.compress(b"0" * (1 << 23)))))


def test_one_hot_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(limits.psutil, "virtual_memory", lambda: SimpleNamespace(total=1 << 20))
    with pytest.raises(DataError, match=r"GiB.*as `codes`"):
        opened(Table(pd.DataFrame({"id": np.arange(1000)}), categorical="id"))


def test_escape_codes_in_a_cell_print_as_text(tmp_path):
    with pytest.raises(DataError) as caught:
        opened(Table(write(tmp_path, "x,\x1b[2Jy\n1,\x1b[31m\n")))
    assert "\x1b" not in str(caught.value)


def frame():
    rng = np.random.default_rng(0)
    columns = {"a": rng.normal(size=24).round(2), "b": rng.integers(0, 2000, 24)}
    return pd.DataFrame(columns | {"c": rng.choice(["é", "x, y", "NA"], 24), "y": rng.choice(["p", "q"], 24)})


def outcome(path):
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "gpufeed")
            samples = opened(Table(path, target="y", categorical="c", missing="drop"))
    except GpufeedError:
        return None
    return samples.columns["features"].data.tolist(), samples.columns["target"].data.tolist(), samples.classes


def parquet():
    file = io.BytesIO()
    frame().to_parquet(file)
    return file.getvalue()


SAVED = {
    "csv": lambda: frame().to_csv(index=False).encode(),
    "european": lambda: frame().to_csv(sep=";", decimal=",", lineterminator="\r\n").encode("utf-8-sig"),
    "utf-16": lambda: frame().to_csv(sep="\t").encode("utf-16"),
    "gzip": lambda: gzip.compress(frame().to_csv().encode(), mtime=0),
    "parquet": parquet,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", SAVED)
def test_random_damage_gives_a_result_or_our_error(tmp_path, form):
    original = SAVED[form]()
    assert outcome(write(tmp_path, original)) is not None
    assert None in [outcome(write(tmp_path, data)) for data in damaged(original, 150)]


@pytest.mark.filterwarnings("error")
def test_damaged_structure_reads_alike_on_the_short_way_and_the_long(tmp_path, monkeypatch):
    rng, original, read = np.random.default_rng(1), SAVED["csv"](), 0
    pieces = [b'"', b",", b"\n", b"\r", b" ", b"\0", b"\xe9", b"NA", b";", b"", b"\n\n", b".", b"#", b"e9"]
    for _ in range(250):
        data = bytearray(original)
        for at in rng.integers(len(data), size=rng.integers(1, 3)):
            data[at : at + rng.integers(2)] = pieces[rng.integers(len(pieces))]
        path = write(tmp_path, bytes(data))
        expected = outcome(path)
        with monkeypatch.context() as patch:
            patch.setattr(clean, "HEAD_BYTES", 150)
            assert outcome(path) == expected, bytes(data)
        read += expected is not None
    assert read > 25
