# Land cover from satellite tiles: a multi-band TIFF and a .npy mask for each sample, paired by their stems.
# .npz and HDF5 files work alike, with a `key`. A batch is (bands, cover).
#
#   gpufeed preview pipelines/array_files.yaml \
#       --set source.fields.bands.path=path/to/bands --set source.fields.cover.path=path/to/cover
version: 1

source:
  type: arrays
  fields:  # a folder, or a glob such as data/*_mask.npy
    bands: {path: data/bands, kind: map}  # any number of bands, with their values as they are stored
    cover: {path: data/cover, kind: mask, fill: 255}

transforms:
  - random_crop: {size: 64}
  - random_horizontal_flip
  - random_vertical_flip
  - normalize: {field: bands}  # each band's mean and deviation are fitted on train

loader:
  batch_size: 16
  shuffle: true
  cache: true  # each file is read once

splits:
  train: {}
  val:
    fraction: 0.2
    transforms:
      - center_crop: {size: 64}
      - normalize: {field: bands}
