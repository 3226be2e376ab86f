# CIFAR-10, kept on the device as bytes and augmented there a batch at a time.
#
#   gpufeed explain pipelines/cifar10.yaml --set source.root=data --set source.download=true
version: 1

source:
  type: torchvision
  name: CIFAR10
  root: data  # the folder that holds cifar-10-batches-py
  download: false

transforms:
  - random_crop: {size: 32, padding: 4}
  - random_horizontal_flip
  - normalize: {mean: [0.4914, 0.4822, 0.4465], std: [0.2470, 0.2435, 0.2616]}

loader:
  batch_size: 256
  shuffle: true

splits:
  train: {}
  val:
    source: {train: false}  # CIFAR's test set
    transforms:
      - normalize: {mean: [0.4914, 0.4822, 0.4465], std: [0.2470, 0.2435, 0.2616]}
