import multiprocessing
import os
import pickle
import threading

import h5py
import numpy as np
import pytest

import gpufeed
from gpufeed import ConfigError, DataError, DataLoader, Pipeline
from gpufeed import transforms as T
from gpufeed.sources import Arrays
from tests.support.array_files import assert_fields, delivered, numbers
from tests.support.commands import write_pipeline

pytestmark = pytest.mark.filterwarnings("error:gpufeed", "ignore:gpufeed. skipped", "ignore:gpufeed. 1 of 9")

STORAGES = {
    "contiguous": {},
    "big-endian": {"dtype": ">f4"},
    "chunks": {"chunks": (4, 2, 5, 7)},
    "gzip": {"chunks": (1, 3, 10, 12), "compression": "gzip"},
    "shuffled": {"chunks": (2, 2, 4, 5), "compression": "gzip", "shuffle": True, "dtype": ">f4"},
    "lzf": {"chunks": (1, 1, 10, 12), "compression": "lzf"},
    "checksums": {"chunks": (2, 3, 10, 12), "compression": "gzip", "fletcher32": True},
    "growing": {"chunks": (2, 3, 8, 8), "maxshape": (None, 3, 10, 12), "shuffle": True},
    "growing sideways": {"chunks": (1, 2, 5, 12), "maxshape": (9, None, 10, 12), "compression": "gzip"},
    "growing at the end": {"chunks": (1, 3, 10, 4), "maxshape": (9, 3, 10, None)},
    "growing twice": {"chunks": (1, 2, 5, 12), "maxshape": (9, None, None, 12), "compression": "gzip"},
}


def write(path, values, attributes=None, netcdf=False, file_settings=None, **settings):
    with h5py.File(path, "w", **file_settings or {}) as file:
        file.create_dataset("group/x", data=values, **settings).attrs.update(attributes or {})
        file.attrs.update({"_NCProperties": "version=2"} if netcdf else {})
    return path


def field(path, kind="map", **settings):
    return Arrays({"x": {"path": path, "key": "group/x", "kind": kind, **settings}})


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("file_settings", [{}, {"userblock_size": 8192}, {"libver": "latest"}], ids=str)
@pytest.mark.parametrize("storage", STORAGES)
def test_a_dataset_gives_what_h5py_reads(tmp_path, storage, file_settings):
    path = write(tmp_path / "d.h5", numbers((9, 3, 10, 12)), file_settings=file_settings, **STORAGES[storage])
    with h5py.File(path) as file:
        expected = file["group/x"][:].astype(np.float32)
        pipeline = Pipeline(
            Arrays({kind: {"path": path, "key": "/group/x", "kind": kind} for kind in ("map", "value")})
        )
        assert_fields(delivered(pipeline), [expected, expected])
    assert_fields(pickle.loads(pickle.dumps(pipeline))[8], [expected[8], expected[8]])


def test_a_plain_dataset_is_mapped_and_a_large_compressed_one_is_not_read(tmp_path, row_by_row):
    x = numbers((9, 3, 10, 12))
    assert isinstance(Pipeline(field(write(tmp_path / "a.h5", x)))._recipe.columns["x"].data, np.memmap)
    assert Pipeline(field(write(tmp_path / "b.h5", x, **STORAGES["gzip"])))._recipe.columns["x"].data is None


@pytest.mark.usefixtures("either_way")
def test_what_was_never_written_has_the_fill_value_and_odd_numbers_are_converted(tmp_path):
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file.create_dataset("sparse", (6, 4, 4), "f4", chunks=(1, 2, 4), fillvalue=3, compression="gzip")[2, :2] = 1
        file.create_dataset("blank", (6, 2), "i2", fillvalue=-4)
        file.create_dataset("flags", data=numbers((6, 3), "bool"), chunks=(1, 3))
        (twelve_bits := h5py.h5t.STD_I16LE.copy()).set_precision(12)
        h5py.h5d.create(file.id, b"narrow", twelve_bits, h5py.h5s.create_simple((6, 2)))
        file["narrow"][:] = -7
        expected = {name: file[name][:] for name in file}
    assert_fields(delivered(Arrays(dict.fromkeys(expected, tmp_path / "d.h5"))), expected.values())


