# Image classification from a folder for each class: data/photos/cat/001.jpg, data/photos/dog/001.jpg, ...
#
#   gpufeed preview pipelines/image_classification.yaml --set source.root=path/to/photos
#   train = gpufeed.load("pipelines/image_classification.yaml")
#   val = gpufeed.load("pipelines/image_classification.yaml", split="val")
version: 1

source:
  type: image_folder
  root: data/photos  # relative to this file; ~ and ${VAR} expand

transforms:
  - random_resized_crop: {size: 224}
  - random_horizontal_flip
  - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}

loader:
  batch_size: 64
  shuffle: true
  # sampler: balanced  # samples every class equally often

splits:
  train: {}
  val:
    fraction: 0.2  # held out from train by class. For a folder of its own: `source: {root: data/val}`
    transforms:
      - resize: {size: 256}
      - center_crop: {size: 224}
      - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
