"""Recognise folders with an array file for each sample, and which of them are fields of the same samples."""

from __future__ import annotations

import fnmatch
import glob
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpufeed.errors import DataError
from gpufeed.io.array_files import ArrayDecoding, StoredArray, read_array
from gpufeed.io.locations import Location, is_inside, open_file
from gpufeed.sources.listing.pairing import stem
from gpufeed.tools.init.arrays import FIELDS, KINDS, Found, arrays_in, field_settings, in_batch_order, members
from gpufeed.tools.init.survey import PROBES, TARGET_NAME, Candidate, Omission, Survey, spread, without_split

#: Fewer numbered files than this are fields or parts, and so are fewer files of any names.
_FEWEST_NUMBERED, _FEWEST_PAIRED, _FEWEST = 4, 8, 33
_NUMBERED = re.compile(r"(\D*)(\d(?:.*\d)?)(\D*)")
_PART = re.compile("part|shard|chunk|batch", re.I)
_TIFFS = (".tif", ".tiff")


@dataclass(frozen=True, eq=False)
class _Series:
    """Files of one kind, by what tells their samples apart."""

    folder: Location
    pattern: str
    files: dict[str, Location]
    name: str
    #: What the stems have around that. None unless the files are all that their folder holds.
    affixes: tuple[str, str] | None = None

    @property
    def first(self) -> Location:
        return next(iter(self.files.values()))


def tiff_maps(survey: Survey) -> Iterator[Candidate]:
    """TIFFs that image sources would refuse or cut down. Masks of such a kind beside photographs are still masks."""
    some = (folder.names("image")[0] for folder in spread([] if survey.file else survey.holding("image"), PROBES))
    images = survey.files("image") if any(name.lower().endswith(_TIFFS) for name in some) else []
    tiffs = [path for path in images if path.suffix.lower() in _TIFFS]
    series = list(_series(survey, [*tiffs, *survey.files(*KINDS)])) if 2 * len(tiffs) > len(images) else []
    inputs = [one for one in series if not TARGET_NAME.search(one.name)] or series
    if any(one.first.suffix.lower() in _TIFFS and _is_no_image(one) for one in inputs):
        yield from _candidates(survey, series)


def sample_files(survey: Survey) -> Iterator[Candidate]:
    yield from _candidates(survey, [one for one in _series(survey, survey.files(*KINDS)) if not _are_parts(one)])


def _series(survey: Survey, files: list[Location]) -> Iterator[_Series]:
    in_folders: dict[tuple[Location, str], list[Location]] = defaultdict(list)
    namesakes: dict[tuple[Location, str], list[Location]] = defaultdict(list)
    for file in files:
        in_folders[file.parent, file.suffix].append(file)
        namesakes[file.parent.parent, file.name].append(file)
    stems = {key: {file.stem for file in own} for key, own in in_folders.items()}
    endings = Counter(folder for folder, _ in in_folders)
    above, taken = {parent for folder in endings for parent in folder.parents}, set[Location]()
    for (folder, ending), own in in_folders.items():
        alone = folder not in above and endings[folder] == 1
        found = list(_numbered(survey, folder, own, alone))
        if not found and len(own) >= _FEWEST_PAIRED:
            twins = (other for (other, end), names in stems.items() if names == stems[folder, ending])
            if len(own) >= _FEWEST or sum(survey.split_of(one) == survey.split_of(folder) for one in twins) > 1:
                by_stem = {file.stem: file for file in own}
                found = [_Series(folder, f"*{ending}", by_stem, folder.name, ("", "") if alone else None)]
        taken.update(file for one in found for file in one.files.values())
        yield from found
    for (folder, name), own in namesakes.items():  # a folder for each sample
        if len(own) >= _FEWEST_NUMBERED and own[0] not in taken and is_inside(folder, survey.root):
            yield _Series(folder, f"*/{glob.escape(name)}", {file.parent.name: file for file in own}, stem(name))


def _numbered(survey: Survey, folder: Location, files: list[Location], alone: bool) -> Iterator[_Series]:
    """0001_x.npy and 0001_y.npy are two fields. cat_1.npy and dog_2.npy are not, and nor are names made of a hash."""
    groups: dict[tuple[str, str], dict[str, Location]] = defaultdict(dict)
    for file in files:
        if parts := _NUMBERED.fullmatch(file.stem):
            groups[parts[1], parts[3]][parts[2]] = file
    # A split's few files still count where another split has enough.
    enough = 1 if survey.split_of(files[0]) not in (None, "train") and len(files) > 1 else _FEWEST_NUMBERED
    large = {affixes: own for affixes, own in groups.items() if len(own) >= enough}
    largest = max(large.values(), key=len, default={})
    splits = {survey.split_of(next(iter(own.values()))) for own in large.values()}
    apart = len(splits) > 1 or all(own.keys() & largest.keys() for own in large.values())
    if not apart or 2 * sum(map(len, large.values())) < len(files):
        return
    names = [file.name for file in files]
    for (before, after), own in large.items():
        patterns = [
            f"{glob.escape(before)}{wild}{glob.escape(after)}{files[0].suffix}" for wild in ("*", "*[0-9]", "[0-9]*")
        ]
        pattern = min(patterns, key=lambda one: len(fnmatch.filter(names, one)))
        name = without_split(before + after) if len(large) > len(splits) else ""
        yield _Series(
            folder, pattern, own, name or folder.name, (before, after) if alone and len(own) == len(files) else None
        )


