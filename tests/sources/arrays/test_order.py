"""Named axes, the direction of time, and what a window may span."""

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray

import gpufeed
from gpufeed import ConfigError, DataError, DataLoader, Pipeline
from gpufeed.sources import Arrays
from tests.support.array_files import assert_fields, delivered, numbers, write_netcdf, write_samples
from tests.support.commands import write_pipeline

pytestmark = pytest.mark.filterwarnings("error:gpufeed")

LAST = {"val": {"fraction": 0.25, "last": True}}


def load(folder, fields, splits, split=None, **settings):
    file = write_pipeline(folder, {"type": "arrays", "fields": fields, **settings}, splits=splits)
    return gpufeed.load(file, split, device="cpu")


@pytest.mark.parametrize(
    ("stored", "read", "kind"),
    [
        ("time level lat lon", "time level lat lon", "map"),
        ("time lon lat level", "time level lat lon", "map"),
        ("level time y x", "time level y x", "mask"),
        ("time depth j i", "time depth j i", "map"),
        ("time s_rho eta_rho xi_rho", "time s_rho eta_rho xi_rho", "map"),
        ("time k nlat nlon", "time k nlat nlon", "map"),
        ("lat lon time", "time lat lon", "map"),
        ("y x band", "band y x", "map"),
        ("event time y x", "event time y x", "map"),
        ("sample a b channel", "sample channel a b", "map"),
        ("lat lon time", "time lat lon", "value"),
        ("station time", "station time", "value"),
    ],
)
def test_the_axes_of_a_file_or_a_data_array_are_followed(tmp_path, stored, read, kind):
    data = xarray.DataArray(numbers((5, 9, 4, 3)[: len(stored.split())]), dims=stored.split(), name="v")
    data.to_netcdf(tmp_path / "a.nc")
    for given in data, tmp_path / "a.nc":
        assert_fields(delivered(Arrays({"v": {"path": given, "kind": kind}})), [data.transpose(*read.split()).values])


def test_coordinates_tell_by_their_attributes_and_explain_says_what_is_read(tmp_path):
    said = {"i": {"units": "degrees_east"}, "j": {"axis": "Y"}, "k": {"units": "hours since 2000-01-01"}}
    data = xarray.DataArray(
        numbers((3, 4, 5)), {name: (name, range(3 + at), said[name]) for at, name in enumerate(said)}
    )
    data.to_netcdf(tmp_path / "a.nc")
    loader = DataLoader(Pipeline(Arrays({"v": {"path": tmp_path / "a.nc", "kind": "map"}})), device="cpu")
    assert_fields(delivered(loader), [data.values.T])
    assert "is read as (k, j, i)" in " ".join(str(loader.explain()).split())


def test_a_file_may_hold_one_step_of_time(tmp_path):
    x = numbers((2, 9, 4, 3))
    for step in range(2):
        write_netcdf(tmp_path / f"{step}.nc", x[step, None], ["time", "level", "lat", "lon"])
    assert_fields(delivered(Arrays({"v": {"path": tmp_path, "kind": "map"}})), [x])


def test_a_layout_keeps_the_stored_sides_and_must_agree_on_the_rest(tmp_path):
    x = numbers((2, 3, 4, 5))
    path = write_netcdf(tmp_path / "a.nc", x, ["time", "level", "lon", "lat"])
    assert_fields(delivered(Arrays({"v": {"path": path, "kind": "map", "layout": "NCHW"}})), [x])
    with pytest.raises(ConfigError, match=r"\(level, lon, lat\), which do not fit the `layout` NHWC"):
        Pipeline(Arrays({"v": {"path": path, "kind": "map", "layout": "NHWC"}}))


@pytest.mark.usefixtures("either_way")
def test_windows_run_along_time_wherever_it_lies(tmp_path):
    x = numbers((3, 8))
    path = write_netcdf(tmp_path / "a.nc", x, ["station", "time"])
    assert_fields(delivered(Arrays({"v": path}, window=2)), [np.stack([x.T[at : at + 2] for at in range(7)])])


def backwards(form, folder):
    x, times = numbers((8, 2)), np.arange(8.0)[::-1]
    if form == "a field":
        np.savez(folder / "a.npz", v=x, time=times)
        return {"v": "a.npz", "time": "a.npz"}
    if form == "a dataset beside":
        with h5py.File(folder / "a.h5", "w") as file:
            file["v"], file["time"] = x, times
        return {"v": "a.h5"}
    times = np.roll(times[::-1], 3) if form == "once" else times
    version = "NETCDF3_CLASSIC" if form == "version 3" else "NETCDF4"
    write_netcdf(folder / "a.nc", x, ["time", "station"], coordinates={"time": times}, version=version)
    return {"v": "a.nc"}


