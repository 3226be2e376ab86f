"""Images and labels in tar shards, read in place."""

from __future__ import annotations

import functools
import json
import re
import zlib
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
from pydantic.json_schema import SkipJsonSchema

from gpufeed.base.progress import progress
from gpufeed.errors import ConfigError, DataError
from gpufeed.io import locations
from gpufeed.io.blobs import Blob, Blobs
from gpufeed.io.cache_folder import digest
from gpufeed.io.locations import Location, PathOrUrl, StorageOptions
from gpufeed.io.overlap import overlapped
from gpufeed.io.remote import Info
from gpufeed.io.tar import Member, TarFiles, TarShard, members
from gpufeed.io.text import Encoding
from gpufeed.io.urls import Url
from gpufeed.sources.base import ImageSource, Split
from gpufeed.sources.images.shard_labels import LabelReader, as_numbers, label_bytes
from gpufeed.sources.labels import labelled
from gpufeed.sources.listing.scan import entries, is_hidden, is_image, matching
from gpufeed.sources.samples import Samples

#: Each holds some megabytes of its shard, and this many fill a network.
_INDEXED_AT_ONCE = 16


class _Part(NamedTuple):
    """A member of a sample."""

    #: The sample's name, and what follows it in the member's.
    key: str
    extension: str
    member: Member
    #: Its bytes, if it is the label.
    label: bytes


@dataclass(frozen=True)
class WebDataset(ImageSource):
    """Images and labels in plain tar files, read in place.

    A sample is the files of one shard whose names agree up to the first dot. They need not be adjacent. If it has
    several images, choose one as in `image="jpg"` or `image="left.png"`. A brace pattern takes `{a,b}` as well as
    `{000..127}`.

    A label is a number, a name or a JSON object, whose usual keys are those like `label`, `cls` and `class`. With a
    `label_key`, `label` defaults to `json`. Shards without any label give images alone.

    Args:
        path: A tar file, a folder of them, a glob or a brace pattern. In Python also a list.
        image: The images' extension, where a sample has several.
        label: The extension of the member that holds the label. The default is `cls`.
        label_key: The label's key in a JSON member, with dots for nested ones. The default is one with a usual name.
        mode: `rgb`, or `gray` to decode to one channel.
        exif: Whether to apply the EXIF orientation.
        max_pixels: The most pixels that an image may have.
        draft: Whether a large JPEG may be decoded at a reduced scale that keeps twice the size of its result.
        encoding: The encoding of text that has no byte-order mark, such as `cp1252`. The default is UTF-8.
        storage_options: What fsspec needs for URLs, such as an endpoint or credentials.
    """

    tag = "webdataset"

    path: PathOrUrl | SkipJsonSchema[list[PathOrUrl]]
    _: KW_ONLY
    image: str | None = None
    label: str | None = None
    label_key: str | None = None
    encoding: Encoding | None = None
    storage_options: StorageOptions = None
    path_keys = ("path",)

    def _open(self, fitted: Mapping[str, Any] | None, split: Split) -> Samples:
        patterns = self.path if isinstance(self.path, list) else [self.path]
        server = next((pattern for pattern in patterns if isinstance(pattern, Url)), None)
        found = [one for some in overlapped(lambda pattern: [*_shards(pattern)], patterns, server) for one in some]
        shards = list(overlapped(_opened, found, server))
        labels = LabelReader(self.label_key, self.encoding)
        index = _Index(shards, self.image, self.label or (self.label_key and "json"), labels)
        read = functools.partial(_parts, label=index.label)
        if server is not None:
            kept = Blobs("index", digest(str(server.parent), index.label), f"the members of shards in {server.parent}")
            read = functools.partial(_kept_parts, label=index.label, kept=kept)
        with progress(f"Indexing {len(shards):,} shards", len(shards)) as advance:
            for number, parts in enumerate(overlapped(read, shards, server, _INDEXED_AT_ONCE)):
                index.add(number, parts)
                advance(1)
        files, codes = index.files, np.array(index.codes)
        if not len(files):
            raise DataError(f"{self.path} holds no samples. A sample is files like 001.jpg and 001.cls.", key="path")
        images = self._column(files)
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

        return labelled("image", images, names, codes, fitted, split, place, labels.notes)


