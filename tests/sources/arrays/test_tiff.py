import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from gpufeed import DataError, Pipeline
from gpufeed.sources import Arrays, ImageFolder
from tests.support.array_files import assert_fields, delivered, numbers

pytestmark = pytest.mark.filterwarnings("error:gpufeed")

PIXELS = numbers((10, 14, 4), "uint8")


def read(folder, kind="map", **settings):
    return delivered(Arrays({"x": {"path": folder, "kind": kind, **settings}}))


def geotiff(path, values, nodata=None, scale=None):
    tags = [] if nodata is None else [(42113, "s", 0, nodata)]
    if scale is not None:
        tags += [
            (42112, "s", 0, f'<GDALMetadata><Item name="SCALE" sample="0" role="scale">{scale}</Item></GDALMetadata>')
        ]
    tifffile.imwrite(path, values, extratags=tags)


def with_pillow(mode, **settings):
    return lambda path: (
        Image.fromarray(PIXELS).convert("RGB" if mode == "P" else "RGBA").convert(mode).save(path, **settings)
    )


def with_tifffile(values, **settings):
    return lambda path: tifffile.imwrite(path, values, **settings)


IMAGES = {
    **{mode: with_pillow(mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK")},
    "JPEG": with_pillow("YCbCr", compression="jpeg"),
    "LZW": with_pillow("RGB", compression="tiff_lzw"),
    "fax": with_pillow("1", compression="group4"),
    "turned": with_pillow("RGB", tiffinfo={274: 6}),
    "mirrored": with_pillow("L", tiffinfo={274: 2}),
    "white is zero": with_tifffile(PIXELS[..., 0], photometric="miniswhite"),
    "white is zero in 16 bits": with_tifffile(PIXELS[..., 0] * np.uint16(257), photometric="miniswhite"),
    "4 bits": with_tifffile(PIXELS[..., 0] // 16, bitspersample=4),
    "12 bits": with_tifffile(PIXELS[..., 0] * np.uint16(16), bitspersample=12),
    "16 bits": with_tifffile(PIXELS[..., :3] * np.uint16(257)),
    "planes": with_tifffile(PIXELS[..., :3].transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
    "no data": with_tifffile(PIXELS[..., :3], extratags=[(42113, "s", 0, str(PIXELS[0, 0, 0]))]),
}


@pytest.mark.parametrize("image", IMAGES)
def test_an_image_looks_as_in_an_image_folder(tmp_path, image):
    (tmp_path / "class").mkdir()
    IMAGES[image](tmp_path / "class/a.tif")
    expected = delivered(ImageFolder(tmp_path))[0]
    np.testing.assert_allclose(np.broadcast_to(read(tmp_path, "image")[0], expected.shape), expected, atol=1e-6)


def test_a_palette_holds_classes_in_a_mask(tmp_path):
    IMAGES["P"](tmp_path / "a.tif")
    assert_fields(read(tmp_path, "mask"), [np.asarray(Image.open(tmp_path / "a.tif"), np.int64)[None]])


@pytest.mark.parametrize("compression", ["tiff_lzw", "packbits", "tiff_adobe_deflate"])
def test_what_pillow_compresses_is_read(tmp_path, compression):
    Image.fromarray(x := numbers((8, 9))).save(tmp_path / "a.tif", compression=compression)
    assert_fields(read(tmp_path), [x[None]])


def test_a_compression_that_cannot_be_read_is_not_called_damage(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as file:
        file.pages[0].tags["Compression"].overwrite(34661)
    with pytest.raises(DataError, match=r"a\.tif: tifffile cannot decompress JBIG.*Deflate"):
        read(tmp_path)


@pytest.mark.parametrize(
    "settings", [{"ome": True}, {"imagej": True}, {"metadata": {"axes": "YXC"}}, {"metadata": {"axes": "CXY"}}], ids=str
)
def test_named_pages_are_the_channels_however_many_they_are(tmp_path, settings):
    x, settings = numbers((12, 6, 5)), {"metadata": {"axes": "CYX"}, **settings}
    stored = x.transpose(["CYX".index(axis) for axis in settings["metadata"]["axes"]])
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="minisblack", **settings)
    assert_fields(read(tmp_path), [x[None]])


@pytest.mark.parametrize(
    ("mark", "nodata"),
    [
        (np.int16(-9999), "-9999"),
        (np.uint8(0), "0"),
        (np.float32(-999.9), "-999.9"),
        (np.float32(np.nan), "nan"),
        (np.finfo("f4").min, "-3.40282e+38"),
        (np.finfo("f8").min, "-1.7976931348623157e+308"),
    ],
)
def test_no_data_is_missing_unless_the_stored_numbers_are_asked_for(tmp_path, mark, nodata):
    geotiff(tmp_path / "a.tif", x := np.array([[5, mark]], mark.dtype), nodata)
    for kind in "map", "value":
        np.testing.assert_array_equal(read(tmp_path, kind)[0], [[[5, np.nan]]])
    assert_fields(read(tmp_path, "value", unpack=False), [x[None]])


def test_what_a_mask_in_the_file_leaves_out_is_missing(tmp_path):
    valid = PIXELS[..., 3] > 100
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(PIXELS[..., :3], metadata=None)
        file.write(valid, photometric="mask", subfiletype=4, metadata=None)
    np.testing.assert_array_equal(read(tmp_path)[0][0], np.where(valid, PIXELS[..., :3].transpose(2, 0, 1), np.nan))


def test_a_scale_is_applied_if_it_is_asked_for(tmp_path):
    geotiff(tmp_path / "a.tif", x := np.int16([[5, -9999], [7, 8]]), "-9999", 0.5)
    with pytest.warns(UserWarning, match=r"a\.tif arrives as it is stored.*0.5 \* x"):
        assert_fields(read(tmp_path), [np.float32([[[5, np.nan], [7, 8]]])])
    assert_fields(read(tmp_path, unpack=False), [x[None].astype(np.float32)])
    assert_fields(read(tmp_path, unpack=True), [np.float32([[[2.5, np.nan], [3.5, 4]]])])


@pytest.mark.parametrize("kind", ["map", "value"])
def test_files_with_different_scales_are_never_mixed_as_stored(tmp_path, kind):
    for number, scale in enumerate([0.5, None, 2]):
        geotiff(tmp_path / f"{number:02}.tif", np.int16([[4, 4]]), scale=scale)
    assert read(tmp_path, kind)[0][:, 0, 0].tolist() == [2, 4, 8]
    for number in range(20):  # the second is not among those that are read at first
        geotiff(tmp_path / f"{number:02}.tif", np.int16([[4, 4]]), scale=2 if number == 1 else 0.5)
    with (
        pytest.warns(UserWarning, match="as it is stored"),
        pytest.raises(DataError, match=r"01\.tif has another scale"),
    ):
        read(tmp_path, kind)
    assert Pipeline(Arrays({"x": {"path": tmp_path, "kind": kind, "unpack": True}}))[1][0].tolist() == [[8, 8]]


def test_the_tiles_that_a_sparse_file_leaves_out_are_missing(tmp_path, caplog):
    tile, tags = numbers((16, 16)), [(42113, "s", 0, str(float(np.finfo("f4").min)))]
    settings = {"shape": (16, 32), "dtype": "f4", "tile": (16, 16), "compression": "zlib", "extratags": tags}
    tifffile.imwrite(tmp_path / "a.tif", iter([tile, None]), **settings)
    assert_fields(read(tmp_path), [np.hstack([tile, tile * np.nan])[None]])
    assert not caplog.records


def test_nan_survives_lerc(tmp_path):
    x = np.where(numbers((16, 32), "bool"), numbers((16, 32), seed=1), np.nan)
    tiles = (imagecodecs.lerc_encode(np.nan_to_num(tile), masks=tile == tile) for tile in np.hsplit(x, 2))
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=x.shape, dtype=x.dtype, tile=(16, 16), compression="lerc")
    assert_fields(read(tmp_path), [x[None]])
