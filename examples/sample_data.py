"""Small made-up data sets for the examples, so that nothing has to be downloaded.

    python examples/sample_data.py photos

Each function writes `data/NAME` under the working directory, unless it is there already, and returns that folder.
"""

import argparse
import csv
import functools
import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

MAKERS = {}
COLOURS = {"ball": "crimson", "crate": "royalblue", "pill": "gold"}


def made_once(write):
    @functools.wraps(write)
    def folder():
        root = Path("data", write.__name__)
        if not root.exists():
            partial = root.with_name(f".{root.name}-{os.getpid()}")
            partial.mkdir(parents=True)
            write(partial, np.random.default_rng(0))
            partial.rename(root)  # so that an interrupted run leaves no half of a data set
        return root

    MAKERS[write.__name__] = folder
    return folder


def scene(rng, names, size=(160, 128)):
    """An image with these shapes side by side, its mask, and their boxes."""
    clouds = rng.integers(70, 150, (8, 10, 3), np.uint8)
    image, mask, boxes = Image.fromarray(clouds).resize(size, Image.BICUBIC), Image.new("L", size), []
    room = size[0] // len(names)
    for place, name in enumerate(names):
        width = int(min(room, size[1]) * rng.uniform(0.45, 0.75))
        height = width // 2 if name == "pill" else width
        left, top = rng.integers([place * room, 0], [(place + 1) * room - width, size[1] - height]).tolist()
        for canvas, fill in (image, COLOURS[name]), (mask, list(COLOURS).index(name) + 1):
            corners = left, top, left + width - 1, top + height - 1
            ImageDraw.Draw(canvas).rounded_rectangle(corners, 0 if name == "crate" else height / 2, fill)
        boxes.append((left, top, left + width, top + height))
    return image, mask, boxes


def write_csv(path, header, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header.split(), *rows])


@made_once
def photos(root, rng):
    """JPEGs in a folder for each class."""
    for name in COLOURS:
        (root / name).mkdir()
        for number in range(40):
            scene(rng, [name], (320, 240))[0].save(root / name / f"{number:03}.jpg")


@made_once
def hub(root, rng):
    """The photos as the Hugging Face Hub keeps a data set: in Parquet files, with the class names in their metadata."""
    import datasets

    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=list(COLOURS)))
    files = sorted(photos().glob("*/*.jpg"))
    rows = {"image": [file.read_bytes() for file in files], "label": [file.parent.name for file in files]}
    whole = datasets.Dataset.from_dict(rows, features)
    for number in range(2):
        whole.shard(2, number).to_parquet(root / f"train-{number:05}-of-00002.parquet")


@made_once
def shapes(root, rng):
    """JPEGs with two objects each, given both as masks and as boxes."""
    (root / "images").mkdir()
    (root / "masks").mkdir()
    rows = []
    for number in range(20):
        names = rng.choice(list(COLOURS), 2).tolist()
        image, mask, boxes = scene(rng, names)
        image.save(root / "images" / f"{number:03}.jpg")
        mask.save(root / "masks" / f"{number:03}.png")
        rows += [(f"{number:03}.jpg", name, *box) for name, box in zip(names, boxes, strict=True)]
    write_csv(root / "boxes.csv", "filename class xmin ymin xmax ymax", rows)


@made_once
def houses(root, rng):
    """Sold houses with their prices, and new ones without. Some years are missing, and one new district is unseen."""
    prices = {"centre": 5200, "harbour": 4100, "hills": 3300, "north": 2500}
    rows = []
    for number in range(2000):
        district, area, year = rng.choice(list(prices)), int(rng.uniform(35, 180)), int(rng.uniform(1950, 2020))
        price = round(area * prices[district] + 500 * (year - 1950) + rng.normal(0, 8000), -2)
        rows.append((f"H{number}", district, area, year if number % 20 else "", int(price)))
    write_csv(root / "sold.csv", "id district area year price", rows)
    new = [("N1", "centre", 100, 1990), ("N2", "north", 60, ""), ("N3", "airport", 80, 2015)]
    write_csv(root / "new.csv", "id district area year", new)


@made_once
def weather(root, rng):
    """An HDF5 file with four forecast fields and the rain that fell, for 120 days in their order."""
    import h5py

    anomalies = rng.standard_normal((120, 4, 20, 20), np.float32).repeat(4, 2).repeat(4, 3)
    means, deviations = np.float32([[285, 1013, 0, 0], [5, 8, 3, 3]])[:, :, None, None]
    with h5py.File(root / "weather.h5", "w") as file:
        file["forecast"] = anomalies * deviations + means
        file["observed/rain"] = np.maximum(anomalies[:, :1] - anomalies[:, 1:2], 0)


@made_once
def videos(root, rng):
    """H.264 files of a second each, in which a ball rises or falls. No single frame tells which."""
    import av

    for name, direction in ("rising", -1), ("falling", 1):
        (root / name).mkdir()
        for number in range(24):
            clouds, left = Image.fromarray(rng.integers(70, 150, (6, 8, 3), np.uint8)), int(rng.integers(16, 60))
            with av.open(root / name / f"{number:02}.mp4", "w") as container:
                stream = container.add_stream("libx264", 24, {"preset": "ultrafast"})
                stream.width, stream.height = 96, 72
                for top in range(2, 50, 2)[::direction]:
                    frame = clouds.resize((96, 72), Image.BICUBIC)
                    ImageDraw.Draw(frame).ellipse((left, top, left + 20, top + 20), "gold")
                    container.mux(stream.encode(av.VideoFrame.from_image(frame)))
                container.mux(stream.encode())


@made_once
def calls(root, rng):
    """Whistles that rise, fall or stay, four times a second, in files of mixed formats, rates and lengths."""
    import soundfile

    for name, slope in ("rising", 1), ("falling", -1), ("level", 0):
        (root / name).mkdir()
        for number in range(40):
            rate, extension = [(16000, "flac"), (22050, "ogg")][number % 2]
            times = np.arange(int(rng.uniform(0.8, 2) * rate)) / rate
            hertz = rng.uniform(800, 2000) * 3 ** (slope * (4 * times % 1 - 0.5))
            sound = 0.3 * np.sin(2 * np.pi * hertz.cumsum() / rate) + rng.normal(0, 0.02, len(times))
            soundfile.write(root / name / f"{number:03}.{extension}", sound, rate)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=MAKERS)
    print(MAKERS[parser.parse_args().name]())