class _Index:
    """The samples found so far: each one's image, and its label's text by number, or -1."""

    def __init__(self, shards: list[TarShard], image: str | None, label: str | None, labels: LabelReader) -> None:
        self._shards, self._labels = shards, labels
        self._image = image and image.lower().lstrip(".")
        self.label = (label or "cls").lower().lstrip(".")
        self.files = TarFiles(shards)
        self.codes = array("q")
        self.code_of: dict[str, int] = {}

    def add(self, number: int, parts: list[_Part]) -> None:
        shard = self._shards[number].name
        # By key and not by adjacency, since `tar` writes a folder in any order unless it is told to sort.
        images: dict[str, Member | None] = {}
        codes: dict[str, int] = {}
        for key, extension, member, label in parts:
            image = images.setdefault(key, None)
            if extension == self.label:
                if key in codes:
                    raise DataError(f"{shard}: it holds {member.name} twice. Give each sample its own name.")
                text = self._labels.text(label, _stored(member, shard), shard)
                codes[key] = self.code_of.setdefault(text, len(self.code_of))
            elif extension == self._image or (not self._image and is_image(member.name)):
                if image is not None:
                    raise DataError(
                        f"{shard}: the sample {key!r} has two images, {image.name} and {member.name}. A "
                        "sample's name ends at its first dot: rename one, or choose one, as in `image: jpg`."
                    )
                images[key] = _stored(member, shard)
        for key, image in images.items():
            if image is None:
                wanted = f".{self._image} file" if self._image else "image"
                raise DataError(f"{shard}: the sample {key!r} has no {wanted}. Add it, or remove the sample's files.")
            self.files.append(number, image)
            self.codes.append(codes.get(key, -1))


def _parts(shard: TarShard, label: str) -> list[_Part]:
    parts = []
    try:
        with locations.open_file(shard.place) as file:
            for member in members(file, shard.name):
                *folders, last = member.name.split("/")
                folders = [folder for folder in folders if folder not in (".", "..")]
                start, _, extension = last.partition(".")
                if extension and not any(map(is_hidden, [*folders, last])):
                    data = label_bytes(file, member) if extension.lower() == label else b""
                    parts.append(_Part("/".join([*folders, start]), extension.lower(), member, data))
    except OSError as error:
        raise DataError(f"{shard.name}: cannot be read ({error.strerror}). Check that you may read it.") from None
    return parts


def _kept_parts(shard: TarShard, label: str, kept: Blobs) -> list[_Part]:
    """To index a remote shard is to download most of it, which no later run or other split should repeat."""
    if (stored := kept.get(shard.identity)) is not None:
        rows = json.loads(zlib.decompress(stored.data))
        return [_Part(key, end, Member(*member), data.encode("latin-1")) for key, end, member, data in rows]
    parts = _parts(shard, label)
    if shard.identity:
        text = json.dumps([(*rest, data.decode("latin-1")) for *rest, data in parts])
        kept.add([Blob(shard.identity, np.frombuffer(zlib.compress(text.encode()), np.uint8))])
    return parts


def _stored(member: Member, shard: str) -> Member:
    if not member.plain:
        raise DataError(
            f"{shard}: {member.name} is a link or a sparse file, so its data cannot be read in place. "
            "Make the shard with `tar --dereference --hard-dereference`."
        )
    return member


def _shards(pattern: Location) -> Iterator[tuple[Location, Info | None]]:
    for place, info in matching(pattern, "path", "tar files"):
        if not info.is_folder:
            yield place, info
            continue
        names = [name for name in entries(place)[1] if re.search(r"\.(tar(\.\w+)?|tgz)$", name, re.I)]
        if not names:
            raise ConfigError(f"`path`: {place} gives no tar files. Check the folder and the pattern.", key="path")
        yield from ((place / name, None) for name in [name for name in names if name.lower().endswith(".tar")] or names)


def _opened(found: tuple[Location, Info | None]) -> TarShard:
    place = locations.pinned(*found)
    readable = locations.with_ranges(place)
    return TarShard(str(place), readable if isinstance(readable, Url) else str(readable), locations.identity(place))
