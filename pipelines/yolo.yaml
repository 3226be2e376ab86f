# YOLO's training recipe: mosaic, a random affine map, colour and a flip, at 640 pixels.
# A batch is (images, targets): one tensor, and one dict whose `boxes` are N×M×4 and whose `labels` are N×M.
# Labels count from 1, and padding has the label -1.
#
#   gpufeed preview pipelines/yolo.yaml --set source.path=labels/train --set source.root=images/train
version: 1

source:
  type: yolo
  path: data/labels/train
  root: data/images/train

transforms:
  - resize: {size: null, max_size: 640}  # with `cache`, each file is decoded and resized only once
  - mosaic: {size: 1280}  # with three others of the same batch
  - random_affine: {degrees: 0, translate: [0.1, 0.1], scale: [0.5, 1.5], size: 640, interpolation: bilinear, fill: 114}
  - color_jitter: {brightness: 0.4, saturation: 0.7, hue: 0.015}
  - random_horizontal_flip

loader:
  batch_size: 16
  shuffle: true

output:
  padded: true
  box_format: cxcywh
  relative: true  # shares of the image's sides

splits:
  train: {}
  val:
    fraction: 0.1
    transforms:
      - letterbox: {size: 640}
