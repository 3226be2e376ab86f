"""Decoding on the host: only a region, reduced if that is allowed, and a bounded number of bytes at a time."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms import v2

import gpufeed
from gpufeed import DataError, Pipeline, sources
from gpufeed import transforms as T
from gpufeed.columns import ImageFiles, Loading, Selection
from gpufeed.columns.files import OpenedPictures
from gpufeed.decoders import host
from gpufeed.io.files import Paths
from gpufeed.io.pictures import Decoding
from gpufeed.primitives import Window
from tests.support.opened import damaged
from tests.support.pipelines import (
    COUNT,
    assert_same,
    indices_of,
    limit_pieces,
    loader_for,
    take_the_plain_way,
    write_folder,
)
from tests.support.pixels import assert_alike, one_batch, pictures


@pytest.fixture
def reductions(monkeypatch):
    """The factors by which pictures were reduced."""
    found, regions = [], host._regions

    def noted(*given):
        found.extend(factor for factor in regions(*given).factors.tolist() if factor > 1)
        return regions(*given)

    monkeypatch.setattr(host, "_regions", noted)
    return found


def by_pillow(path, steps, mode="RGB"):
    return v2.Compose([*steps, v2.PILToTensor()])(ImageOps.exif_transpose(Image.open(path)).convert(mode))


def ours(paths, steps, mode="rgb", **keys):
    return one_batch(
        Pipeline(sources.ImageFolder(paths, mode=mode, **keys), steps, output={"dtype": "uint8"}), "torch"
    )[0]


@pytest.fixture(scope="module")
def turned(tmp_path_factory):
    """One large picture in each EXIF orientation. No factor divides its sides."""
    root, image = tmp_path_factory.mktemp("turned"), v2.functional.to_pil_image(pictures(1, 3, 157, 211)[0])
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        image.resize((1689, 1251), Image.BICUBIC).save(root / f"{orientation}.jpg", exif=exif, quality=90)
    return sorted(root.iterdir())


@pytest.mark.parametrize(("size", "factor"), [(14, 8), (75, 8), (80, 4), (200, 2), (400, 1)])
def test_a_draft_keeps_twice_the_size_of_its_result(turned, reductions, size, factor):
    steps = [lambda t: t.CenterCrop((1203, 1245)), lambda t: t.Resize(size), lambda t: t.CenterCrop(size - 9)]
    found = ours(turned, [step(T) for step in steps], draft=True)
    assert set(reductions) == {factor} - {1}
    assert_alike(found, [by_pillow(path, [step(v2) for step in steps]) for path in turned])
    whole = ours(turned, [T.Resize((size, size))], "gray", draft=True)
    assert_alike(whole, [by_pillow(path, [v2.Resize((size, size))], "L") for path in turned])


@pytest.mark.parametrize(
    "steps", [[T.Resize((64, 64), antialias=False)], [T.Resize((64, 64), "nearest")], [T.Pad(1), T.Resize((64, 64))]]
)
def test_nothing_is_reduced_for_a_step_that_would_show_it(turned, reductions, steps):
    ours(turned[:1], steps, draft=True)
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
@pytest.mark.parametrize("size", [90, 370])
def test_by_default_even_harsh_pictures_have_pillows_result(tmp_path, reductions, kind, size):
    harsh(kind).save(path := tmp_path / "a.jpg", quality=90)
    assert_alike(ours([path], [T.Resize(size)]), [by_pillow(path, [v2.Resize(size)])])
    assert not reductions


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
    expected, pieces, load = list(loader_for(way, tmp_path, **arguments)), [], OpenedPictures.load

    def noted(self, part, *others):
        pieces.append(self.weights[part].sum())
        return load(self, part, *others)

    limit_pieces(monkeypatch, 20_000)
    monkeypatch.setattr(OpenedPictures, "load", noted)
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
    limit_pieces(monkeypatch, 1)
    with pytest.raises(DataError, match=r"000\.jpg gives 60×44 and .*001\.jpg gives 56×47"):
        list(loader_for("torch", tmp_path, []))


def test_a_header_that_claims_more_than_the_file_holds_gives_pillows_pixels(tmp_path):
    data = bytearray(write_folder(tmp_path, 1, (40, 48))[0].read_bytes())
    at = data.index(b"\xff\xc0") + 5
    data[at : at + 2] = (400).to_bytes(2, "big")
    (path := tmp_path / "tall.jpg").write_bytes(data)
    (found,) = next(iter(gpufeed.DataLoader(Pipeline(sources.ImageFolder([path]), output={"dtype": "uint8"}))))
    assert torch.equal(found[0], by_pillow(path, []))


def regions_of(paths, rectangles, mode="rgb"):
    column, loading = ImageFiles(Paths(map(str, paths)), Decoding(mode)), Loading()
    opened = column.open(Selection.of(range(len(paths))), loading)
    images, steps = opened.load(slice(0, len(paths)), [Window.cropping(np.array(rectangles))], False)
    images = loading.runner.result(steps, images, loading.workspace, True) if steps else images
    return [images.on_host(place) for place in range(len(paths))]


def any_rectangle(rng, height, width):
    top, left = int(rng.integers(height)), int(rng.integers(width))
    return top, left, int(rng.integers(1, height - top + 1)), int(rng.integers(1, width - left + 1))


@pytest.mark.parametrize("mode", ["rgb", "gray"])
def test_any_region_of_any_jpeg_has_pillows_very_pixels(tmp_path, monkeypatch, mode):
    rng, paths, rectangles, expected = np.random.default_rng(0), [], [], []
    for number in range(300):
        image = Image.fromarray(rng.integers(0, 256, (*rng.integers(1, 90, 2), 3), np.uint8))
        exif = Image.Exif()
        exif[0x0112] = 1 + number % 8
        options = {"subsampling": number % 3, "progressive": number % 5 == 0, "restart_marker_blocks": number % 7 // 4}
        paths.append(tmp_path / f"{number}.jpg")
        image.convert("L" if number % 11 == 0 else "RGB").save(paths[-1], exif=exif, **options)
        whole = np.atleast_3d(ImageOps.exif_transpose(Image.open(paths[-1])).convert("L" if mode == "gray" else "RGB"))
        rectangles.append(any_rectangle(rng, *whole.shape[:2]))
        top, left, height, width = rectangles[-1]
        expected.append(whole[top : top + height, left : left + width])
    with monkeypatch.context() as patch:
        patch.setattr(host.PillowDecoder, "decode", lambda *given: pytest.fail("libjpeg has left one"))
        assert all(map(np.array_equal, regions_of(paths, rectangles, mode), expected))
    take_the_plain_way(monkeypatch)
    assert all(map(np.array_equal, regions_of(paths, rectangles, mode), expected))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}])
def test_any_region_of_a_damaged_jpeg_has_pillows_outcome_and_prints_nothing(tmp_path, capfd, options):
    file, rng, path, outcomes = io.BytesIO(), np.random.default_rng(1), tmp_path / "a.jpg", set()
    v2.functional.to_pil_image(pictures(1, 3, 70, 93)[0]).save(file, "JPEG", **options)
    marked = [
        file.getvalue()[:-90] + bytes([0xFF, code]) + file.getvalue()[-90:] for code in (0xC0, 0xC4, 0xD8, 0xD9, 0x02)
    ]
    for data in [*marked, *damaged(file.getvalue(), 150)]:
        path.write_bytes(data)
        try:
            whole = np.asarray(Image.open(path).convert("RGB"))
        except Exception:
            outcomes.add("refused")
            with pytest.raises(DataError, match=r"a\.jpg"):
                regions_of([path], [(0, 0, 1, 1)])
        else:
            outcomes.add("read")
            top, left, height, width = rectangle = any_rectangle(rng, *whole.shape[:2])
            assert np.array_equal(regions_of([path], [rectangle])[0], whole[top : top + height, left : left + width])
    assert outcomes == {"read", "refused"}
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("draft", [False, True])
def test_a_system_without_the_kernels_gets_the_same_batches(turned, monkeypatch, draft):
    chains = [[T.RandomResizedCrop(40)], [T.Resize(90), T.CenterCrop(50)]]
    expected = [ours(turned, steps, draft=draft) for steps in chains]
    take_the_plain_way(monkeypatch)
    assert all(
        torch.equal(ours(turned, steps, draft=draft), fast) for steps, fast in zip(chains, expected, strict=True)
    )
