# Super-resolution from pairs of pictures, here DIV2K's: 0001x4.png has the target 0001.png, with four times the sides.
# A batch is (images, targets), both float32 from 0 to 1. Denoising and translation work alike, with pictures of one size.
#
#   gpufeed preview pipelines/super_resolution.yaml --set source.root=low --set source.targets=high
version: 1

source:
  type: image_pairs
  root: data/DIV2K_train_LR_bicubic/X4
  targets: data/DIV2K_train_HR
  image_suffix: x4

transforms:  # both get the same crop and flip, and colour steps would change only the image
  - random_crop: {size: 48}  # in the smaller picture's pixels, so the target has 192
  - random_horizontal_flip
  - random_rotate90

loader:
  batch_size: 16
  shuffle: true
  cache: true  # a crop is then a copy, where each epoch would decode two whole files for it

splits:
  train: {}
  val:
    fraction: 0.1
    transforms: []
    loader: {batch_size: 1}  # whole pictures differ in size
