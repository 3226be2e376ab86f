# Photos that are decoded and resized once. Later runs, and the other ranks of the machine, read the pixels from disk.
#
#   gpufeed explain pipelines/disk_cache.yaml --set source.root=path/to/photos   # how much room it takes, and where
#   train = gpufeed.load("pipelines/disk_cache.yaml")
#   gpufeed cache                                                                # what is there; --clear removes it
version: 1

source:
  type: image_folder
  root: data/photos

transforms:
  - resize: {size: 256}  # the leading steps that are not random are kept, so this one decides the cache's size
  - random_resized_crop: {size: 224}
  - random_horizontal_flip
  - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}

loader:
  batch_size: 64
  shuffle: true
  cache: disk  # under GPUFEED_CACHE_DIR, or in the user's cache folder
  # shard: fixed  # under torchrun: each GPU keeps its own share
