# Detection at many sizes, as DETR trains. Images are padded to the largest of their batch.
# A batch is (images, targets). `targets["pixel_mask"]` is true on the images' own pixels, and padded objects have the
# label -1.
#
#   gpufeed check pipelines/detr.yaml --set source.path=instances.json --set source.root=images
version: 1

source:
  type: coco
  path: data/annotations/instances_train2017.json
  root: data/train2017
  drop_empty: true

transforms:
  - random_horizontal_flip
  - random_choice:
      transforms:
        - resize: {size: 480, max_size: 1333}
        - resize: {size: 640, max_size: 1333}
        - resize: {size: 800, max_size: 1333}
  - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}

loader:
  batch_size: 4
  shuffle: true

output:
  padded: true
  pixel_mask: true
  box_format: cxcywh
  relative: true  # shares of each image's own sides, without the padding
