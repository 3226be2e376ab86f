"""Whatever Pillow reads arrives as Pillow reads it, on every engine. What it cannot read is a DataError."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps, PngImagePlugin
from torchvision.transforms import v2

from gpufeed import DataError, DataLoader, GpufeedError, Pipeline, sources
from gpufeed import transforms as T
from tests.support.opened import damaged
from tests.support.pixels import assert_alike, on_engines, one_batch, pictures

every_engine = on_engines("dali", "torch", "dataset")
PHOTO = v2.functional.to_pil_image(pictures(1, 3, 70, 93)[0])
ORIENTATION = 0x0112


def encoded(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def exif_of(orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    return exif


def see_through(mode):
    image = PHOTO.convert(mode)
    image.putalpha(PHOTO.getchannel(0))
    return image


def forms():
    text = PngImagePlugin.PngInfo()
    text.add(b"gAMA", struct.pack(">I", 100_000))
    text.add_text("Comment", "gamma 1")
    frames = {"save_all": True, "append_images": [ImageOps.invert(PHOTO)]}
    return {
        **{f"{mode}.jpg": encoded(PHOTO.convert(mode), "JPEG") for mode in ("RGB", "L", "CMYK")},
        **{f"{mode}.png": encoded(PHOTO.convert(mode), "PNG") for mode in ("RGB", "L", "P", "1")},
        **{f"{mode}.png": encoded(see_through(mode), "PNG") for mode in ("RGBA", "LA")},
        **{f"{mode}.tif": encoded(PHOTO.convert(mode), "TIFF") for mode in ("RGB", "CMYK", "P")},
        **{f"sampled{way}.jpg": encoded(PHOTO, "JPEG", subsampling=way) for way in (0, 1)},
        "progressive.jpg": encoded(PHOTO, "JPEG", progressive=True),
        "restarts.jpg": encoded(PHOTO, "JPEG", restart_marker_blocks=3),
        "not ycbcr.jpg": encoded(PHOTO, "JPEG", keep_rgb=True),
        "trailer.jpg": encoded(PHOTO, "JPEG") + b"a phone's video",
        "two frames.jpg": encoded(PHOTO, "MPO", **frames),
        "gamma.png": encoded(PHOTO, "PNG", pnginfo=text),
        "keyed.png": encoded(PHOTO.convert("P"), "PNG", transparency=52),
        "animated.png": encoded(PHOTO, "PNG", **frames),
        "animated.gif": encoded(PHOTO, "GIF", **frames),
        "lzw.tiff": encoded(PHOTO, "TIFF", compression="tiff_lzw"),
        "a.bmp": encoded(PHOTO, "BMP"),
        "a.webp": encoded(PHOTO, "WEBP"),
        "a.ppm": encoded(PHOTO, "PPM"),
        "really png.JPG": encoded(PHOTO, "PNG"),
        "über 写真 [1].PNG": encoded(PHOTO, "JPEG"),
    }


def written(folder, contents):
    for name, data in contents.items():
        (folder / name).write_bytes(data)
    return [folder / name for name in contents]


def assert_read_as(files, expected, engine, steps=lambda t: [], within=1.0, **options):
    pipeline = Pipeline(sources.ImageFolder(files, **options), steps(T), output={"dtype": "uint8"})
    for file, image, reference in zip(files, one_batch(pipeline, engine)[0], expected, strict=True):
        reference = reference.convert("L" if options.get("mode") == "gray" else "RGB")
        assert_alike([image], [v2.Compose([*steps(v2), v2.PILToTensor()])(reference)], within, file.name)


def upright(files):
    return [ImageOps.exif_transpose(Image.open(file)) for file in files]


@every_engine
@pytest.mark.filterwarnings("error:gpufeed")
@pytest.mark.parametrize("mode", ["rgb", "gray"])
def test_every_form(tmp_path, engine, mode):
    files = written(tmp_path, forms())
    assert_read_as(files, upright(files), engine, within=0.1, mode=mode)
    assert_read_as(files, upright(files), engine, lambda t: [t.Resize(66), t.CenterCrop(50)], mode=mode)


@every_engine
def test_deep_pixels_are_scaled(tmp_path, engine):
    grey = np.array(PHOTO.convert("L"))
    deep = Image.fromarray(grey.astype(np.uint16) * 257)
    contents = {
        "16.png": encoded(deep, "PNG"),
        "16.tif": encoded(deep, "TIFF"),
        "16.pgm": encoded(deep.convert("I"), "PPM"),
    }
    contents["big endian.tif"] = encoded(Image.fromarray((grey.astype(np.uint16) * 257).astype(">u2")), "TIFF")
    contents["float.tif"] = encoded(Image.fromarray(grey / np.float32(255)), "TIFF")
    assert_read_as(written(tmp_path, contents), [Image.fromarray(grey)] * 5, engine, within=0)


def test_lab_can_be_read_as_grey(tmp_path):
    files = written(tmp_path, {"lab.tif": encoded(PHOTO.convert("LAB"), "TIFF")})
    assert_read_as(files, [Image.open(files[0]).convert("RGB")], "dataset", mode="gray")


@every_engine
@pytest.mark.filterwarnings("error:gpufeed")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_all_orientations_with_crops(tmp_path, engine, format):
    files = written(tmp_path, {f"{n}.{format}": encoded(PHOTO, format, exif=exif_of(n)) for n in range(1, 9)})
    assert_read_as(files, upright(files), engine, lambda t: [t.CenterCrop((41, 56))], 0.1)
    assert_read_as(files, upright(files), engine, lambda t: [t.Resize(66), t.RandomHorizontalFlip(1), t.CenterCrop(33)])
    if format != "TIFF":
        assert_read_as(files, map(Image.open, files), engine, lambda t: [t.CenterCrop(41)], 0.1, exif=False)


@on_engines("dali")
@pytest.mark.filterwarnings("error:gpufeed")
def test_random_regions_of_turned_jpegs(tmp_path, engine):
    turned = written(tmp_path, {f"{n}.jpg": encoded(PHOTO, "JPEG", exif=exif_of(n)) for n in range(1, 9)})
    plain = written(tmp_path, {f"{n}.bmp": encoded(image, "BMP") for n, image in enumerate(upright(turned))})
    for step in (T.RandomCrop((19, 34)), T.RandomResizedCrop(64)):
        batches = (one_batch(Pipeline(sources.ImageFolder(files * 3), [step]), engine)[0] for files in (turned, plain))
        assert_alike(*batches)


def app1(payload):
    return b"\xff\xe1" + struct.pack(">H", len(payload) + 2) + payload


def exif_block(value, kind=3, entries=1, before=b""):
    tag = struct.pack(">HHI", ORIENTATION, kind, 1) + struct.pack(">Hxx" if kind == 3 else ">I", value)
    return app1(b"Exif\0\0MM\0*" + struct.pack(">IH", 8, entries) + before + tag + bytes(4))


@every_engine
@pytest.mark.filterwarnings("ignore:::PIL")
def test_odd_exif_is_read_as_pillow_reads_it(tmp_path, engine):
    jpeg = encoded(PHOTO.crop((0, 0, 64, 64)), "JPEG")
    blocks = {
        "long": exif_block(6, kind=4),
        "twice": exif_block(6) + exif_block(3),
        "out of range": exif_block(9),
        "cut short": exif_block(6, entries=5),
        "broken neighbour": exif_block(6, entries=2, before=struct.pack(">HHII", 0x10F, 2, 500, 9000)),
        "xmp": app1(b'http://ns.adobe.com/xap/1.0/\0<x tiff:Orientation="8"/>'),
    }
    contents = {f"{name}.jpg": jpeg[:2] + block + jpeg[2:] for name, block in blocks.items()}
    scan = jpeg.index(b"\xff\xda")
    files = written(tmp_path, contents | {"late.jpg": jpeg[:scan] + exif_block(6) + jpeg[scan:]})
    assert_read_as(files, upright(files), engine, within=0.1)


def test_a_tag_that_pillow_cannot_write_back_does_not_spoil_an_image(tmp_path):
    jpeg = encoded(PHOTO, "JPEG")
    block = exif_block(6, entries=2, before=struct.pack(">HHI4s", 0x100, 2, 4, b"abc"))  # a width that is text
    files = written(tmp_path, {"a.jpg": jpeg[:2] + block + jpeg[2:] + b"trailer"})
    assert_read_as(files, [Image.open(io.BytesIO(jpeg)).transpose(Image.Transpose.ROTATE_270)], "dataset", within=0)


@every_engine
@pytest.mark.filterwarnings("error:gpufeed")
def test_one_pixel_and_one_line(tmp_path, engine):
    sizes = [(1, 1), (1, 9), (9, 1), (2, 2)]
    contents = {
        f"{size}.{form}": encoded(PHOTO.resize(size), form) for size in sizes for form in ("PNG", "JPEG", "GIF")
    }
    files = written(tmp_path, contents)
    for steps in (lambda t: [t.Resize((64, 64))], lambda t: [t.Resize((1, 1))], lambda t: [t.CenterCrop(3)]):
        assert_read_as(files, upright(files), engine, steps)
    busy = [T.RandomResizedCrop(8), T.RandAugment(), T.GaussianBlur(21), T.ScaleJitter(2), T.Letterbox(4)]
    assert one_batch(Pipeline(sources.ImageFolder(files), busy), engine)[0].shape == (12, 3, 4, 4)


@every_engine
def test_real_files_of_odd_formats(real_data, engine):
    files = sorted((real_data / "formats").iterdir())
    assert_read_as(files, upright(files), engine, lambda t: [t.Resize(96), t.CenterCrop(80)])


def png_chunk(kind, payload):
    return struct.pack(">I", len(payload)) + kind + payload + struct.pack(">I", zlib.crc32(kind + payload))


@every_engine
@pytest.mark.parametrize(("bits", "colour"), [(8, 0), (1, 0), (8, 6)])
def test_a_huge_png_is_refused_from_its_header(tmp_path, engine, bits, colour):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", 30_000, 30_000, bits, colour, 0, 0, 0))
    data = b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", zlib.compress(bytes(99))) + png_chunk(b"IEND", b"")
    limit, files = Image.MAX_IMAGE_PIXELS, written(tmp_path, {"huge.png": data})
    # The file holds too few pixels to be decoded, so only a check of the header can give this message.
    with pytest.raises(DataError, match=r"huge\.png: its header declares 30000×30000 pixels.*`max_pixels`"):
        one_batch(Pipeline(sources.ImageFolder(files), [T.Resize(8)]), engine)
    assert limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("format", ["JPEG", "BMP"])
def test_the_limit_can_be_set(tmp_path, format):
    files = written(tmp_path, {"a.jpg": encoded(PHOTO, format)})
    assert Pipeline(sources.ImageFolder(files, max_pixels=70 * 93))[0][0].shape == (3, 70, 93)
    with pytest.raises(DataError, match="above the limit of 6,509"):
        Pipeline(sources.ImageFolder(files, max_pixels=70 * 93 - 1))[0]


@every_engine
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "the file is empty"),
        (b"<html>", "not an image"),
        *((encoded(PHOTO, form)[:1200], "the image is damaged or cut short") for form in ("JPEG", "PNG")),
    ],
    ids=["empty", "text", "jpeg", "png"],
)
def test_unreadable_files_are_named(tmp_path, engine, data, message):
    files = written(tmp_path, {"good.jpg": encoded(PHOTO, "JPEG"), "bad.jpg": data})
    with pytest.raises(DataError, match=rf"bad\.jpg: {message}"):
        one_batch(Pipeline(sources.ImageFolder(files)), engine)


@on_engines("dali", "torch")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "TIFF", "WEBP", "BMP"])
def test_random_damage_gives_a_batch_or_our_error(tmp_path, engine, format):
    clean = encoded(PHOTO.resize((20, 12)), format, exif=exif_of(6))
    clean = encoded(PHOTO.resize((20, 12)), format) if format == "PNG" else clean
    files, outcomes = written(tmp_path, {"clean.png": clean, "damaged.png": clean}), set()
    pipeline = Pipeline(sources.ImageFolder(files, max_pixels=10**6), [T.RandomResizedCrop(64)])
    with DataLoader(pipeline, batch_size=2, engine=engine, num_workers=1, device="cpu") as loader:
        for data in damaged(clean, 30):
            files[1].write_bytes(data)
            try:
                outcomes.add(next(iter(loader))[0].shape)
            except GpufeedError as error:
                outcomes.add("damaged.png" in str(error))
    assert True in outcomes and outcomes <= {True, torch.Size([2, 3, 64, 64])}
