"""Tiny data sets in the layouts in which people keep them. Each image has a white rectangle at BOX."""

import io
import json
import tarfile

import numpy as np
from PIL import Image

from tests.support.commands import write

WIDTH, HEIGHT, BOX = 64, 48, (8, 12, 32, 36)


def picture(path, size=(WIDTH, HEIGHT)):
    """Its noise follows from its name, so no two files are the same."""
    pixels = np.random.default_rng(list(f"{path.parent.name}/{path.name}".encode())).integers(0, 40, (*size[::-1], 3))
    pixels[BOX[1] : BOX[3], BOX[0] : BOX[2]] = 255
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path)
    return path


def mask(path, value=1, size=(WIDTH, HEIGHT)):
    pixels = np.zeros((*size[::-1], *np.shape(value)), np.uint8)
    pixels[BOX[1] : BOX[3], BOX[0] : BOX[2]] = value
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def stems(count, prefix="i"):
    return [f"{prefix}{number:02}" for number in range(count)]


def classes(root, count, names=("cat", "dog")):
    return [picture(root / names[at % len(names)] / f"{stem}.png") for at, stem in enumerate(stems(count, root.name))]


def segmentation(images, masks, count, value=1, suffix="", prefix="i"):
    for stem in stems(count, prefix):
        picture(images / f"{stem}.png")
        mask(masks / f"{stem}{suffix}.png", value)


def detection_csv(path, images, count):
    rows = [
        f"{picture(images / f'{stem}.png').name},{WIDTH},{HEIGHT},{('cat', 'dog')[at % 2]},{','.join(map(str, BOX))}"
        for at, stem in enumerate(stems(count, path.stem))
    ]
    return write(path, "\n".join(["filename,width,height,class,xmin,ymin,xmax,ymax", *rows]))


def coco(path, images, count):
    names = [picture(images / f"{stem}.png").name for stem in stems(count, images.name)]
    box = [BOX[0], BOX[1], BOX[2] - BOX[0], BOX[3] - BOX[1]]
    content = {
        "images": [{"id": at, "file_name": name, "width": WIDTH, "height": HEIGHT} for at, name in enumerate(names)],
        "annotations": [{"id": at, "image_id": at, "category_id": 3, "bbox": box} for at in range(count)],
        "categories": [{"id": 3, "name": "cat"}],
    }
    return write(path, json.dumps(content))


def voc(folder, images, count):
    corners = "".join(f"<{tag}>{at}</{tag}>" for tag, at in zip(("xmin", "ymin", "xmax", "ymax"), BOX, strict=True))
    for stem in stems(count):
        picture(images / f"{stem}.jpg")
        write(
            folder / f"{stem}.xml",
            f"<annotation><object><name>cat</name><bndbox>{corners}</bndbox></object></annotation>",
        )


def yolo(folder, images, count, prefix="i"):
    for stem in stems(count, prefix):
        picture(images / f"{stem}.jpg")
        write(folder / f"{stem}.txt", "0 0.3125 0.5 0.375 0.5\n")


def shard(path, count):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for at, stem in enumerate(stems(count)):
            image = io.BytesIO()
            Image.new("RGB", (WIDTH, HEIGHT), (at, 0, 0)).save(image, "PNG")
            for extension, data in (("png", image.getvalue()), ("cls", b"%d" % (at % 2))):
                member = tarfile.TarInfo(f"{stem}.{extension}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
