# Images inside Parquet shards, as Hugging Face's hub has them, for a model of transformers: `model(**batch)`.
# The class names and their order come from the files' metadata.
#
#   gpufeed preview pipelines/hub_parquet.yaml --set 'source.path=path/to/data/train-*.parquet'
version: 1

source:
  type: image_table
  path: data/food101/train-*.parquet  # or a URL, such as hf://datasets/OWNER/NAME/data/train-*.parquet
  target: label

transforms:
  - random_resized_crop: {size: 224}
  - random_horizontal_flip
  - normalize: {mean: 0.5, std: 0.5}

loader:
  batch_size: 64
  shuffle: true  # over all rows of all shards

output:
  rename: {image: pixel_values, label: labels}

splits:
  train: {}
  val:
    source: {path: data/food101/validation-*.parquet}
    transforms:
      - resize: {size: 256}
      - center_crop: {size: 224}
      - normalize: {mean: 0.5, std: 0.5}
