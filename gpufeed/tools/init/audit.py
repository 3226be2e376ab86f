"""Account for every file that a pipeline does not read, whichever recogniser wrote it."""

from __future__ import annotations

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from gpufeed.io.locations import Location, is_inside
from gpufeed.io.urls import Url
from gpufeed.pipeline import Pipeline
from gpufeed.sources.kinds import IMAGES
from gpufeed.sources.listing.pairing import stem
from gpufeed.sources.listing.scan import is_image
from gpufeed.tools.init.arrays import KINDS as ARRAY_KINDS
from gpufeed.tools.init.folders import common_folder, relative, with_parts
from gpufeed.tools.init.masks import are_masks
from gpufeed.tools.init.survey import (
    MEDIA,
    PROBES,
    Candidate,
    Omission,
    Survey,
    kind_of,
    split_named,
    spread,
    start_of,
)
from gpufeed.tools.init.tables import KINDS as TABLE_KINDS
from gpufeed.tools.init.text import Draft


class _Verdict(NamedTuple):
    why: str
    serious: bool = False


_AS_DATA = "To use it instead, give it as DATA."
_COPIES = _Verdict("copies of images that are read.")
_NO_LABEL = _Verdict("nothing that is read gives them a label.")
_NOT_LISTED = _Verdict("not in the data set's own lists of its splits.")
_NOT_FOR_TRAINING = _Verdict("not needed for training.")
_UNRELATED = _Verdict("no part of this source.")
_OTHER_TABLE = _Verdict(f"another table. {_AS_DATA}")
_LIKE_FOLDERS = _Verdict("the folders give the classes.")
_ALTERNATIVE = _Verdict(f"other annotation of the same images. {_AS_DATA}")
_MASKS = _Verdict("they look like masks. To use them instead, give their folder as DATA.")
_MORE_CLASSES = _Verdict("they lie in class folders. Move them to the others, or write a split for their folder.", True)
_MORE_SHARDS = _Verdict("further shards. Unpack any that are compressed, and put them beside the others.", True)
_MORE_ROWS = _Verdict("further parts of the table. Give `path` a glob or a list that has them too.", True)
_MORE_IMAGES = _Verdict("annotation, it seems, of images that are left out. Merge it with the one in use.", True)
_OTHER_DATA = _Verdict(f"named like a split or a shard, so it may be the real data. {_AS_DATA}", True)
_SPLIT_LIST = _Verdict(
    "a list of a split's images, which this source cannot follow. Give each split a folder, or a table of its file "
    "names and classes.",
    True,
)
_MAYBE_LABELS = _Verdict(
    "the pipeline has no labels, and they may be in there. Save them as a table with a column of file names, or for "
    "arrays as a .npy file.",
    True,
)
_UNKNOWN_FORM = _Verdict(
    "annotation that could not be matched with the images. Convert it to COCO, VOC or YOLO files, to masks, or to a "
    "table with a column of file names.",
    True,
)

_NO_DATA = re.compile(
    r"(readme|licen[cs]e|citation|copying|changelog|requirements).*|classes\.txt|obj\.data|_darknet\.labels"
    r"|.*\.(md|rst|pdf|html?|py|ipynb|sh|bat|log|cache|names|ya?ml|toml|cfg|ini)",
    re.I,
)
_FOR_PREDICTION = re.compile("submission|unlabel|unsup|(?<![a-z])pred", re.I)
_ARCHIVES = ("zip", "tar", "tgz", "rar", "7z")
#: By source, the kind of the file that each image has.
_SIDECARS = {"voc": "xml", "yolo": "txt", "image_folder": "txt"}
_CLASSIFIERS = [f"{kind.field}_{form}" for kind in MEDIA for form in ("folder", "table")]
_TEXT_BYTES = 2**20
# One or two images beside the data are figures for its README.
_FEW_IMAGES = 2


