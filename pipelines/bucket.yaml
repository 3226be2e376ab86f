# Image classification from tar shards in a bucket, read in place with a true shuffle. It needs `pip install s3fs`.
#
#   export DATA_URL=s3://my-bucket/imagenet    # or https://..., gs://...
#   gpufeed check pipelines/bucket.yaml
#   train = gpufeed.load("pipelines/bucket.yaml")
version: 1

source:
  type: webdataset  # every other source takes URLs in the same way
  path: ${DATA_URL}/train-*.tar
  # Credentials come from the AWS_* variables, ~/.aws or the machine's role. Otherwise:
  # storage_options: {anon: true}
  # storage_options: {endpoint_url: "${S3_ENDPOINT}", key: "${S3_KEY}", secret: "${S3_SECRET}"}

transforms:
  - random_resized_crop: {size: 224}
  - random_horizontal_flip
  - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}

loader:
  batch_size: 64
  shuffle: true
  cache: true  # each image is fetched once, and kept in the cache folder for later epochs and runs

splits:
  train: {}
  val:
    source:
      path: ${DATA_URL}/val-*.tar
    transforms:
      - resize: {size: 256}
      - center_crop: {size: 224}
      - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
