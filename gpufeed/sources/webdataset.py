"""Images and labels in tar shards, read in place."""

from __future__ import annotations

import glob
import os
import re
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from pydantic.json_schema import SkipJsonSchema

from gpufeed.base.progress import progress
from gpufeed.errors import ConfigError, DataError
from gpufeed.io.braces import expand_braces
from gpufeed.io.tar import Member, TarFiles, members
from gpufeed.io.text import Encoding
from gpufeed.sources.base import ImageSource, Split, existing
from gpufeed.sources.labels import labelled
from gpufeed.sources.samples import Samples
from gpufeed.sources.scan import entries, is_hidden, is_image
from gpufeed.sources.shard_labels import LabelReader, as_numbers


@dataclass(frozen=True)
class WebDataset(ImageSource):
    """Images and labels in plain tar files, read in place.

    Args:
        path: A tar file, a folder of them, a glob or a brace pattern. In Python also a list.
        image: The images' extension, where a sample has several.
        label: The extension of the member that holds the label. The default is `cls`.
        label_key: The label's key in a JSON member, with dots for nested ones. The default is one with a usual name.
        mode: `rgb`, or `gray` to decode to one channel.
        exif: Whether to apply the EXIF orientation.
        max_pixels: The most pixels that an image may have.
        encoding: The encoding of the text. Without it, Unicode is recognised, and Windows-1252 is guessed with a
            warning.
    """

    tag = "webdataset"

    path: Path | SkipJsonSchema[list[Path]]
    _: KW_ONLY
    image: str | None = None
    label: str | None = None
    label_key: str | None = None
    encoding: Encoding | None = None
    path_keys = ("path",)

    def _open(self, fitted: Mapping[str, Any] | None, split: Split) -> Samples:
        patterns = self.path if isinstance(self.path, list) else [self.path]
        shards = [shard for pattern in patterns for shard in _shards(pattern)]
        labels = LabelReader(self.label_key, self.encoding)
        index = _Index(shards, self.image, self.label or (self.label_key and "json"), labels)
        with progress(f"Indexing {len(shards):,} shards", len(shards)) as advance:
            for number in range(len(shards)):
                index.add(number)
                advance(1)
        files, codes = index.files, np.array(index.codes)
        if not len(files):
            raise DataError(f"{self.path} holds no samples. A sample is files like 001.jpg and 001.cls.", key="path")
        images = self._images(files)
        if not index.code_of and not (self.label or self.label_key):
            note = "The shards hold no .cls files, so no labels. If another extension holds them, give it as `label`."
            return Samples({"image": images}, ("image",), len(files), split(len(files), None), notes=(note,))
        if codes.min() < 0:
            raise DataError(
                f"{files.name(int(codes.argmin()))}: the sample has no .{index.label} file, so no label. "
                "Add one, or give the labels' extension as `label`."
            )
        text_before = fitted is not None and any(isinstance(name, str) for name in fitted.get("classes", ()))
        names = list(index.code_of) if text_before else as_numbers(list(index.code_of))

        def place(name: Any) -> str:
            return files.name(index.codes.index(names.index(name)))

        return labelled(images, names, codes, fitted, split, place, labels.notes)


class _Index:
    """The samples found so far: each one's image, and its label's text by number, or -1."""

    def __init__(self, shards: list[str], image: str | None, label: str | None, labels: LabelReader) -> None:
        self._shards, self._labels = shards, labels
        self._image = image and image.lower().lstrip(".")
        self.label = (label or "cls").lower().lstrip(".")
        self.files = TarFiles(shards)
        self.codes = array("q")
        self.code_of: dict[str, int] = {}

    def add(self, number: int) -> None:
        shard = self._shards[number]
        # By key and not by adjacency, since `tar` writes a folder in any order unless it is told to sort.
        images: dict[str, Member | None] = {}
        codes: dict[str, int] = {}
        try:
            with open(shard, "rb") as file:
                for key, extension, member in _parts(file, shard):
                    image = images.setdefault(key, None)
                    if extension == self.label:
                        if key in codes:
                            raise DataError(f"{shard}: it holds {member.name} twice. Give each sample its own name.")
                        text = self._labels.text(file, _stored(member, shard), shard)
                        codes[key] = self.code_of.setdefault(text, len(self.code_of))
                    elif extension == self._image or (not self._image and is_image(member.name)):
                        if image is not None:
                            raise DataError(
                                f"{shard}: the sample {key!r} has two images, {image.name} and {member.name}. A "
                                "sample's name ends at its first dot: rename one, or choose one, as in `image: jpg`."
                            )
                        images[key] = _stored(member, shard)
        except OSError as error:
            raise DataError(f"{shard}: cannot be read ({error.strerror}). Check that you may read it.") from None
        for key, image in images.items():
            if image is None:
                wanted = f".{self._image} file" if self._image else "image"
                raise DataError(f"{shard}: the sample {key!r} has no {wanted}. Add it, or remove the sample's files.")
            self.files.append(number, image)
            self.codes.append(codes.get(key, -1))


def _parts(file: BinaryIO, shard: str) -> Iterator[tuple[str, str, Member]]:
    """Each member that belongs to a sample, with the sample's key and what follows it."""
    for member in members(file, shard):
        *folders, last = member.name.split("/")
        folders = [folder for folder in folders if folder not in (".", "..")]
        start, _, extension = last.partition(".")
        if extension and not any(map(is_hidden, [*folders, last])):
            yield "/".join([*folders, start]), extension.lower(), member


def _stored(member: Member, shard: str) -> Member:
    if not member.plain:
        raise DataError(
            f"{shard}: {member.name} is a link or a sparse file, so its data cannot be read in place. "
            "Make the shard with `tar --dereference --hard-dereference`."
        )
    return member


def _shards(pattern: Path) -> Iterator[str]:
    whole = os.path.abspath(os.path.expanduser(pattern))
    for path in [whole] if os.path.exists(whole) else expand_braces(whole):
        if os.path.isdir(path):
            found = [
                os.path.join(path, name) for name in entries(path)[1] if re.search(r"\.(tar(\.\w+)?|tgz)$", name, re.I)
            ]
            found = [name for name in found if name.lower().endswith(".tar")] or found
        elif os.path.exists(path) or not re.search(r"[*?[]", os.path.relpath(path, _existing_part(path))):
            found = [str(existing(path, "path"))]
        else:
            # The folders that exist may have brackets in their names.
            base = _existing_part(path)
            matches = glob.glob(os.path.relpath(path, base), root_dir=base, recursive=True)
            found = sorted(filter(os.path.isfile, (os.path.join(base, match) for match in matches)))
        if not found:
            raise ConfigError(f"`path`: {path} gives no tar files. Check the folder and the pattern.", key="path")
        yield from found


def _existing_part(path: str) -> Path:
    parents = Path(path).parents
    return next((parent for parent in parents if os.path.isdir(parent)), parents[-1])