@pytest.mark.parametrize("form", ["a coordinate", "version 3", "once", "a field", "a dataset beside"])
def test_time_that_goes_back_is_refused_where_the_order_matters(tmp_path, form):
    fields = backwards(form, tmp_path)
    assert len(load(tmp_path, fields, {"val": {"fraction": 0.25}}).dataset) == 6
    with pytest.raises(DataError, match=r"goes back in time.*`last` needs.*sortby"):
        load(tmp_path, fields, LAST)
    with pytest.raises(DataError, match=r"goes back in time.*`window` needs"):
        load(tmp_path, fields, {"train": {}}, window=2)


def test_times_in_memory_must_not_go_back_but_a_field_called_time_may_rise_and_fall():
    series = pd.Series(np.arange(6.0), pd.date_range("2020", periods=6, tz="UTC").rename("day"))
    for data in series, series.to_frame(), series.tz_localize(None).to_xarray():
        assert len(Pipeline(Arrays({"v": data, "time": np.arange(6) % 4}, window=2))) == 5
        with pytest.raises(DataError, match="goes back in time"):
            Pipeline(Arrays({"v": data[::-1]}, window=2))


@pytest.mark.parametrize("axis", ["time", "lat"])
def test_fields_whose_axes_run_in_opposite_directions_are_refused(axis):
    data = xarray.DataArray(numbers((3, 4, 5)), {"time": range(3), "lat": range(4), "lon": range(5)})
    with pytest.raises(DataError, match=rf"axis '{axis}' of the field 'b' runs the other way"):
        Pipeline(Arrays({"a": data, "b": data.sortby(axis, ascending=False)}))


@pytest.mark.parametrize("share", [{"fraction": 0.4}, {"fold": 0, "folds": 2}])
def test_no_window_or_target_reaches_into_another_group(tmp_path, share):
    patients = np.repeat([5, 3, 4, 1, 2], [4, 5, 2, 6, 4])
    np.savez(tmp_path / "a.npz", patient=patients)
    fields = {"patient": "a.npz", "next": {"path": "a.npz", "take": "after"}}
    splits, count = {"train": {}, "val": {**share, "group": "patient"}}, 0
    for split in splits:
        windows, after = delivered(load(tmp_path, fields, splits, split, window=2))
        assert (windows == after[:, None]).all()
        count += len(windows)
    assert count == 2 + 3 + 0 + 4 + 2
    np.savez(tmp_path / "a.npz", patient=np.arange(20) % 5)
    with pytest.raises(DataError, match="within one of the groups by 'patient'"):
        load(tmp_path, fields, splits, window=2)


@pytest.mark.parametrize(
    ("name", "starts"),
    [
        ("video{folder}/{file}", [0, 1, 3, 4]),
        ("00{folder}/frames/{file}", [0, 1, 3, 4]),
        ("site{folder}/2020/{file}", [0, 1, 3, 4]),
        ("202{folder}/{file}", [0, 1, 2, 3, 4]),
        ("site/2020-01-0{folder}/{file}", [0, 1, 2, 3, 4]),
        ("{folder}{file}/x", [0, 1, 2, 3, 4]),
    ],
)
def test_no_window_spans_two_folders_unless_they_are_dates_or_samples(tmp_path, name, starts):
    for row in range(6):
        path = tmp_path / name.format(folder=1 + row // 3, file=row % 3)
        write_samples(path.parent, [np.int64([row])], name=path.name)
    assert delivered(Arrays({"x": tmp_path}, window=2))[0][..., 0].tolist() == [[at, at + 1] for at in starts]


@pytest.mark.parametrize("said", [{"positive": "down"}, {"units": "hPa"}])
def test_a_vertical_coordinate_of_any_name_gives_the_channels(tmp_path, said):
    data = xarray.DataArray(numbers((2, 9, 10, 3)), {"k": ("k", range(9), said)}, ["time", "k", "j", "i"], "v")
    data.to_netcdf(tmp_path / "a.nc")
    assert_fields(delivered(Arrays({"v": {"path": tmp_path / "a.nc", "kind": "map"}})), [data.values])


def test_files_of_one_sample_have_their_axes_followed_and_their_directions_compared(tmp_path):
    data = xarray.DataArray(numbers((2, 4, 5, 3)), {"lat": range(4)}, ["level", "lat", "lon", "time"], "v")
    for name, own in ("north", data), ("south", data.sortby("lat", ascending=False)):
        (tmp_path / name).mkdir()
        for step in range(3):
            own.isel(time=[step]).to_netcdf(tmp_path / name / f"{step}.nc")
    fields = {name: {"path": tmp_path / name, "kind": "map"} for name in ("north", "south")}
    assert_fields(delivered(Arrays({"north": fields["north"]})), [data.transpose("time", ...).values])
    with pytest.raises(DataError, match="'lat' of the field 'south' runs the other way than that of 'north'"):
        Pipeline(Arrays(fields))
