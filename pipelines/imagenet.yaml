# A modern ImageNet recipe: TrivialAugment, random erasing, and MixUp or CutMix on every batch.
# Training labels come as a weight for each class, which torch's cross_entropy takes as they are.
#
#   gpufeed explain pipelines/imagenet.yaml --set source.root=/data/imagenet/train
#   gpufeed check pipelines/imagenet.yaml --set source.root=/data/imagenet/train \
#       --set splits.val.source.root=/data/imagenet/val
version: 1

source:
  type: image_folder
  root: data/imagenet/train

transforms:
  - random_resized_crop: {size: 176}  # smaller than at validation, which makes up for the crop's zoom
  - random_horizontal_flip
  - trivial_augment_wide: {interpolation: bilinear}
  - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  - random_erasing: {p: 0.1}
  - random_choice:
      transforms:
        - mixup: {alpha: 0.2}
        - cutmix: {alpha: 1.0}

loader:
  batch_size: 128
  shuffle: true
  # shard: even  # under torchrun, with `shard: exact` for val

output:
  channels_last: true  # for a model in torch.channels_last

splits:
  train: {}
  val:
    source: {root: data/imagenet/val}  # a folder for each class here too
    transforms:
      - resize: {size: 232}
      - center_crop: {size: 224}
      - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
