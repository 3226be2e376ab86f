# Object detection from a CSV file with one box a row: filename, class, xmin, ymin, xmax, ymax.
# A batch is (a list of images, a list of targets), which torchvision's Faster R-CNN takes as it is.
# That model resizes and normalises for itself, so neither is done here.
#
#   gpufeed preview pipelines/detection_csv.yaml --set source.path=labels.csv --set source.root=images
version: 1

source:
  type: detection_csv
  path: data/labels.csv
  root: data/images

transforms:  # an image and its boxes move together
  - random_horizontal_flip
  - random_vertical_flip
  - random_rotate90: {p: 0.5}
  - motion_blur: {p: 0.2}
  - blur: {blur_limit: 3, p: 0.1}

loader:
  batch_size: 4
  shuffle: true

splits:
  train: {}
  val:
    fraction: 0.2  # of the images, each with all its boxes
    transforms: []
