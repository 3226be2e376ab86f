# Text-to-image: each picture, such as images/cat.jpg, has its caption beside it, in images/cat.txt.
# A batch is a dict with `pixel_values` from -1 to 1, and `caption`, a list of strings for your tokenizer.
# For Hugging Face's metadata.jsonl, write `source: {type: image_table, path: images}` and ask for its column of text.
#
#   gpufeed preview pipelines/captions.yaml --set source.root=images
version: 1

source:
  type: image_folder
  root: data/images
  captions: true

transforms:
  - resize: {size: 512, interpolation: lanczos}
  - random_crop: {size: 512}
  - normalize: {mean: 0.5, std: 0.5}

loader:
  batch_size: 4
  shuffle: true

output:
  fields: [image, caption]
  rename: {image: pixel_values}
