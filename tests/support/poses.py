"""Pictures that show where their targets are: a rectangle for each object, and a dot for each of its keypoints."""

import json

import numpy as np
from PIL import Image

NAMES = ["nose", "left_eye", "right_eye"]
#: Red says which sample a pixel is from, green marks its rectangle, and blue the nose and the two eyes.
RED, NOSE, EYE = 20, 100, 250


def picture(number, height=48, width=64):
    """The pixels, the box as xyxy, and (3, 3) keypoints, which lie in the middle of their dots."""
    rng, pixels = np.random.default_rng(number), np.zeros((height, width, 3), np.uint8)
    left, top = rng.integers(2, width - 32), rng.integers(2, height - 30)
    pixels[..., 0] = RED * (number + 1)
    pixels[top : top + 28, left : left + 30, 1] = 255
    points = np.array([[15, 21, 2], [23, 7, 2], [7, 7, 1]]) + np.array([left, top, 0])
    for (x, y, _), level in zip(points, (NOSE, EYE, EYE), strict=True):
        pixels[y - 5 : y + 6, x - 5 : x + 6, 2] = level
    return pixels, [int(left), int(top), int(left) + 30, int(top) + 28], points


def write_poses(root, count=6, same_size=False):
    """The same pictures with COCO's annotations, which it returns, with YOLO's, and with a table of landmarks."""
    for name in "images", "labels":
        (root / name).mkdir(parents=True)
    categories = [{"id": number + 1, "name": f"kind{number}", "keypoints": NAMES} for number in range(count)]
    coco, rows = {"images": [], "annotations": [], "categories": categories}, []
    for number in range(count):
        height, width = (48, 64) if same_size else (48 + 3 * number, 64 - 2 * number)
        pixels, (left, top, right, bottom), points = picture(number, height, width)
        Image.fromarray(pixels).save(root / "images" / f"{number}.png")
        coco["images"].append({"id": number, "file_name": f"{number}.png"})
        outline = [left, top, right, top, right, bottom, left, bottom]
        own = {"bbox": [left, top, 30, 28], "segmentation": [outline], "keypoints": points.ravel().tolist()}
        coco["annotations"].append({"id": number, "image_id": number, "category_id": number + 1, **own})
        shares = [(left + 15) / width, (top + 14) / height, 30 / width, 28 / height]
        numbers = [number, *shares, *(points / [width, height, 1]).ravel()]
        (root / "labels" / f"{number}.txt").write_text(" ".join(f"{value:.8g}" for value in numbers) + "\n")
        rows.append(",".join([f"images/{number}.png", *map(str, points[:, :2].ravel())]))
    (root / "poses.json").write_text(json.dumps(coco))
    (root / "data.yaml").write_text("kpt_shape: [3, 3]\nflip_idx: [0, 2, 1]\n")
    header = ",".join(["file", *(f"{name}_{axis}" for name in NAMES for axis in "xy")])
    (root / "landmarks.csv").write_text("\n".join([header, *rows]))
    return coco


def assert_points_on_dots(image, points, note=""):
    """`image` is (3, H, W) from 0 to 1. Gives the number of visible points."""
    points, (height, width) = np.asarray(points), image.shape[1:]
    assert not points[points[:, 2] == 0].any(), note
    for number, (x, y, visible) in enumerate(points.tolist()):
        assert 0 <= x <= width and 0 <= y <= height, note
        around = image[2, max(int(y) - 1, 0) : int(y) + 2, max(int(x) - 1, 0) : int(x) + 2] * 255
        assert not visible or (around - (EYE if number else NOSE)).abs().min() < 25, note
    if points[:, 2].all():  # however it was mirrored, the face is one whose left eye is on its left
        (a, b), (c, d) = points[1:, :2] - points[0, :2]
        assert a * d - b * c < 0, note
    return int((points[:, 2] > 0).sum())


def write_pairs(root, count=6, scale=2, size=(24, 32), names=("low/{}.png", "high/{}.png")):
    """Each target is its image with every pixel repeated."""
    for number in range(count):
        pixels = np.random.default_rng(number).integers(0, 256, (size[0] // 4, size[1] // 4, 3), np.uint8)
        small = Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR)
        large = small.resize((size[1] * scale, size[0] * scale), Image.Resampling.NEAREST)
        for image, name in zip((small, large), names, strict=True):
            (path := root / name.format(number)).parent.mkdir(parents=True, exist_ok=True)
            image.save(path)
    return root / "low", root / "high"
