import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from gpufeed import ConfigError, DataError, GpufeedError
from gpufeed.sources import Segmentation
from tests.support.opened import damaged, opened, write_image

INDICES = np.random.default_rng(0).integers(0, 3, (30, 40), np.uint8)
COLORS = np.array([[0, 0, 0], [128, 0, 255], [0, 128, 0]], np.uint8)


def palette_image():
    image = Image.fromarray(INDICES)
    image.putpalette(COLORS.tobytes())
    return image


def sixteen_bit_rgb_png():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in INDICES)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 40, 30, 16, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.fixture
def mask_of(tmp_path):
    write_image(tmp_path / "images/a.jpg")
    (tmp_path / "masks").mkdir()

    def read(mask, name="a.png", **options):
        if isinstance(mask, bytes):
            (tmp_path / "masks" / name).write_bytes(mask)
        else:
            (Image.fromarray(mask) if isinstance(mask, np.ndarray) else mask).save(tmp_path / "masks" / name)
        found = opened(Segmentation(tmp_path / "images", tmp_path / "masks", **options)).columns["mask"].read(0).pixels
        assert found.dtype in (np.uint8, np.int32)
        return found[:, :, 0]

    return read


@pytest.mark.parametrize(
    ("mask", "name", "expected"),
    [
        (INDICES, "a.png", INDICES),
        (palette_image(), "a.PNG", INDICES),
        (palette_image(), "a.bmp", INDICES),
        (INDICES.astype(np.uint16) * 30000, "a.png", INDICES.astype(int) * 30000),
        (INDICES.astype(np.int32) - 1, "a.tif", INDICES.astype(int) - 1),
        (INDICES.astype(np.float32), "a.tif", INDICES),
        (INDICES > 0, "a.png", INDICES > 0),
        *((Image.fromarray(INDICES).convert(mode), "a.png", INDICES) for mode in ("RGB", "RGBA", "LA")),
    ],
)
def test_masks_give_their_indices(mask_of, mask, name, expected):
    np.testing.assert_array_equal(mask_of(mask, name), expected)


@pytest.mark.parametrize("mask", [COLORS[INDICES], palette_image()], ids=["rgb", "palette"])
def test_colours_map_to_indices(mask_of, mask):
    np.testing.assert_array_equal(mask_of(mask, colors=["green", "#8000ff", 0]), 2 - INDICES)
    ignored = mask_of(mask, colors=COLORS[:2].tolist(), ignore_colors=[[0, 128, 0]], ignore_index=-100)
    np.testing.assert_array_equal(ignored, np.array([0, 1, -100])[INDICES])


def test_black_and_white_masks_become_two_classes(mask_of):
    np.testing.assert_array_equal(mask_of((INDICES > 0) * np.uint8(255), colors=[0, 255]), INDICES > 0)


def test_real_colour_masks_agree_with_pillow(real_data):
    colors = [[0, 0, 0], [255, 0, 0], [0, 255, 0], [0, 0, 255]]
    masks = opened(Segmentation(real_data / "coco/images", real_data / "coco/masks", colors=colors)).columns["mask"]
    for row in range(6):
        assert (
            np.uint8(colors)[masks.read(row).pixels[:, :, 0]] == np.asarray(Image.open(masks.files.name(row)))
        ).all()


def test_the_ignore_index_fills_padding_and_is_no_unknown_class(mask_of, tmp_path):
    mask = np.uint8([0, 1, 255])[INDICES]
    np.testing.assert_array_equal(mask_of(mask, classes=["road", "car"], ignore_index=255), mask)
    assert opened(Segmentation(tmp_path / "images", tmp_path / "masks", ignore_index=255)).columns["mask"].fill == 255


