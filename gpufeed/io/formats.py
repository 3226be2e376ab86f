"""Tell from its first bytes what a file is, when it is not what its reader takes, and say what does read it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from gpufeed.errors import DataError

AS_MAP = "save the values with numpy.save, and give them to the `arrays` source with `kind: map`"
TIFFS_AS_MAPS = "give the folder of TIFFs to the `arrays` source with `kind: map`, which keeps their values"


class Format(NamedTuple):
    name: str
    #: A pattern for its first bytes.
    start: bytes
    extensions: str
    fix: str


def _through(reader: str) -> str:
    return f"Read it with {reader}, {AS_MAP}."


def _plug_in(package: str, call: str) -> str:
    return f"Install {package} and run `{call}` before you build the pipeline, or convert it to PNG."


_UNPACK = "Unpack it first."
SOUND = Format(
    "a sound file",
    rb"RIFF....WAVE|fLaC|ID3[\x02-\x04]\0",
    ".wav .flac .ogg .opus .mp3",
    "The `audio_folder` and `audio_table` sources read it.",
)
_FORMATS = [
    SOUND,
    Format(
        "a HEIC image",
        rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)",
        ".heic .heif",
        _plug_in("pillow-heif", "pillow_heif.register_heif_opener()"),
    ),
    Format("an AVIF image", rb"....ftypavi[fs]", ".avif", "Install Pillow 11.3 or later, or convert it to PNG."),
    Format("a JPEG XL image", rb"\xff\x0a|\0\0\0\x0cJXL ", ".jxl", _plug_in("pillow-jxl-plugin", "import pillow_jxl")),
    Format(
        "a JPEG of more than 8 bits", rb"\xff\xd8.*\xff[\xc1-\xc3]\0[\x0b\x11][\x0c\x10]", "", _through("imagecodecs")
    ),
    Format("an OpenEXR image", rb"v/1\x01", ".exr", _through("OpenEXR")),
    Format("a Radiance HDR image", rb"#\?(RADIANCE|RGBE)\n", ".hdr", _through("OpenCV")),
    Format("a DICOM file", rb".{128}DICM\x02\0", ".dcm", _through("pydicom")),
    Format("a NIfTI volume", rb".{344}n\+1\0", ".nii .nii.gz", _through("nibabel")),
    Format("an HDF5 file", rb"\x89HDF", ".h5 .hdf5 .nc", "The `arrays` source reads it, with a `key`."),
    Format("a NetCDF-3 file", rb"CDF[\x01\x02\x05]", "", "The `arrays` source reads it, with a `key`."),
    Format("a NumPy array", rb"\x93NUMPY", ".npy .npz", "The `arrays` source reads it."),
    Format("a tar file", rb".{257}ustar[\0 ][0 ]", ".tar", "The `webdataset` source reads it."),
    Format("a Parquet file", rb"PAR1\x15", ".parquet", "The `table` and `image_table` sources read it."),
    Format("a Feather file", rb"ARROW1\0", ".feather .arrow", "Save it as Parquet."),
    Format(
        "a video",
        rb"....ftyp(iso|mp4|qt|M4V)|\x1aE\xdf\xa3|RIFF....AVI ",
        ".mp4 .mov .avi .mkv .webm",
        "The `video_folder` and `video_table` sources read it.",
    ),
    Format("a playlist", rb"#EXTM3U|ffconcat version", ".m3u8", "What it names is never opened. Give those files."),
    Format("a PDF document", rb"%PDF-", ".pdf", "Save its pages as images."),
    Format("an SVG drawing", rb"(<\?xml[^>]*>\s*)?(<![^>]*>\s*)*<svg", ".svg", "Render it as PNG."),
    Format("a zip archive or an Excel workbook", rb"PK\x03\x04", ".zip .xlsx", "Unpack it, or save the sheet as CSV."),
    Format("an Excel workbook", rb"\xd0\xcf\x11\xe0", ".xls", "Save the sheet as CSV."),
    Format("a gzip archive", rb"\x1f\x8b", ".gz .tgz", _UNPACK),
    Format("a bzip2 archive", rb"BZh.1AY", ".bz2", _UNPACK),
    Format("an xz archive", rb"\xfd7zXZ", ".xz", _UNPACK),
    Format("a Zstandard archive", rb"\x28\xb5\x2f\xfd", ".zst", _UNPACK),
    Format("a pickle", rb"\x80[\x04\x05]\x95", ".pkl", "Pickles are never loaded: save its data in another format."),
    Format("a Git LFS pointer", rb"version https://git-lfs", "", "Run `git lfs pull` to replace it with the data."),
]
#: How much of a file `identify` looks at.
SIGNATURE_BYTES = 4096


def identify(head: bytes | bytearray) -> Format | None:
    return next((known for known in _FORMATS if re.match(known.start, head[:SIGNATURE_BYTES], re.DOTALL)), None)


def refuse_other_format(head: bytes | bytearray, name: str, wanted: str) -> None:
    if found := identify(head):
        raise DataError(f"{name}: this is {found.name}, not {wanted}. {found.fix}")


def advice_on(names: Iterable[str]) -> str:
    """For a folder that lacks what was looked for: what reads the first of its files that has a known extension."""
    known = {extension: one for one in _FORMATS for extension in one.extensions.split()}
    for name in names:
        if found := known.get(".nii" if name.endswith(".nii.gz") else os.path.splitext(name)[1].lower()):
            return f" It has {name}, which is {found.name}. {found.fix}"
    return ""
