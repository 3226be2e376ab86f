# Action recognition from a folder for each class: data/videos/diving/001.mp4, data/videos/rowing/001.mp4, ...
#
#   gpufeed preview pipelines/video_classification.yaml --set source.root=path/to/videos
#   train = gpufeed.load("pipelines/video_classification.yaml")
#
# A batch is N×T×C×H×W. For torchvision's video models, call `.transpose(1, 2)` on it.
version: 1

source:
  type: video_folder
  root: data/videos  # relative to this file; ~ and ${VAR} expand

transforms:
  - resize: {size: 256}  # it comes before the random steps, so a cache holds the smaller frames
  - random_clip: {frames: 16, stride: 2}
  - random_resized_crop: {size: 224, scale: [0.5, 1.0]}  # the same crop for all the frames of a clip
  - random_horizontal_flip
  - normalize: {mean: [0.45, 0.45, 0.45], std: [0.225, 0.225, 0.225]}

loader:
  batch_size: 8
  shuffle: true
  # cache: true  # decodes each video once. `gpufeed explain` says how many hours fit

splits:
  train: {}
  val:
    fraction: 0.2
    transforms:
      - center_clip: {frames: 16, stride: 2}
      - resize: {size: 256}
      - center_crop: {size: 224}
      - normalize: {mean: [0.45, 0.45, 0.45], std: [0.225, 0.225, 0.225]}