@pytest.mark.parametrize(
    ("mask", "name", "options", "message"),
    [
        (COLORS[INDICES], "a.png", {}, r"in colour.*\[\[0, 0, 0\], \[0, 128, 0\], \[128, 0, 255\]\]"),
        (COLORS[INDICES], "a.png", {"colors": [0, "green"]}, r"pixel x=\d+, y=0: the colour \[128, 0, 255\]"),
        (INDICES, "a.png", {"classes": ["a", "b"]}, "the value 2 is not one of the 2 classes"),
        (INDICES / np.float32(2), "a.tif", {}, "0.5 is not a class index"),
        (np.dstack([INDICES * 0] * 3 + [INDICES]), "a.png", {}, "transparency"),
        (sixteen_bit_rgb_png(), "a.png", {}, "more than 8 bits"),
        (INDICES, "a.png", {"max_pixels": 100}, "above the limit"),
    ],
    ids=lambda value: "",
)
def test_masks_that_would_be_misread_are_refused(mask_of, mask, name, options, message):
    with pytest.raises(DataError, match=rf"masks.{name}.*{message}"):
        mask_of(mask, name, **options)


def test_jpeg_masks_warn(mask_of):
    with pytest.warns(UserWarning, match="JPEGs"):
        mask_of(INDICES, "a.jpg")


@pytest.mark.parametrize(
    ("image", "mask", "folders", "suffix"),
    [
        ("i/city/{}.jpg", "m/city/{}.png", ("i", "m"), ""),
        ("i/city/{}.jpg", "m/{}.png", ("i", "m"), ""),
        ("i/{}.jpg", "i/m/{}.png", ("i", "i/m"), ""),
        ("m/i/{}.jpg", "m/{}.png", ("m/i", "m"), ""),
        ("i/{}.png", "i/{}_mask.png", ("i", "i"), "_mask"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_pairs_go_by_stem_and_not_by_order(tmp_path, image, mask, folders, suffix):
    stems = ["1", "1.5", "10", "1_a"]
    for stem in stems:
        write_image(tmp_path / image.format(stem))
        write_image(tmp_path / mask.format(stem))
    write_image(tmp_path / image.format("._1"))
    samples = opened(Segmentation(*(tmp_path / folder for folder in folders), suffix=suffix))
    pairs = {tuple(samples.columns[name].files.name(row) for name in samples.fields) for row in range(len(samples))}
    assert pairs == {(str(tmp_path / image.format(stem)), str(tmp_path / mask.format(stem))) for stem in stems}


def test_lists_are_paired_by_position():
    samples = opened(Segmentation(["a.jpg", "b.jpg"], ["y.png", "x.png"]))
    assert samples.columns["mask"].files.name(1).endswith("x.png")
    with pytest.raises(ConfigError, match="same length"):
        Segmentation(["a.jpg"], ["y.png", "x.png"])


def test_an_image_needs_exactly_one_mask(mask_of):
    with pytest.raises(DataError, match=r"a\.jpg: it has no mask.*`suffix: '_mask'`"):
        mask_of(INDICES, "a_mask.png")
    with pytest.warns(UserWarning, match=r"a_mask\.png, have no image"):
        mask_of(INDICES)
    with pytest.raises(DataError, match=r"both .*a\.bmp and .*a\.png"):
        mask_of(INDICES, "a.bmp")


@pytest.mark.parametrize(
    "options",
    [
        {"colors": [0, "black"]},
        {"colors": ["nocolour"]},
        {"colors": [0], "classes": ["a", "b"]},
        {"ignore_colors": [0]},
    ],
)
def test_contradictory_colours_are_refused(options):
    with pytest.raises(ConfigError, match="colo"):
        Segmentation("images", "masks", **options)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.gif"])
@pytest.mark.filterwarnings("ignore")
def test_damage_gives_a_result_or_our_error(mask_of, tmp_path, name):
    mask_of(palette_image().crop((0, 0, 8, 8)), name)
    refused = 0
    for number, data in enumerate(damaged((tmp_path / "masks" / name).read_bytes(), 100)):
        try:
            mask_of(data, name, max_pixels=10_000, colors=COLORS.tolist() if number % 2 else ())
        except GpufeedError:
            refused += 1
    assert refused > 10
