"""Make YOLO's training batches from a CSV file of boxes: mosaics as one tensor, and padded targets."""

import sample_data

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed import transforms as T

root = sample_data.shapes()
steps = [
    T.Resize(None, max_size=160),
    T.Mosaic(320),
    T.RandomAffine(0, (0.1, 0.1), (0.5, 1.5), interpolation="bilinear", fill=114, size=160),
    T.ColorJitter(0.4, saturation=0.7, hue=0.015),
    T.RandomHorizontalFlip(),
]
output = {"padded": True, "box_format": "cxcywh", "relative": True}
pipeline = Pipeline(sources.DetectionCsv(root / "boxes.csv", root / "images"), steps, output=output)
loader = gpufeed.DataLoader(pipeline, batch_size=8, shuffle=True, seed=0, cache=True)
gpufeed.preview(loader).save("mosaic.png")

images, targets = next(iter(loader))
is_object = targets["labels"] >= 0  # padding has the label -1
print(f"images {list(images.shape)}, boxes {list(targets['boxes'].shape)}, {int(is_object.sum())} objects")
