import h5py
import numpy as np
import pytest

from gpufeed import DataError, DataLoader, Pipeline
from gpufeed.sources import Arrays
from tests.support.array_files import assert_fields, delivered, numbers, write_samples
from tests.support.servers import SECRET


def test_every_kind_of_field_is_read_from_a_server(tmp_path, server, monkeypatch):
    monkeypatch.setattr("gpufeed.sources.arrays.stacked.SMALL_BYTES", 100)
    x, labels = numbers((6, 3, 10, 12)), np.arange(6) % 2
    write_samples(tmp_path / "npy", x)
    write_samples(tmp_path / "tiff", x, "tiff")
    write_samples(tmp_path / "labels", labels, "npz")
    np.save(tmp_path / "x.npy", x)
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file["plain"], file["small"] = x, labels
        file.create_dataset("gzip", data=x, chunks=(1, 2, 5, 12), compression="gzip", shuffle=True)
        file.create_dataset("lzf", data=x, chunks=(1, 3, 10, 12), compression="lzf")
    url = server.publish()
    paths = {"a": "npy", "b": "tiff/*.tif", "c": "x.npy", "plain": "d.h5", "gzip": "d.h5", "lzf": "d.h5"}
    fields = {name: {"path": f"{url}/{path}", "kind": "map"} for name, path in paths.items()}
    fields |= {"label": f"{url}/labels", "small": f"{url}/d.h5", "value": f"{url}/npy"}
    loader = DataLoader(Pipeline(Arrays(fields, storage_options=server.options)), 4, device="cpu")
    assert_fields(delivered(loader), [*[x] * 6, labels, labels, x])
    assert SECRET not in f"{loader.explain()} {loader.dataset.source!r} {loader.state_dict()}"


def test_a_large_dataset_is_read_in_ranges(tmp_path, web, monkeypatch):
    monkeypatch.setattr("gpufeed.sources.arrays.stacked.SMALL_BYTES", 0)
    x = numbers((100, 64, 64))
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file.create_dataset("x", data=x, chunks=(1, 32, 32), compression="gzip", compression_opts=1)
    pipeline = Pipeline(Arrays({"x": {"path": f"{web.url}/d.h5", "kind": "map"}}))
    before, sent = len(web.requests), web.sent
    assert_fields(pipeline[70], [x[70]])
    assert (len(web.requests) - before, web.sent - sent < 2 * x[0].nbytes) == (1, True)


@pytest.mark.filterwarnings("ignore:gpufeed")
def test_a_missing_object_is_named_and_on_error_covers_it(tmp_path, server):
    x = numbers((9, 8, 8))
    write_samples(tmp_path / "x", x)
    url = server.publish()
    with pytest.raises(DataError, match=r"y\.npy"):
        Pipeline(Arrays({"x": f"{url}/y.npy"}, storage_options=server.options))
    pipeline = Pipeline(Arrays({"x": {"path": f"{url}/x", "kind": "map"}}, storage_options=server.options))
    (tmp_path / "x/003.npy").unlink()
    server.publish()
    with pytest.raises(DataError, match=r"x/003\.npy"):
        delivered(pipeline)
    assert_fields(delivered(pipeline, on_error="skip"), [np.delete(x, 3, 0)])
