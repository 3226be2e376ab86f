version: 1
source: {type: image_folder, root: ../data/photos}
loader: {batch_size: 16, shuffle: true, seed: 0, cache: true}
splits:
  val: {fold: 0, folds: 3}
