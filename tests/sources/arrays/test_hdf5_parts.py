"""Datasets whose values lie in other files."""

import gc
import os

import h5py
import numpy as np
import pytest

from gpufeed import DataError, Pipeline
from gpufeed.sources import Arrays
from tests.support.array_files import delivered

SHAPE = (3, 4, 5)


def write_part(folder, value, key="v"):
    """It is replaced, as HDF5 does not write to a file that is open."""
    with h5py.File(folder / "new", "w") as file:
        file[key] = np.full(SHAPE, value, "f4")
    os.replace(folder / "new", folder / "part0.h5")
    np.full(SHAPE, value, "f4").tofile(folder / "part0.raw")
    for path in folder.glob("part0.*"):
        os.utime(path, (value, value))


def virtual(path, source, key="v"):
    layout = h5py.VirtualLayout(SHAPE, "f4")
    layout[:] = h5py.VirtualSource(source, key, SHAPE)
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset("v", layout)


def linked(path, target, key="v"):
    with h5py.File(path, "a") as file:
        file[key] = h5py.ExternalLink(target, "v")


def numbered(path):
    space, settings = (
        h5py.h5s.create_simple(SHAPE, (h5py.h5s.UNLIMITED, *SHAPE[1:])),
        h5py.h5p.create(h5py.h5p.DATASET_CREATE),
    )
    space.select_hyperslab((0, 0, 0), (h5py.h5s.UNLIMITED, 1, 1), SHAPE, SHAPE)
    settings.set_virtual(space, b"part%b.h5", b"v", h5py.h5s.create_simple(SHAPE))
    with h5py.File(path, "w") as file:
        h5py.h5d.create(file.id, b"v", h5py.h5t.NATIVE_FLOAT, space, dcpl=settings)


def external(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("v", SHAPE, "f4", external=[(path.with_name("part0.raw"), 0, h5py.h5f.UNLIMITED)])


WAYS = {
    "virtual": lambda path: virtual(path, "part0.h5"),
    "virtual twice": lambda path: (virtual(path.with_name("b.h5"), "part0.h5"), virtual(path, "b.h5")),
    "virtual of a link": lambda path: (linked(path, "part0.h5", "link"), virtual(path, ".", "link")),
    "link to virtual": lambda path: (virtual(path.with_name("b.h5"), "part0.h5"), linked(path, "b.h5")),
    "numbered": numbered,
    "external": external,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_change_in_any_file_is_seen_by_the_cache_and_by_an_open_pipeline(tmp_path, row_by_row, way):
    write_part(tmp_path, 1)
    WAYS[way](tmp_path / "all.h5")
    source = Arrays({"v": {"path": tmp_path / "all.h5", "kind": "map"}})
    assert np.unique(delivered(source, cache="disk")[0]).tolist() == [1]
    gc.collect()
    earlier = Pipeline(source)
    write_part(tmp_path, 2)
    with pytest.raises(DataError, match=r"part0\.(h5|raw): the file has changed"):
        delivered(earlier)
    assert np.unique(delivered(source, cache="disk")[0]).tolist() == [2]


@pytest.mark.parametrize("way", WAYS)
def test_values_that_are_gone_are_not_filled_in(tmp_path, way):
    write_part(tmp_path, 1)
    WAYS[way](tmp_path / "all.h5")
    with pytest.raises(DataError, match=r"all\.h5: its values lie in .*only a file of many samples"):
        Pipeline(Arrays({"v": tmp_path / "all.*"}))
    write_part(tmp_path, 1, key="other")
    os.truncate(tmp_path / "part0.raw", 100)
    with pytest.raises(DataError, match=r"all\.h5: its values lie in .*, which is (not there|cut short)"):
        Pipeline(Arrays({"v": tmp_path / "all.h5"}))


@pytest.mark.parametrize("taken", [..., slice(1, 4)])
def test_a_source_that_has_shrunk_is_named(tmp_path, taken):
    write_part(tmp_path, 1)
    layout, source = h5py.VirtualLayout((4, 4, 5), "f4"), h5py.VirtualSource("part0.h5", "v", (4, 4, 5))
    layout[taken] = source if taken is ... else source[taken]
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    with pytest.raises(DataError, match=r"'v' of part0\.h5, which has too few"):
        Pipeline(Arrays({"v": tmp_path / "all.h5"}))