def test_chunks_of_many_samples_are_held_in_memory_or_warned_of(tmp_path, row_by_row, monkeypatch):
    x = numbers((9, 3, 10, 12))
    source = field(write(tmp_path / "d.h5", x, chunks=(5, 3, 4, 4), compression="gzip"))
    assert "is held in memory" in str(DataLoader(Pipeline(source), device="cpu").explain())
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(2**40))
    with pytest.warns(UserWarning, match=r"chunks of 5 samples.*Save it with chunks of \(1, 3, 10, 12\)"):
        assert_fields(delivered(source), [x])


@pytest.mark.usefixtures("either_way")
def test_packed_values_are_unpacked_in_netcdf_and_never_ignored_in_silence(tmp_path):
    stored = numbers((4, 8, 8), "int16")
    stored[1, 2, 3], stored[2, 0, 0] = -32767, -1
    said = {"scale_factor": [0.01], "add_offset": [273.15], "_FillValue": np.int16([-32767]), "missing_value": -1}
    meant = np.where(stored < 0, np.nan, stored * 0.01 + 273.15).astype(np.float32)
    netcdf, plain = write(tmp_path / "d.nc", stored, said, netcdf=True), write(tmp_path / "d.h5", stored, said)
    for source in field(netcdf), field(netcdf, "value"), field(plain, unpack=True):
        assert_fields(delivered(source), [meant])
    assert "x means 0.01 * x + 273.15" in str(DataLoader(Pipeline(field(netcdf)), device="cpu").explain())
    for source in field(netcdf, "value", unpack=False), field(plain, "value", unpack=False):
        assert_fields(delivered(source), [stored])
    with pytest.warns(UserWarning, match=r"d\.h5\['group/x'\] arrives as it is stored.*`unpack` to true"):
        assert_fields(delivered(field(plain, "value")), [np.where(stored < 0, np.nan, stored).astype(np.float32)])


@pytest.mark.parametrize(
    ("stored", "said", "kind", "meant"),
    [
        (np.uint8([1, 255]), {"_FillValue": np.uint8(255)}, "mask", np.int64([1, 255])),
        (np.uint8([1, 255]), {"_FillValue": np.uint8(255)}, "map", np.float32([1, np.nan])),
        (np.int8([1, -2]), {"_Unsigned": np.bytes_("true")}, "value", np.uint8([1, 254])),
        (np.float32([1, 1e20]), {"missing_value": 1e20}, "value", np.float32([1, np.nan])),
        (np.float64([0.1, np.nan]), {"_FillValue": np.nan}, "value", np.float64([0.1, np.nan])),
        (np.int32([2**30 + 1, 0]), {"add_offset": 0.5}, "value", np.float64([2**30 + 1.5, 0.5])),
    ],
)
def test_unpacking_loses_nothing(tmp_path, stored, said, kind, meant):
    path = write(tmp_path / "d.nc", stored[None, None], said, netcdf=True)
    assert_fields(delivered(field(path, kind)), [meant[None, None]])


@pytest.mark.usefixtures("either_way")
def test_windows_splits_and_the_cache_work_on_a_dataset(tmp_path):
    x = numbers((20, 10, 12))
    with h5py.File(write(tmp_path / "d.nc", x, chunks=(1, 10, 12), compression="gzip"), "a") as file:
        file["year"] = 2000 + np.arange(20) // 5
    own = {"path": "d.nc", "key": "group/x", "kind": "map"}
    source = {"type": "arrays", "fields": {"x": own, "y": {**own, "take": "after"}, "year": "d.nc"}, "window": 2}
    splits = {"train": {}, "val": {"fraction": 0.34, "last": True}, "test": {"where": {"year": 2003}}}
    file = write_pipeline(tmp_path, source, splits=splits, output={"fields": ["x", "y"]})
    for split, starts in ("train", range(8)), ("val", range(10, 13)), ("test", range(15, 18)):
        loader = gpufeed.load(file, split, device="cpu", cache=True)
        for _ in range(2):
            assert_fields(delivered(loader), [np.stack([x[at : at + 2] for at in starts]), x[np.add(starts, 2)]])


