"""What every source is: a frozen description that opens into columns."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, overload

import numpy as np
from pydantic import Field

from gpufeed.base.spec import Spec
from gpufeed.columns import Column, ImageFiles
from gpufeed.errors import ConfigError, DataError, suggest
from gpufeed.io import remote
from gpufeed.io.credentials import given_for
from gpufeed.io.files import Files
from gpufeed.io.locations import with_options
from gpufeed.io.pictures import MAX_PIXELS, Decoding
from gpufeed.io.urls import Url
from gpufeed.sources import faults
from gpufeed.sources.kinds import IMAGES, FileKind
from gpufeed.sources.samples import Samples

#: From the number of samples, and each one's class if there are classes, to the sorted rows of the wanted split.
#: It gives None where the split is the whole source.
Split = Callable[[int, np.ndarray | None], np.ndarray | None]


def whole(length: int, labels: np.ndarray | None) -> None:
    """The split that keeps every sample."""


@dataclass(frozen=True)
class Source(Spec):
    """Base of all sources."""

    #: The settings that hold paths, which a pipeline file resolves against its own folder. In a mapping, each
    #: value is a path, or a mapping with a `path`.
    path_keys: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        options = getattr(self, "storage_options", None)
        for key in self.path_keys:
            object.__setattr__(self, key, with_options(getattr(self, key), options))
        if options:
            paths = [getattr(self, key) for key in self.path_keys]
            object.__setattr__(self, "storage_options", given_for(options, paths))

    def _open(self, fitted: Mapping[str, Any] | None, split: Split) -> Samples:
        """Read the source. Use `fitted` if it is given, and otherwise fit on the rows that `split` selects.

        An error about one of the settings carries its name as `key`.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class FileSource(Source):
    """Base of the sources with a file for each sample. A subclass says which kind, and how the files are decoded."""

    _kind: ClassVar[FileKind]

    def _column(self, files: Files) -> Column:
        """The column that loads these files."""
        raise NotImplementedError


@dataclass(frozen=True)
class ImageSource(FileSource):
    """Base of the sources that read image files."""

    _: KW_ONLY
    mode: Literal["rgb", "gray"] = "rgb"
    exif: bool = True
    max_pixels: Annotated[int, Field(gt=0)] = MAX_PIXELS
    draft: bool = False
    _kind = IMAGES

    def _column(self, files: Files) -> ImageFiles:
        return ImageFiles(files, Decoding(self.mode, self.exif, self.max_pixels, draft=self.draft))


_Kind = Literal["file", "folder", "any"]


@overload
def existing(path: str | os.PathLike[str], key: str, kind: _Kind = ...) -> Path: ...
@overload
def existing(path: Url, key: str, kind: _Kind = ...) -> Url: ...
def existing(path: str | os.PathLike[str] | Url, key: str, kind: _Kind = "any") -> Path | Url:
    """`path` made absolute, or a ConfigError that offers the closest name on disk.

    A missing object is a DataError. A remote folder is taken on trust, as many servers give files but no folders.
    """
    if isinstance(path, Url):
        try:
            is_folder = kind == "folder" or remote.info(path).is_folder
        except DataError as error:
            error.key = (key,)
            raise
        if is_folder and kind == "file":
            raise ConfigError(f"`{key}`: {path} is not a file. Give the URL of a file.", key=key)
        return path
    given, path = os.fspath(path), Path(os.path.abspath(os.path.expanduser(path)))
    if not os.path.exists(path):
        if re.match(r"\w\w+:[/\\](?!/)", given):
            raise ConfigError(f"`{key}` looks like a URL, of which `Path` drops a slash. Give it as a string.", key=key)
        missing = path
        while not os.path.exists(missing.parent) and missing.parent != missing:
            missing = missing.parent
        try:
            hint = suggest(missing.name, os.listdir(missing.parent))
        except OSError:
            hint = ""
        raise ConfigError(f"`{key}`: {path} does not exist. {hint if '?' in hint else 'Check the path.'}", key=key)
    if kind != "any" and path.is_dir() != (kind == "folder"):
        raise ConfigError(f"`{key}`: {path} is not a {kind}. Give the path of a {kind}.", key=key)
    return path


def twins(names: Iterable[Any]) -> str | None:
    """The end of a warning, if two names differ only in letter case, the kind of space or a last full stop."""
    seen: dict[str, str] = {}
    for name in names:
        if isinstance(name, str) and len(name) > 1:
            twin = seen.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip(".\0"), name)
            if twin != name:
                return f"both {twin!r} and {name!r}, which count as different. If they are the same, spell them alike."
    return None


def fit_classes(
    found: Iterable[Any], fitted: Mapping[str, Any] | None, place: Callable[[Any], str]
) -> tuple[Sequence[Any], dict[Any, int]]:
    """The class names by label, and the label of each name in `found`.

    The names are `fitted`'s if it has them, and otherwise `found` in sorted order. `place` says where a name occurs.
    """
    names = sorted(set(found))
    classes = names if fitted is None or "classes" not in fitted else fitted["classes"]
    unknown = sorted(set(names).difference(classes))
    messages = (
        f"{place(name)}: the class {name!r} does not occur in the training data, so it has no label. "
        f"Correct it, or add it to the training data. {suggest(name, classes if at < faults.SUGGESTED else ())}"
        for at, name in enumerate(unknown)
    )
    faults.report("annotation", messages)
    classes = [*classes, *unknown]
    return classes, {name: label for label, name in enumerate(classes)}
