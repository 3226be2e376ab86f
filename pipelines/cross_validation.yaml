# One of five folds of the images that a table names, with all images of a patient on one side.
#
#   gpufeed check pipelines/cross_validation.yaml --set source.path=path/to/scans.csv --set splits.val.fold=3
version: 1

source:
  type: image_table
  path: data/scans.csv  # the file names in it start from its folder
  file: filename
  target: diagnosis
  target_type: class

transforms:
  - random_resized_crop: {size: 224, scale: [0.5, 1.0]}
  - random_horizontal_flip

loader:
  batch_size: 32
  shuffle: true

splits:
  train: {}  # the other four folds
  val:
    fold: 0
    folds: 5
    group: patient  # for a single split, write `fraction: 0.2` in place of `fold` and `folds`
    transforms:
      - resize: {size: [224, 224]}
