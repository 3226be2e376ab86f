"""Decoding on the host: at a reduced scale, and a bounded number of bytes at a time."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms import v2

import gpufeed
from gpufeed import DataError, Pipeline, sources
from gpufeed import transforms as T
from gpufeed.decoders import host as host_decoder
from gpufeed.runtime import reading
from tests.support.pipelines import COUNT, assert_same, indices_of, loader_for, write_folder
from tests.support.pixels import assert_alike, one_batch, pictures


@pytest.fixture
def reductions(monkeypatch):
    """The factors by which pictures were reduced."""
    found, decode = [], host_decoder.decode_reduced

    def noted(*given):
        factor, pixels = decode(*given)
        found.extend([factor] * (factor > 1))
        return factor, pixels

    monkeypatch.setattr(host_decoder, "decode_reduced", noted)
    return found


def by_pillow(path, steps, mode="RGB"):
    return v2.Compose([*steps, v2.PILToTensor()])(ImageOps.exif_transpose(Image.open(path)).convert(mode))


def ours(paths, steps, mode="rgb"):
    return one_batch(Pipeline(sources.ImageFolder(paths, mode=mode), steps, output={"dtype": "uint8"}), "torch")[0]


@pytest.fixture(scope="module")
def turned(tmp_path_factory):
    """One large picture in each EXIF orientation. No factor divides its sides."""
    root, image = tmp_path_factory.mktemp("turned"), v2.functional.to_pil_image(pictures(1, 3, 157, 211)[0])
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        image.resize((1689, 1251), Image.BICUBIC).save(root / f"{orientation}.jpg", exif=exif, quality=90)
    return sorted(root.iterdir())


@pytest.mark.parametrize(("size", "factor"), [(14, 8), (80, 4), (200, 2), (400, 1)])
def test_a_large_jpeg_is_reduced_as_far_as_its_result_stays_within_a_level(turned, reductions, size, factor):
    steps = [lambda t: t.CenterCrop((1203, 1245)), lambda t: t.Resize(size), lambda t: t.CenterCrop(size - 9)]
    found = ours(turned, [step(T) for step in steps])
    assert set(reductions) == {factor} - {1}
    assert_alike(found, [by_pillow(path, [step(v2) for step in steps]) for path in turned])
    whole = ours(turned, [T.Resize((size, size))], "gray")
    assert_alike(whole, [by_pillow(path, [v2.Resize((size, size))], "L") for path in turned])


@pytest.mark.parametrize(
    "steps", [[T.Resize((64, 64), antialias=False)], [T.Resize((64, 64), "nearest")], [T.Pad(1), T.Resize((64, 64))]]
)
def test_nothing_is_reduced_for_a_step_that_would_show_it(turned, reductions, steps):
    ours(turned[:1], steps)
    assert not reductions


def harsh(kind, height=1500, width=2000):
    rng, (rows, columns) = np.random.default_rng(0), np.indices((height, width))
    values = {
        "noise": lambda: rng.integers(0, 256, (height, width, 3)),
        "print": lambda: (
            255 * ((rng.random((height // 3, width // 2)) > 0.3).repeat(3, 0).repeat(2, 1) | (rows % 30 > 16))
        ),
        "stripes": lambda: 255 * ((columns + rows // 50) % 13 < 6),
        "flat colours": lambda: 255 * rng.integers(0, 2, (height // 30, width // 25, 3)).repeat(30, 0).repeat(25, 1),
    }[kind]()
    return Image.fromarray(values.astype(np.uint8)).convert("RGB")


@pytest.mark.parametrize("kind", ["noise", "print", "stripes", "flat colours"])
@pytest.mark.parametrize("size", [90, 180, 370])
def test_even_harsh_pictures_stay_within_a_level(tmp_path, kind, size):
    harsh(kind).save(path := tmp_path / "a.jpg", quality=90)
    assert_alike(ours([path], [T.Resize(size)]), [by_pillow(path, [v2.Resize(size)])])


def test_a_large_file_about_which_libjpeg_complains_has_pillows_pixels(tmp_path, turned, reductions):
    data = turned[5].read_bytes()
    (path := tmp_path / "a.jpg").write_bytes(data[:-2] + b"spare bytes" * 9 + data[-2:])
    assert_alike(ours([path], [T.Resize(100)]), [by_pillow(path, [v2.Resize(100)])])
    assert not reductions


@pytest.mark.parametrize("way", ["torch", "dali", "partly-cached"])
def test_a_batch_beyond_the_bytes_in_flight_is_made_in_pieces(tmp_path, monkeypatch, way):
    if way == "dali":
        pytest.importorskip("nvidia.dali")
    paths, arguments = write_folder(tmp_path), {"batch_size": 11, "shuffle": True, "seed": 0}
    expected, pieces, read = list(loader_for(way, tmp_path, **arguments)), [], reading.read_pieces

    def noted(*given):
        for part, fields in read(*given):
            pieces.append(
                sum(picture.weight(given[0]["image"].decoding) for picture in fields["image"].pictures.values())
            )
            yield part, fields

    monkeypatch.setattr(reading, "PIECE_BYTES", 20_000)
    monkeypatch.setattr(reading, "cores_per_rank", lambda: 1)
    monkeypatch.setattr("gpufeed.runtime.pixels.read_pieces", noted)
    assert_same(loader_for(way, tmp_path, **arguments), expected)
    assert len(pieces) >= 8 and max(pieces) <= 20_000 + 12_500  # the limit, and the picture that passes it

    paths[9].write_bytes(paths[9].read_bytes().replace(b"\xff\xdb", b"\xff\xfe"))
    with pytest.warns(UserWarning, match="009.jpg"):
        assert indices_of(loader_for(way, tmp_path, batch_size=COUNT, on_error="skip")) == [
            *range(9),
            *range(10, COUNT),
        ]


def test_pieces_of_different_sizes_are_named(tmp_path, monkeypatch):
    write_folder(tmp_path)
    monkeypatch.setattr(reading, "PIECE_BYTES", 1)
    with pytest.raises(DataError, match=r"000\.jpg gives 60×44 and .*001\.jpg gives 56×47"):
        list(loader_for("torch", tmp_path, []))


def test_a_header_that_claims_more_than_the_file_holds_gives_pillows_pixels(tmp_path):
    data = bytearray(write_folder(tmp_path, 1, (40, 48))[0].read_bytes())
    at = data.index(b"\xff\xc0") + 5
    data[at : at + 2] = (400).to_bytes(2, "big")
    (path := tmp_path / "tall.jpg").write_bytes(data)
    (found,) = next(iter(gpufeed.DataLoader(Pipeline(sources.ImageFolder([path]), output={"dtype": "uint8"}))))
    assert torch.equal(found[0], by_pillow(path, []))
