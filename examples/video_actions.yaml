version: 1
source: {type: video_folder, root: ../data/videos}
transforms:
  - resize: {size: 24}
  - random_clip: {frames: 6, stride: 3}
  - random_crop: {size: 24}
  - random_horizontal_flip
  - normalize: {mean: 0.45, std: 0.225}
loader: {batch_size: 6, shuffle: true, seed: 0, cache: true}
splits:
  val:
    fraction: 0.25
    transforms:
      - center_clip: {frames: 6, stride: 3}
      - resize: {size: 24}
      - center_crop: {size: 24}
      - normalize: {mean: 0.45, std: 0.225}
