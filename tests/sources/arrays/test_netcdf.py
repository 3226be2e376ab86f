import os
import sys

import h5py
import netCDF4
import numpy as np
import pytest
import xarray
from scipy.io import netcdf_file

from gpufeed import ConfigError, DataError, Pipeline
from gpufeed import transforms as T
from gpufeed.sources import Arrays
from tests.support.array_files import assert_fields, delivered, from_netcdf, numbers, write_netcdf

pytestmark = pytest.mark.filterwarnings("error:gpufeed")

GRID = ["time", "lat", "lon"]
VERSIONS_3 = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("version", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_what_xarray_packs_comes_back(tmp_path, version):
    values = np.where(numbers((5, 6, 7), "bool"), numbers((5, 6, 7), seed=1) + 200, np.nan)
    packing = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 300.0, "_FillValue": -9999}
    data = xarray.Dataset({"t2m": (GRID, values)}, {"time": np.arange(5).astype("M8[D]").astype("M8[ns]")})
    data.to_netcdf(tmp_path / "a.nc", format=version, encoding={"t2m": packing})
    (found,) = delivered(Arrays({"x": {"path": tmp_path / "a.nc", "kind": "map"}}))
    np.testing.assert_allclose(found, xarray.load_dataarray(tmp_path / "a.nc"), rtol=1e-6)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(("dtype", "kind"), [("f4", "value"), ("f8", "map"), ("i2", "map"), ("i4", "map")])
def test_records_that_only_other_variables_have_are_missing(tmp_path, dtype, kind):
    path = write_netcdf(tmp_path / "a.nc", np.ones((2, 3, 4), dtype), GRID, coordinates={"time": range(3)})
    np.testing.assert_array_equal(delivered(Arrays({"v": {"path": path, "kind": kind}}))[0], from_netcdf(path))
    assert from_netcdf(path).shape == (3, 3, 4)


def test_whole_numbers_stay_whole_where_none_is_missing_and_never_hide_a_gap(tmp_path, monkeypatch):
    labels = np.int32([0, 1, 0, 1])
    path = write_netcdf(tmp_path / "a.nc", labels, ["sample"], {"_FillValue": -1}, key="label")
    assert_fields(delivered(pipeline := Pipeline(Arrays({"label": path}))), [labels])
    assert pipeline.classes == [0, 1]
    path = write_netcdf(tmp_path / "b.nc", np.int16([[1, 2], [3, -32767]]), ["time", "station"])
    assert_fields(delivered(Arrays({"v": path})), [np.float32([[1, 2], [3, np.nan]])])
    monkeypatch.setattr("gpufeed.sources.arrays.stacked.SMALL_BYTES", 0)
    with pytest.raises(DataError, match=r"b\.nc\['v'\]\[1\]: it has missing values.*_FillValue"):
        delivered(Arrays({"v": path}))


@pytest.mark.parametrize("last", [1, netCDF4.default_fillvals["f4"]])
def test_a_variable_without_chunks_is_mapped_if_nothing_is_missing(tmp_path, row_by_row, last):
    xarray.DataArray(np.float32([[1, 2], [3, last]]), name="v").to_netcdf(
        path := tmp_path / "a.nc", encoding={"v": {"_FillValue": None}}
    )
    pipeline = Pipeline(Arrays({"v": path}))
    assert isinstance(pipeline._recipe.columns["v"].data, np.memmap) == (last == 1)
    np.testing.assert_array_equal(delivered(pipeline)[0], from_netcdf(path))


def test_attributes_may_be_text(tmp_path):
    said = {"missing_value": "N/A", "valid_range": "0, 100", "scale_factor": "0.5"}
    path = write_netcdf(tmp_path / "a.nc", np.int16([4, 101]), ["time"], said)
    assert_fields(delivered(Arrays({"v": path})), [np.float32([2, np.nan])])
    with pytest.raises(DataError, match="`scale_factor` or `add_offset` is not one number"):
        Pipeline(Arrays({"v": write_netcdf(path, np.int16([4]), ["time"], {"scale_factor": "none"})}))


