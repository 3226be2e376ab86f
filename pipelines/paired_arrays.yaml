# Image-to-image regression from two NumPy files, such as a weather forecast and what was observed.
# Both are N×C×H×W, with any number of channels. A batch is (input, target).
#
#   gpufeed preview pipelines/paired_arrays.yaml \
#       --set source.fields.input.path=x.npy --set source.fields.target.path=y.npy
version: 1

source:
  type: arrays
  fields:  # a `map` follows the geometry and keeps its values
    input: {path: data/input.npy, kind: map, layout: NCHW}
    target: {path: data/target.npy, kind: map, layout: NCHW}

transforms:  # both fields get the same crop and flip
  - random_crop: {size: 64}
  - random_horizontal_flip  # a channel that holds a direction, such as wind, keeps its sign

loader:
  batch_size: 16
  shuffle: true

splits:
  train: {}
  val:
    fraction: 0.2  # for a time series, add `last: true`
    transforms:
      - center_crop: {size: 64}
