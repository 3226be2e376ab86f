# The next temperature map from the last four, out of a NetCDF or HDF5 file with an axis of time.
# A batch is N×4×H×W frames and N×H×W targets. NetCDF's scale_factor and _FillValue are applied.
#
#   gpufeed preview pipelines/netcdf.yaml \
#       --set source.fields.past.path=weather.nc --set source.fields.next.path=weather.nc
version: 1

source:
  type: arrays
  window: 4
  fields:
    past: {path: data/weather.nc, key: t2m, kind: map}
    next: {path: data/weather.nc, key: t2m, kind: map, take: after}

transforms:  # fitted on train, and kept in `pipeline.fitted`
  - normalize: {field: past}
  - normalize: {field: next}

loader:
  batch_size: 16
  shuffle: true

splits:
  train: {}
  val: {fraction: 0.2, last: true}  # the last times. No window reaches across
