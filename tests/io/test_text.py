import json
import os
import random
import re
import tracemalloc

import pytest

from gpufeed import ConfigError, DataError, sources
from gpufeed.io.text import decode_text
from tests.sources.images.test_webdataset import tar
from tests.support.opened import opened, write_image

NAMES = ["кот", "собака"]


def write_yolo(folder, encoding, /, **options):
    (folder / "a.txt").write_text("0 .5 .5 .2 .2\n1 .5 .5 .2 .2\n")
    (folder / "classes.txt").write_text("\n".join(NAMES), encoding)
    return sources.Yolo(folder, folder, **options)


def write_voc(folder, encoding, /, **options):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox>"
    objects = "".join(f"<object><name>{name}</name>{box}</object>" for name in NAMES)
    (folder / "a.xml").write_text(f"<annotation>{objects}</annotation>", encoding)
    return sources.Voc(folder, folder, **options)


def write_coco(folder, encoding, /, **options):
    content = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": number, "name": name} for number, name in enumerate(NAMES)],
        "annotations": [{"image_id": 1, "category_id": 0, "bbox": [1, 1, 4, 4]}],
    }
    (folder / "a.json").write_text(json.dumps(content, ensure_ascii=False), encoding)
    return sources.Coco(folder / "a.json", folder, **options)


def write_shard(folder, encoding, /, **options):
    members = [[(f"{at}.jpg", b"x"), (f"{at}.cls", name.encode(encoding))] for at, name in enumerate(NAMES)]
    (folder / "a.tar").write_bytes(tar(members[0] + members[1]))
    return sources.WebDataset(folder / "a.tar", **options)


def write_table(folder, encoding, /, **options):
    (folder / "a.csv").write_text("x,y\n" + "".join(f"1234567.890123,{name}\n" for name in NAMES * 500), encoding)
    return sources.Table(folder / "a.csv", target="y", **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("write", [write_yolo, write_voc, write_coco, write_shard, write_table])
def test_cyrillic_names_are_right_or_ask_for_the_encoding(tmp_path, write):
    write_image(tmp_path / "a.png")
    with pytest.raises(DataError, match="Set `encoding`"):
        opened(write(tmp_path, "cp1251"))
    for encoding, options in ("cp1251", {"encoding": "cp1251"}), ("utf-8", {}), ("utf-16", {}):
        assert list(opened(write(tmp_path, encoding, **options)).classes[-2:]) == NAMES


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_never_taken_for_something_else(encoding):
    rng, words = random.Random(0), ["°C", "€", "½", "Öl", "пёс", "犬", "🐱", "?", ".5", ".", "-", "cat"]
    for _ in range(300):
        text = "\n".join(rng.sample(words, rng.randint(1, 4)))
        assert decode_text(text.encode(encoding), "a.txt") == text


@pytest.mark.parametrize(
    ("word", "encoding"), [("été", "cp1252"), ("kočka", "cp1250"), ("kůň", "iso8859_2"), ("犬", "shift_jis")]
)
def test_a_code_page_is_never_guessed(word, encoding):
    data = f"cat\n{word}\n".encode(encoding)
    with pytest.raises(DataError, match=r"a\.txt, line 2: .* is not valid utf-8.* add the line `encoding: cp1252`"):
        decode_text(data, "a.txt")
    assert decode_text(data, "a.txt", encoding) == f"cat\n{word}\n"


@pytest.mark.parametrize("write", [write_voc, write_coco, write_table])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark_is_read_with_the_line_that_the_error_gives(tmp_path, write, encoding):
    write_image(tmp_path / "a.png")
    with pytest.raises(DataError, match=re.escape(f"`encoding: {encoding}`")):
        opened(write(tmp_path, encoding))
    assert list(opened(write(tmp_path, encoding, encoding=encoding)).classes[-2:]) == NAMES


@pytest.mark.parametrize("marked", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_mark_counts_before_the_key_that_all_files_of_a_source_share(marked):
    assert decode_text("kůň".encode(marked), "a.txt", "cp1250") == "kůň"


def test_an_encoding_is_checked():
    with pytest.raises(ConfigError, match="an encoding that Python knows"):
        sources.Voc("a", "b", encoding="cp0")
    with pytest.raises(DataError, match=r"a\.txt, line 2: .* is not valid ascii"):
        decode_text("a\né".encode(), "a.txt", "ascii")


@pytest.mark.parametrize(
    ("head", "words"), [(b"PK\3\4", "zip archive"), (b"\x93NUMPY", "`arrays`"), (b"", "NUL bytes")]
)
def test_a_large_file_that_is_not_text_is_not_read_whole(tmp_path, head, words):
    (tmp_path / "large").write_bytes(head)
    os.truncate(tmp_path / "large", 1 << 29)
    for source in sources.Table(tmp_path / "large"), sources.Coco(tmp_path / "large", tmp_path):
        tracemalloc.start()
        try:
            with pytest.raises(DataError, match=words):
                opened(source)
            assert tracemalloc.get_traced_memory()[1] < 1 << 26
        finally:
            tracemalloc.stop()