class Audit:
    """`pipelines` are those of the draft, with training's first. `recognised` may include candidates that it lacks."""

    def __init__(self, survey: Survey, draft: Draft, pipelines: list[Pipeline], recognised: list[Candidate]) -> None:
        self._survey, self._draft, self._type = survey, draft, draft.train.source["type"]
        #: What the samples' files are. All that is said of images here holds for sounds and videos in their place.
        self._media = next((kind for kind in MEDIA if self._type.startswith(kind.field)), IMAGES)
        self._by_folder = self._type == f"{self._media.field}_folder"
        stores = [column.files for one in pipelines for column in one._recipe.samples.columns.values()]
        holders = {files.holder(row) for files in stores if files for row in range(len(files))}
        #: The files that are read, as text, since there may be millions.
        self._read = holders if isinstance(survey.root, Url) else set(map(os.path.normpath, holders))
        self._classes = {str(name) for name in pipelines[0].classes}
        one_class = self._by_folder and len(self._classes) < 2 and not draft.train.fields
        self._unlabelled = one_class or len(pipelines[0]._recipe.fields) == 1
        self._recognised = {one.source.get("path") for one in recognised}
        self._listed = bool(draft.train.lists) and self._type != "torchvision"

    def omissions(self) -> Iterator[Omission]:
        survey = self._survey
        if survey.file:
            yield from self._other_splits(survey.file)
            return
        groups: dict[tuple[tuple[str, ...], str, _Verdict], list[Location]] = defaultdict(list)
        for (folder, kind), files in self._unread.items():
            if kind == self._media.field:
                groups[self._top(folder), kind, self._image_verdicts[folder]] += files
                continue
            for some in [files] if len(files) > PROBES or self._are_sidecars(files) else [[file] for file in files]:
                groups[self._top(folder), kind, self._verdict(kind, some)] += some
        yield from (Omission(self._describe(kind, files), *verdict) for (_, kind, verdict), files in groups.items())
        for folder, cause in survey.unlisted.items():
            if is_inside(folder, survey.root):
                yield Omission(survey.name(folder), cause, survey.split_of(folder) in ("train", "val"))
        covered = [path for one in self._draft.used.values() for path in one.paths]
        if deep := [one for one in survey.folders if one.cut_short and not _is_in_any(one.path, covered)]:
            yield Omission(f"what lies below {survey.name(deep[0].path)}", f"too deep to be searched. {_AS_DATA}")
        folders = map(self._place, set(map(os.path.dirname, self._read)))
        splits = set(filter(None, map(survey.split_of, folders)))
        if len(splits) > 1 and len(self._draft.used) == 1 and not self._listed:
            why = "their files are all read as one. Give each a folder or an annotation file of its own in DATA."
            yield Omission(f"the splits {' and '.join(sorted(splits))}", why, True)

    def unremarkable(self) -> str:
        """What is left out where there are no omissions."""
        survey, trifles = self._survey, [*self._draft.train.trifles]
        used = {path for one in self._draft.used.values() for path in (*one.paths, *one.lists)}
        folders = [] if survey.file else survey.folders
        files = (one.path / name for one in folders for name in one.files if _is_no_data(name))
        if first := next((file for file in files if file not in used), None):
            trifles.append(f"files such as {survey.name(first)}")
        if survey.file:
            trifles.append("whatever lies beside DATA, which was not looked at")
        return f"only {' and '.join(trifles)}" if trifles else "nothing"

    def _other_splits(self, file: Location) -> Iterator[Omission]:
        """The user has chosen one file, but may not know that the folder would do."""
        tree = self._survey.tree
        for name in tree.entries(file.parent)[1] if split_named(file.name) and tree.is_file(file) else ():
            if name != file.name and kind_of(name) == kind_of(file.name) and split_named(name):
                yield Omission(self._survey.name(file.parent / name), "to use it as a split, give the folder as DATA.")

    def _top(self, folder: Location) -> tuple[str, ...]:
        """The name of the subfolder of DATA in which it lies, if it is not DATA itself."""
        return folder.parts[len(self._survey.root.parts) :][:1]

    def _place(self, name: str) -> Location:
        """The path that a source calls `name`."""
        root = self._survey.root
        return with_parts(root, name.removeprefix(root.start).split("/")) if isinstance(root, Url) else Path(name)

    def _is_copy(self, file: Location) -> bool:
        """Whether a file with its stem is read, and starts with the same bytes."""
        other = self._read_stems.get(file.stem)
        return other is not None and start_of(file, _TEXT_BYTES) == start_of(self._place(other), _TEXT_BYTES)

    def _describe(self, kind: str, files: list[Location]) -> str:
        if len(files) <= 3:
            return ", ".join(map(self._survey.name, files))
        nouns = {"": "files"} | {one.field: f"{one.noun}s" for one in MEDIA}
        what = nouns.get(kind, f".{kind} files")
        return f"{len(files):,} {what} in {self._survey.name(common_folder(files))}, such as {files[0].name}"

    @functools.cached_property
    def _unread(self) -> dict[tuple[Location, str], list[Location]]:
        """By folder and kind. What a recogniser or a dropped split has accounted for is not among them."""
        used, name_of = self._draft.used.values(), self._survey.name
        unused = [own for own, _ in self._draft.dropped if isinstance(own, Candidate)]
        dropped = [path for own in unused for path in own.parts or own.paths[:1]]
        known = {path for one in used for path in (*one.paths, *one.parts) if self._survey.tree.is_file(path)}
        known |= {path for one in used for path in one.lists} | set(dropped).difference(self._draft.train.paths)
        said = {omission.what for one in used for omission in one.omissions}
        annotations = [one.source["path"] for one in used if self._type in ("voc", "yolo")]
        annotations += [one.source["root"] for one in used if "captions" in self._draft.train.source]
        unread = defaultdict(list)
        for folder, names in ((one.path, one.files) for one in self._survey.folders):
            if _is_in_any(folder, known) or name_of(folder) in said:
                continue
            sidecar = _SIDECARS[self._type] if _is_in_any(folder, annotations) else None
            start = f"{folder}/" if isinstance(folder, Url) else os.path.join(folder, "")
            for name in names:
                if start + name in self._read or _is_no_data(name):
                    continue
                file, kind = folder / name, kind_of(name)
                of_a_sample = stem(name) in self._read_stems or start + stem(name) in self._read
                paired = kind == sidecar and (of_a_sample or (kind == "xml" and not self._listed))
                of_arrays = self._type == "arrays" and kind in ARRAY_KINDS
                if not (paired or of_arrays or file in known or (said and name_of(file) in said)):
                    unread[folder, kind].append(file)
        return unread

    @functools.cached_property
    def _read_stems(self) -> dict[str, str]:
        return {stem(os.path.basename(file)): file for file in self._read}

    @functools.cached_property
    def _stems(self) -> frozenset[str]:
        kind = self._media.field
        return frozenset().union(*(folder.stems(kind) for folder in self._survey.holding(kind)))

    @functools.cached_property
    def _image_verdicts(self) -> dict[Location, _Verdict]:
        folders = {folder: files for (folder, kind), files in self._unread.items() if kind == self._media.field}
        siblings = Counter(folder.parent for folder in folders)
        return {folder: self._image_verdict(files, siblings[folder.parent]) for folder, files in folders.items()}

    def _image_verdict(self, files: list[Location], siblings: int) -> _Verdict:
        folder, survey = files[0].parent, self._survey
        if all(map(self._is_copy, spread(files, PROBES))):
            return _COPIES
        if self._media is IMAGES and are_masks(survey, files):
            return _MASKS._replace(serious=self._type in _CLASSIFIERS and not survey.target)
        if self._listed:
            return _NOT_LISTED
        in_classes = folder.name in self._classes or (siblings > 1 and survey.root not in (folder, folder.parent))
        wanted = self._type in _CLASSIFIERS or survey.split_of(folder) == "train"
        untouched = len(files) == sum(map(self._media.has, survey.tree.entries(folder)[1]))
        return _MORE_CLASSES if in_classes and wanted and untouched else _NO_LABEL

    def _verdict(self, kind: str, files: list[Location]) -> _Verdict:
        if self._type == "webdataset" and kind in ("tar", "tgz"):
            return _MORE_SHARDS
        if all(map(self._is_for_prediction, files)):
            return _NOT_FOR_TRAINING
        if any(_without_numbers(part) in map(_without_numbers, files) for part in self._draft.train.parts[:1]):
            return _MORE_ROWS
        of_split = any(split_named(file.name) in ("train", "val") for file in files)
        sidecars = self._are_sidecars(files)
        words = set() if sidecars or not self._stems else set().union(*map(_words, spread(files, PROBES)))
        if not (sidecars or self._recognised.intersection(files) or self._name_images(words)):
            if kind in _ARCHIVES:  # the download, unless there are shards
                return _OTHER_DATA if kind == "tar" and self._by_folder and _are_shards(files) else _UNRELATED
            if self._unlabelled:
                return _MAYBE_LABELS
            if self._type == "table" and kind in TABLE_KINDS:
                return _OTHER_TABLE
            return _OTHER_DATA if of_split and self._by_folder else _UNRELATED
        if self._listed:
            return _NOT_LISTED if sidecars else _ALTERNATIVE
        if of_split and not sidecars and not self._unlabelled and "val" not in self._draft.used:
            return _SPLIT_LIST
        if self._unlabelled:
            return _UNKNOWN_FORM
        if self._by_folder:  # a text file for each image is its caption
            return _LIKE_FOLDERS if (sidecars and kind == "txt") or self._classes <= words else _UNKNOWN_FORM
        return _MORE_IMAGES if self._has_spare_images else _ALTERNATIVE

    def _is_for_prediction(self, file: Location) -> bool:
        of_test = self._survey.split_of(file) == "test" and "test" not in self._draft.used
        return of_test or bool(_FOR_PREDICTION.search(relative(file, self._survey.root)))

    def _are_sidecars(self, files: list[Location]) -> bool:
        """Whether there is one for each image."""
        return len(files) > 1 and 2 * sum(
            file.stem in self._stems or stem(file.stem) in self._stems for file in files
        ) >= len(files)

    def _name_images(self, words: set[str]) -> bool:
        """A short number in a file is no sign that it means an image."""
        names = {stem(word) if self._media.has(word) else word for word in words if not word.isdigit() or len(word) > 4}
        return len(names & self._stems) > _FEW_IMAGES

    @functools.cached_property
    def _has_spare_images(self) -> bool:
        folders = (folder for folder, verdict in self._image_verdicts.items() if verdict in (_NO_LABEL, _MORE_CLASSES))
        spare = (self._unread[folder, self._media.field] for folder in folders if not self._is_for_prediction(folder))
        return sum(map(len, spare)) > _FEW_IMAGES


def _is_no_data(name: str) -> bool:
    return bool(_NO_DATA.fullmatch(name)) and not is_image(name)


def _is_in_any(place: Location, folders: Collection[Location]) -> bool:
    return any(one in folders for one in (place, *place.parents))


def _are_shards(files: list[Location]) -> bool:
    return any(re.search(r"(?<![0-9])0[0-9]+\.tar$", file.name) for file in files)


def _words(file: Location) -> set[str]:
    return set(re.findall(r"""[^\s"'<>,;|/\\]+""", start_of(file, _TEXT_BYTES).decode(errors="replace")))


def _without_numbers(file: Location) -> str:
    return re.sub("[0-9]+", "0", str(file))
