"""Text files beside the images."""

import pytest
from PIL import Image

from gpufeed import DataError, DataLoader, Pipeline, sources
from tests.support.pixels import one_batch

TEXTS = ["a café", "007", "two\nlines", "", "NA"]


def write(root, texts=TEXTS):
    root.mkdir(exist_ok=True)
    for number, text in enumerate(texts):
        Image.new("RGB", (8, 8), (number, 0, 0)).save(root / f"v1.{number}.png")
        (root / f"v1.{number}.txt").write_text(f"{text}\n", "utf-8")
    return root


@pytest.mark.filterwarnings("error:gpufeed")
def test_each_caption_stays_text_and_with_its_image(tmp_path):
    (write(tmp_path) / "v1.1.txt").rename(tmp_path / "v1.1.png.txt")
    (tmp_path / "v1.2.txt").write_bytes("two\r\nlines\r\n".encode("utf-16"))
    pipeline = Pipeline(sources.ImageFolder(tmp_path, captions=True), output={"dtype": "uint8"})
    for images, captions in DataLoader(pipeline, 2, True, device="cpu"):
        assert captions == [TEXTS[number] for number in images[:, 0, 0, 0]]
    assert pipeline[0][1] == TEXTS[0] and one_batch(pipeline, "dataset")[1] == TEXTS


def test_they_follow_the_label_in_class_folders(tmp_path):
    write(tmp_path / "cat", ["purrs"]), write(tmp_path / "dog", ["barks"])
    batch = one_batch(Pipeline(sources.ImageFolder(tmp_path, captions=True), output={"dict": True}))
    assert (list(batch), batch["caption"]) == (["image", "label", "caption"], ["purrs", "barks"])


def test_they_are_read_from_a_server(server, tmp_path):
    write(tmp_path)
    assert one_batch(Pipeline(sources.ImageFolder(server.publish(), captions=True)))[1] == TEXTS


@pytest.mark.filterwarnings("ignore:gpufeed. skipped")
@pytest.mark.parametrize(
    ("content", "message"),
    [(None, r"v1\.1\.png: it has no caption"), (b"\ncaf\xe9", r"v1\.1\.txt, line 2: .*`encoding`")],
)
def test_a_bad_one_is_named_or_skipped(tmp_path, content, message):
    file = write(tmp_path) / "v1.1.txt"
    file.unlink() if content is None else file.write_bytes(content)
    with pytest.warns(UserWarning, match=message):
        pipeline = Pipeline(sources.ImageFolder(tmp_path, captions=True))
    with pytest.raises(DataError, match=message):
        list(DataLoader(pipeline, 1, device="cpu"))
    assert one_batch(pipeline, on_error="skip")[1] == [TEXTS[0], *TEXTS[2:]]
    if content:
        assert Pipeline(sources.ImageFolder(tmp_path, captions=True, encoding="cp1252"))[1][1] == "café"


def test_a_folder_without_any_is_refused_at_once(tmp_path):
    (write(tmp_path, ["one"]) / "v1.0.txt").unlink()
    with pytest.raises(DataError, match="No caption can be read"):
        Pipeline(sources.ImageFolder(tmp_path, captions=True))
