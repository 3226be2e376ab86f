version: 1
source: {type: image_folder, root: "s3://my-bucket/photos"}
transforms:
  - resize: {size: 48}  # the steps up to the first random one are cached
  - random_resized_crop: {size: 32, scale: [0.5, 1.0]}
  - random_horizontal_flip
loader: {batch_size: 8, shuffle: true, cache: disk, shard: fixed}
splits:
  val:
    fraction: 0.175
    transforms: [resize: {size: 48}, center_crop: 48]
    loader: {shard: exact}
