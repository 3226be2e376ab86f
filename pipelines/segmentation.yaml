# Semantic segmentation: images/a.jpg has the mask masks/a.png, whose values are class indices.
# A batch is (images, masks), with masks as int64 N×H×W, which torch's cross_entropy takes.
#
#   gpufeed preview pipelines/segmentation.yaml --set source.root=images --set source.masks=masks
version: 1

source:
  type: segmentation
  root: data/images
  masks: data/masks
  ignore_index: 255  # what padding holds. Give the loss the same value
  # colors: [0, 255]  # for black and white masks, or each class's [r, g, b] for masks in colour

transforms:
  - scale_jitter: {target_size: 384, scale_range: [0.5, 2.0]}  # masks follow the geometry, by the nearest pixel
  - random_crop: {size: 256, pad_if_needed: true}
  - random_horizontal_flip
  - color_jitter: {brightness: 0.3, contrast: 0.3, saturation: 0.3}  # and are left alone by the rest
  - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}

loader:
  batch_size: 8
  shuffle: true

splits:
  train: {}
  val:
    fraction: 0.2
    transforms:
      - letterbox: {size: 384}
      - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