def test_an_offset_that_float32_would_blur_gives_float64(tmp_path):
    stored = np.arange(60, dtype="i2").reshape(5, 3, 4)
    path = write_netcdf(tmp_path / "a.nc", stored, GRID, {"scale_factor": 0.5, "add_offset": 1.7e9})
    assert_fields(delivered(Arrays({"v": path})), [from_netcdf(path)])
    (found,) = delivered(Arrays({"v": {"path": path, "kind": "map"}}), [T.Normalize(field="v")])
    np.testing.assert_allclose(found, (stored - stored.mean()) / stored.std(), atol=1e-5)


def test_a_file_of_an_old_library_is_known_by_its_dimensions(tmp_path):
    path = write_netcdf(tmp_path / "a.h5", np.int16([[250]]), ["time", "station"], {"scale_factor": 0.01})
    with h5py.File(path, "a") as file:
        del file.attrs["_NCProperties"], file["v"].attrs["_Netcdf4Coordinates"]
    assert delivered(Arrays({"v": path}))[0].tolist() == [[2.5]]


def test_variables_are_found_in_groups_and_under_the_name_of_a_dimension(tmp_path):
    x = numbers((4, 3))
    for key in "group/v", "station":
        path = write_netcdf(tmp_path / "a.nc", x, ["time", "station"], key=key)
        assert_fields(delivered(Arrays({"x": {"path": path, "key": key}, "only": path})), [x, x])


@pytest.mark.parametrize("version", VERSIONS_3)
@pytest.mark.parametrize("length", [3, 9001])
def test_a_version_3_file_that_is_cut_short_never_gives_zeros(tmp_path, version, length):
    x = np.full((3, length), 257, "i2")
    path = write_netcdf(tmp_path / "a.nc", x, ["time", "station"], version=version)
    assert_fields(delivered(Arrays({"v": path, "w": path})), [x, x])
    assert_fields(delivered(Arrays({"v": tmp_path})), [x[None]])
    for size in os.path.getsize(path) - 3, os.path.getsize(path) - x[0].nbytes, 30:
        os.truncate(path, size)
        for given in path, tmp_path:
            with pytest.raises(DataError, match=r"a\.nc: "):
                Pipeline(Arrays({"v": given}))


def test_scipys_files_are_read_from_a_server(tmp_path, web, row_by_row):
    x = numbers((4, 5, 3), "int16")
    with netcdf_file(tmp_path / "a.nc", "w") as file:
        for axis, side in zip(GRID, x.shape, strict=True):
            file.createDimension(axis, side)
        (variable := file.createVariable("v", "h", GRID))[:] = x
        variable.scale_factor = 0.5
    assert_fields(delivered(Arrays({"v": f"{web.url}/a.nc"})), [x * np.float32(0.5)])


def test_the_extra_is_named_where_it_is_needed(tmp_path, monkeypatch):
    x = numbers((4, 3))
    plain = write_netcdf(tmp_path / "a.nc", x, ["time", "station"], {"_FillValue": np.nan})
    packed = write_netcdf(tmp_path / "b.nc", np.int16(x), ["time", "station"], {"scale_factor": 0.123})
    classic = write_netcdf(tmp_path / "c.nc", x, ["time", "station"], version="NETCDF3_CLASSIC")
    monkeypatch.setitem(sys.modules, "netCDF4", None)
    assert_fields(delivered(Arrays({"v": plain, "w": {"path": packed, "unpack": False}})), [x, np.int16(x)])
    for small in 2**26, 0:
        monkeypatch.setattr("gpufeed.sources.arrays.stacked.SMALL_BYTES", small)
        for path in packed, classic, tmp_path / "b.*", tmp_path / "c.*":
            with pytest.raises(ConfigError, match="need the extra `netcdf`"):
                Pipeline(Arrays({"v": path}))


def test_an_open_variable_keeps_its_mask_and_its_axes(tmp_path):
    path = write_netcdf(tmp_path / "a.nc", numbers((3, 4, 5), "int16"), ["lat", "lon", "time"], {"valid_min": 100})
    with netCDF4.Dataset(path) as file:
        (found,) = delivered(Arrays({"v": {"path": file["v"], "kind": "map"}}))
    np.testing.assert_array_equal(found, from_netcdf(path).transpose(2, 0, 1))
