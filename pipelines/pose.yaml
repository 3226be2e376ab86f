# People's keypoints from COCO's annotations. For YOLO's pose files, write `type: yolo` and give its folders.
# A batch is (a list of images, a list of targets), which torchvision's Keypoint R-CNN takes as it is.
# Each target's `keypoints` are M×K×3: x, y and visibility.
#
#   gpufeed preview pipelines/pose.yaml --set source.path=person_keypoints.json --set source.root=images
version: 1

source:
  type: coco
  path: data/annotations/person_keypoints_train2017.json
  root: data/train2017
  keypoints: true
  # flip_pairs: [[1, 2], [3, 4]]  # only if the names do not tell left from right

transforms:
  - random_horizontal_flip  # left and right points trade places
  - random_affine: {degrees: 20, scale: [0.75, 1.25], interpolation: bilinear}  # a point that leaves becomes invisible
  - color_jitter: {brightness: 0.3, contrast: 0.3}

loader:
  batch_size: 4
  shuffle: true

splits:
  train: {}
  val:
    fraction: 0.1
    transforms: []