def _probes(series: _Series, key: str | None = None) -> list[StoredArray]:
    """Opening the source names any that cannot be read."""
    found, problem = [], None
    for path in spread(list(series.files.values()), 3):
        try:
            with open_file(path) as file:
                found.append(read_array(file, str(path), ArrayDecoding(kind="map", key=key)))
        except DataError as error:
            problem = error
    if not found and problem:
        raise problem
    return found


def _keys(series: _Series) -> list[str | None]:
    return max((members(path) for path in spread(list(series.files.values()), 3)), key=lambda keys: keys != [None])


def _is_no_image(series: _Series) -> bool:
    try:
        values, _, order, *_ = _probes(series)[0]
    except DataError:
        return False
    channels = 1 if values.ndim == 2 else min(values.shape) if order is None else values.shape[order[0]]
    if values.dtype.kind == "f":
        return not (values.dtype == np.float32 and channels == 1 and ((values >= 0) & (values <= 1)).all())
    plain = values.dtype in (np.uint8, np.uint16, np.bool_)
    return not plain or (values.ndim > 2 and (order is None or channels not in (3, 4)))


def _are_parts(series: _Series) -> bool:
    """Whether each file seems to hold many samples."""
    shapes = [[one.values.shape for one in _probes(series, key)] for key in _keys(series)]
    uneven = any(len({*own}) > 1 and len({shape[1:] for shape in own}) == 1 and len(own[0]) < 3 for own in shapes)
    in_time = series.first.suffix in (".nc", ".nc4") and any(len(own[0]) > 2 and own[0][0] > 1 for own in shapes)
    return uneven or in_time or any(len(own[0]) > 3 for own in shapes) or bool(_PART.search(series.first.stem))


def _candidates(survey: Survey, series: list[_Series]) -> Iterator[Candidate]:
    by_split: dict[str | None, list[_Series]] = defaultdict(list)
    for one in series:
        by_split[survey.split_of(one.first)].append(one)
    if not by_split.keys() & {"train", None} and max((len(one.files) for one in series), default=0) < _FEWEST_NUMBERED:
        return
    main = next(split for split in ("train", None, *by_split) if split in by_split)
    in_series = {file for one in series for file in one.files.values()}
    spare = [path for path in survey.files(*KINDS) if path not in in_series]
    fields, omissions = {}, list[Omission]()
    for split, own in by_split.items():
        first = max(own, key=lambda one: len(one.files))
        partners = [one for one in own if one.files.keys() & first.files.keys() and (split or main is None)]
        for one in (one for one in own if one not in partners):
            why = "they are no partners of the files in use. Move them there, or give their folder as DATA."
            omissions.append(Omission(survey.name(one.folder / one.pattern), why, True))
        fields[split] = _fields(partners, omissions)
        for path in [path for path in spare if survey.split_of(path) == split][:_FEWEST]:
            beside = {name: one for name, one in arrays_in(survey, path) if one.data.shape[:1] == (len(first.files),)}
            if beside and not beside.keys() & fields[split].keys():
                fields[split] |= beside
                spare.remove(path)
    for path in spare:
        why = "it is neither one of the samples nor an array with a row for each."
        omissions.append(Omission(survey.name(path), why, bool(TARGET_NAME.search(path.stem) or survey.split_of(path))))
    reasons = {"fields": f"with one sample in each file, {FIELDS}"}
    for split, found in fields.items():
        if found:
            settings = field_settings(in_batch_order(found, survey.target), survey.target, split == main)
            missed = tuple(omissions) if split == main else ()
            labelled = found.keys() >= fields[main].keys()
            yield Candidate({"type": "arrays", "fields": settings}, split, reasons, missed, labelled=labelled)


def _fields(partners: list[_Series], omissions: list[Omission]) -> dict[str, Found]:
    whole_folders = len({one.affixes for one in partners}) == 1 and partners[0].affixes is not None
    found: dict[str, Found] = {}
    for one in partners:
        path = one.folder if whole_folders else one.folder / one.pattern
        for key in (keys := _keys(one)):
            values, packing, order, *_ = _probes(one, key)[0]
            name = key.replace("/", "_") if key and (len(keys) > 1 or len(partners) == 1) else without_split(one.name)
            name = name or "data"
            name += f"_{len(found) + 1}" if name in found else ""
            values = packing.chosen(None, values.dtype, "value").without_gaps().apply(values)
            values = values.transpose(order) if order else values
            data = np.broadcast_to(values, (len(one.files), *values.shape))
            is_tiff = one.first.suffix.lower() in _TIFFS
            if data.dtype.kind in "biuf":
                found[name] = Found(
                    {"path": path} | ({"key": key} if key else {}), data, name, is_tiff, order is not None
                )
            else:
                why = f"it holds {data.dtype}. Save it as numbers."
                omissions.append(
                    Omission(f"{name} in files such as {one.first.name}", why, bool(TARGET_NAME.search(name)))
                )
    return found
