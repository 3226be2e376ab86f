"""JSON Lines as a table, and Hugging Face's `metadata.jsonl`."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest

from gpufeed import ConfigError, DataError, DataLoader, GpufeedError, Pipeline
from gpufeed.sources import DetectionCsv, ImageTable, Table
from tests.support.commands import write
from tests.support.opened import damaged, opened, targets, write_image

ROWS = [{"x": 1.5, "n": 3, "y": "café"}, {"x": None, "n": 4, "y": "NaN"}, {"x": -2, "n": 5, "y": "2024-01-01"}]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FORMS = {
    "clean": CLEAN,
    "pandas": pd.DataFrame(ROWS).to_json(orient="records", lines=True),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank lines and indents": "\n " + CLEAN.replace("\n", " \n\t\n "),
    "no last line end": CLEAN.rstrip(),
    "a key left out": CLEAN.replace('"x": null, ', ""),
    "Python's NaN": CLEAN.replace("null", "NaN"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "a long line": CLEAN.replace('"n": 4', '"n": 4' + " " * 999_900),
}


def saved(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def batch(source, *fields):
    (found,) = DataLoader(Pipeline(source, output={"fields": fields}), 10, device="cpu")
    return found


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_rows_whatever_the_files_name(tmp_path, form):
    samples = opened(Table(saved(tmp_path / "t.txt", FORMS[form]), target="y", missing="keep"))
    np.testing.assert_array_equal(samples.columns["features"].data, pd.DataFrame(ROWS)[["x", "n"]])
    assert [samples.classes[label] for label in samples.columns["target"].data] == [row["y"] for row in ROWS]


@pytest.mark.parametrize("texts", [["2024-01-01", "2024-01-02T06:00"], ["007", "12"], ["NA", 'a "dog"\nasleep 🐶']])
def test_a_metadata_file_loads_as_it_lies_and_its_captions_stay_text(tmp_path, texts):
    pixels = []
    for seed, (folder, text) in enumerate(zip("ab", texts, strict=True)):
        pixels.append(write_image(tmp_path / "train" / folder / "0.png", seed=seed))
        row = {"file_name": "0.png", "text": text, "objects": {"bbox": [[1, 2, 3, 4]]}}
        write(tmp_path / "train" / folder / "metadata.jsonl", json.dumps(row))
    for path, rows in ("train", [0, 1]), ("train/b", [1]), ("train/b/metadata.jsonl", [1]), ("", [0, 1]):
        images, captions = batch(ImageTable(tmp_path / path), "image", "text")
        np.testing.assert_array_equal((images * 255).round().permute(0, 2, 3, 1), np.array(pixels)[rows])
        assert captions == [texts[row] for row in rows]
    write(tmp_path / "test/metadata.jsonl", json.dumps(row))
    with pytest.raises(ConfigError, match="different splits"):
        opened(ImageTable(tmp_path))


def test_a_missing_caption_is_named_and_an_empty_one_is_empty(tmp_path):
    write_image(tmp_path / "a.png")
    write(tmp_path / "metadata.jsonl", '{"file_name": "a.png", "text": ""}\n{"file_name": "a.png"}')
    with pytest.raises(DataError, match=r"metadata\.jsonl, line 2, column 'text': .*Add the caption"):
        batch(ImageTable(tmp_path), "text")
    assert batch(ImageTable(tmp_path, missing="keep"), "text") == [["", ""]]
    pipeline = Pipeline(ImageTable(tmp_path), output={"fields": ["image", "index", "text"]})
    [(_, index, texts)] = DataLoader(pipeline, 2, on_error="skip")
    assert (index.tolist(), texts) == ([0], [""])


def test_lists_boxes_and_long_ids(tmp_path):
    write_image(tmp_path / "a.png")
    row = {"file": "a.png", "label": "u", "bbox": [1, 2, 9, 8.5], "tags": ["2024-01-01"], "key": 2**64 - 1}
    path = saved(tmp_path / "t.jsonl", json.dumps(row))
    assert targets(opened(DetectionCsv(path, box="bbox"))) == [([[1, 2, 9, 8.5]], ["u"])]
    assert opened(ImageTable(path, target="tags")).classes == ("2024-01-01",)
    assert batch(ImageTable(path), "key") == [[str(2**64 - 1)]]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"x": 1', "is not valid JSON"),
        ("{'x': 1}", "is not valid JSON"),
        ('{"x": 1},', "is not valid JSON"),
        ('{"x": 1}{"x": 2}', "is not valid JSON"),
        ('{\n"x": 1\n}', "one whole object"),
        ("null", "is not an object"),
        ('[{"x": 1}]', "starts a list"),
        ('{"x": "one"}', "'x' is of the type string here, but number above"),
        ('{"x": 1, "x": 2}', "twice"),
        pytest.param('{"x": 1' + " " * 10**6 + "}", "longer than the limit", id="long"),
        ('{"x": 1e300}', "not a finite float32"),
        ('{"x": null}', "the value is missing"),
    ],
)
def test_a_broken_line_is_named(tmp_path, line, words):
    saved(tmp_path / "0.jsonl", '{"x": 1}\n')
    for below in "", '\n{"x": 1}\n':
        saved(tmp_path / "1.jsonl", '{"x": 1}\n\n' * 20 + line + below)
        with pytest.raises(DataError, match=rf"1\.jsonl, line 41\b.*{words}"):
            opened(Table(tmp_path))


def test_a_broken_line_is_found_beyond_arrows_first_block(tmp_path):
    good = '{"x": 1' + " " * 1000 + "}\n"
    with pytest.raises(DataError, match="line 2501: 'x' is of the type boolean"):
        opened(Table(saved(tmp_path / "t.jsonl", good * 2500 + '{"x": true}\n' + good)))


@pytest.mark.parametrize(("text", "words"), [("", "no rows"), ("{}\n", "no rows"), (json.dumps(ROWS), "lines=True")])
def test_a_file_that_is_no_table_says_so(tmp_path, text, words):
    with pytest.raises(DataError, match=words):
        opened(Table(saved(tmp_path / "t.jsonl", text)))


def test_damage_gives_a_result_or_our_error(tmp_path):
    refused = 0
    for content in damaged(CLEAN.encode(), 150):
        try:
            opened(Table(saved(tmp_path / "t.jsonl", content), target="y", missing="keep"))
        except GpufeedError:
            refused += 1
    assert 50 < refused < 150