def test_a_stored_state_fits_however_the_dataset_is_read(tmp_path, monkeypatch):
    source = field(write(tmp_path / "d.h5", numbers((9, 3, 10, 12)), **STORAGES["gzip"]))
    first = DataLoader(Pipeline(source, [T.RandomCrop(4)]), 3, shuffle=True, seed=0, device="cpu")
    next(batches := iter(first))
    monkeypatch.setattr("gpufeed.sources.arrays.stacked.SMALL_BYTES", 0)
    second = DataLoader(Pipeline(source, [T.RandomCrop(4)]), 3, shuffle=True, seed=0, device="cpu")
    second.load_state_dict(first.state_dict())
    assert_fields(delivered(second), [np.concatenate([x for (x,) in batches])])


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("checksums", [False, True])
def test_a_damaged_chunk_costs_only_its_sample(tmp_path, checksums):
    x = numbers((9, 3, 10, 12))
    with h5py.File(path := write(tmp_path / "d.h5", x, **STORAGES["gzip"], fletcher32=checksums)) as file:
        start = file["group/x"].id.get_chunk_info(4).byte_offset
    with open(path, "r+b") as file:
        file.seek(start + 200)
        file.write(bytes(8))
    with pytest.raises(DataError, match=r"d\.h5\['group/x'\]\[4\]: "):
        delivered(field(path))
    assert_fields(delivered(field(path), on_error="skip"), [np.delete(x, 4, 0)])


@pytest.mark.parametrize("storage", ["contiguous", "gzip"])
def test_a_file_that_is_saved_again_is_named(tmp_path, storage, row_by_row):
    pipeline = Pipeline(field(path := write(tmp_path / "d.h5", numbers((9, 3, 10, 12)), **STORAGES[storage])))
    delivered(pipeline)
    write(path, np.zeros((2, 3, 10, 12), "f4"), **STORAGES[storage])
    with pytest.raises(DataError, match=r"d\.h5: the file has changed"):
        delivered(pipeline)


@pytest.mark.usefixtures("either_way")
def test_values_in_other_files_are_followed_and_missed(tmp_path):
    x = numbers((4, 8, 8))
    write(tmp_path / "part.h5", x, chunks=(1, 8, 8))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        layout = h5py.VirtualLayout(x.shape, "f4")
        layout[:] = h5py.VirtualSource("part.h5", "group/x", x.shape)
        file.create_virtual_dataset("virtual", layout)
        file["linked"] = h5py.ExternalLink("part.h5", "group/x")
    sources = [Arrays({name: tmp_path / "all.h5"}) for name in ("virtual", "linked")]
    for source in sources:
        assert_fields(delivered(source), [x])
    os.remove(tmp_path / "part.h5")
    for source in sources:
        with pytest.raises(DataError, match=r"all\.h5: its values lie in part\.h5, which is not there"):
            Pipeline(source)


def test_what_cannot_be_read_is_named(tmp_path):
    with h5py.File(path := write(tmp_path / "d.h5", numbers((4, 8, 8))), "a") as file:
        file["names"], file["scalar"] = ["a", "b"], 3
        file.create_dataset("bitshuffle", (4, 4), "f4", chunks=(1, 4), compression=32008, allow_unknown_filter=True)
    for key, kind, message in [
        ("group/y", ConfigError, "no dataset 'group/y'.*Did you mean 'group/x'"),
        ("group", ConfigError, "no dataset 'group'"),
        ("names", DataError, "names holds text"),
        ("scalar", DataError, "so no samples"),
        ("bitshuffle", DataError, "Install hdf5plugin"),
    ]:
        with pytest.raises(kind, match=rf"d\.h5.*{message}") as raised:
            Pipeline(Arrays({"x": {"path": path, "key": key}}))
        assert raised.value.key == ("source", "fields", "x")
    os.truncate(path, 3000)
    with pytest.raises(DataError, match=r"d\.h5: HDF5 cannot read it.*truncated"):
        Pipeline(field(path))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_workers_can_be_forked_while_a_thread_reads(tmp_path, row_by_row):
    x = numbers((9, 3, 10, 12))
    pipeline, done = Pipeline(field(write(tmp_path / "d.h5", x, **STORAGES["lzf"]), "value")), threading.Event()

    def read():
        while not done.wait(1e-4):
            pipeline[0]

    (thread := threading.Thread(target=read)).start()
    try:
        for _ in range(3):
            options = {"engine": "workers", "num_workers": 2, "multiprocessing_context": "fork", "timeout": 30}
            assert_fields(delivered(pipeline, **options), [x])
    finally:
        done.set()
        thread.join()
