"""What a release offers and gives, read through its public names and its schema.

To record one, put its checkout first on the path:

    PYTHONPATH=OLD_CHECKOUT:. python -P tests/release/recording.py tests/fixtures/release_NAME
"""

import dataclasses
import importlib
import inspect
import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import typer
from PIL import Image

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed import transforms as T
from gpufeed.config.schema import json_schema

MODULES = ["gpufeed", "gpufeed.sources", "gpufeed.transforms", "gpufeed.primitives"]
NAMES = {
    "gpufeed.transforms.base": ["Transform"],
    "gpufeed.transforms.arguments": [
        *("Number", "Positive", "NonNegative", "Probability", "Count", "Side", "Interpolation", "WarpInterpolation"),
        *("PaddingMode", "Size", "ResizeSize", "Padding", "Numbers", "Deviations", "Probabilities", "Point", "Shares"),
        *("Range", "AreaRange", "Sigma", "Direction", "Degrees", "Shear", "KernelSize", "BlurLimit", "Factor"),
    ],
}
METHODS = {
    "DataLoader": ["explain", "set_epoch", "state_dict", "load_state_dict", "close", "stats", "bad_samples"],
    "Pipeline": ["collate", "classes", "fitted"],
    "Transform": ["lower"],
}
COUNT, BATCH = 12, 4
NORMALIZE = T.Normalize([0.4, 0.5, 0.6], [0.9, 1.0, 1.1])
CHAINS = {
    "training": [T.RandomResizedCrop(16), T.RandomHorizontalFlip(), NORMALIZE],
    "validation": [T.Resize(20, "bicubic"), T.CenterCrop(16), NORMALIZE],
    "padded": [T.Resize((16, 16)), T.RandomCrop(16, 3, padding_mode="reflect"), T.RandomRotate90()],
    "colour": [T.ColorJitter(0.4, 0.4, 0.4, 0.1), T.RandomResizedCrop(16), T.RandomGrayscale(0.3)],
    "trivial": [T.Resize((16, 16)), T.TrivialAugmentWide(interpolation="bilinear"), T.RandomErasing()],
    "rand": [T.CenterCrop(16), T.RandAugment(), T.RandomVerticalFlip()],
    "warps": [T.Letterbox(16), T.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), 5, "bilinear", fill=7)],
    "blurs": [T.RandomCrop(16), T.GaussianBlur(5), T.MotionBlur(), T.RandomApply([T.Blur(3, p=1)])],
    "noise": [T.RandomCrop(16), T.GaussianNoise(), NORMALIZE, T.RandomErasing(0.8, value="random")],
    "mixing": [T.RandomCrop(16), T.RandomChoice([T.MixUp(), T.CutMix()])],
}


def parameters(thing):
    """Each parameter's name, kind and default."""
    found = inspect.signature(thing).parameters.values()
    defaults = (None if one.default is one.empty else re.sub(" at 0x.*", "", repr(one.default)) for one in found)
    return [[one.name, one.kind.name, default] for one, default in zip(found, defaults, strict=True)]


def signatures():
    found = {}
    for module in [*MODULES, *NAMES]:
        imported = importlib.import_module(module)
        for name in NAMES.get(module) or imported.__all__:
            thing = getattr(imported, name)
            described = inspect.isfunction(thing) or dataclasses.is_dataclass(thing) or name in METHODS
            found[f"{module}:{name}"] = parameters(thing) if described else None
            for method in METHODS.get(name, ()):
                member = getattr(thing, method)
                found[f"{module}:{name}.{method}"] = parameters(member) if callable(member) else None
    return found


def flags():
    """Each command's arguments and options, with their defaults."""
    main = importlib.import_module("gpufeed.__main__").main
    commands = typer.main.get_command(sys.modules[main.__module__].app).commands
    return {
        name: {spelling: repr(one.default) for one in command.params for spelling in one.opts}
        for name, command in commands.items()
    }


def yaml_keys():
    """The keys that a pipeline file may have, by the place of their mapping in the schema."""
    found = {}

    def visit(schema, place):
        parts = schema.get("properties", {})
        place = (*place, parts["type"]["const"]) if "const" in parts.get("type", ()) else place
        if parts:
            found.setdefault("/".join(place), set()).update(parts)
        for name, part in {**parts, **schema.get("$defs", {})}.items():
            visit(part, (*place, name))
        within = [*schema.get("anyOf", ()), *schema.get("oneOf", ()), schema.get("items")]
        for part in [*within, schema.get("additionalProperties")]:
            if isinstance(part, dict):
                visit(part, place)

    visit(json_schema(), ())
    return {place: sorted(keys) for place, keys in found.items()}


def pixels(seed, height, width):
    coarse = np.random.RandomState(seed).randint(0, 256, (4, 4, 3)).astype(np.uint8)
    return np.array(Image.fromarray(coarse).resize((width, height), Image.BICUBIC))


def write_data(root):
    """Lossless images of several sizes, with masks and boxes, and a table."""
    boxes, table = ["filename,class,xmin,ymin,xmax,ymax"], ["age,town,height,kind"]
    for number in range(COUNT):
        image, kind = pixels(number, 24 + number % 3 * 3, 32 - number % 4 * 2), "ab"[number % 2]
        for path, content in {"images": image, f"classes/{kind}": image, "masks": image[..., 0] // 64}.items():
            (root / path).mkdir(parents=True, exist_ok=True)
            Image.fromarray(content).save(root / path / f"{number:02}.png")
        boxes += [f"{number:02}.png,{kind},{2 + number % 3},3,{14 + number % 5},17", f"{number:02}.png,c,9,8,22,21"]
        table.append(f"{20 + number * 3},{'xyz'[number % 3]},{'' if number == 5 else 1.5 + number / 40},{kind}")
    (root / "boxes.csv").write_text("\n".join(boxes))
    (root / "table.csv").write_text("\n".join(table))


def pipelines(root):
    stacked = np.stack([pixels(number, 20, 24) for number in range(COUNT)])
    arrays = sources.Arrays({"image": {"path": stacked, "kind": "image"}, "label": np.arange(COUNT) % 3})
    found = {f"files {name}": Pipeline(sources.ImageFolder(root / "classes"), CHAINS[name]) for name in CHAINS}
    found |= {f"arrays {name}": Pipeline(arrays, CHAINS[name]) for name in ("training", "padded", "trivial")}
    moves = [T.RandomResizedCrop(16), T.RandomHorizontalFlip()]
    maps = sources.Arrays({"input": {"path": stacked.astype(np.float32), "kind": "map"}})
    with_target = sources.Table(
        root / "table.csv", target="age", target_type="float", categorical=["town", "kind"], missing="mean"
    )
    return found | {
        "maps": Pipeline(maps, [T.Normalize(field="input"), T.RandomCrop(16)]),
        "views": Pipeline(sources.ImageFolder(root / "classes"), [T.Views([moves, [T.RandomResizedCrop(8)]])]),
        "regression": Pipeline(with_target, [T.Standardize(target=True)]),
        "masks": Pipeline(sources.Segmentation(root / "images", root / "masks"), moves),
        "boxes": Pipeline(sources.DetectionCsv(root / "boxes.csv", root / "images"), [T.RandomIoUCrop(), *moves]),
        "table": Pipeline(
            sources.Table(root / "table.csv", target="kind", categorical=["town"], missing="mean"), [T.Standardize()]
        ),
    }


def loader_of(pipeline, seed, **arguments):
    return gpufeed.DataLoader(pipeline, BATCH, shuffle=True, seed=seed, device="cpu", **arguments)


def arrays_in(batch):
    if isinstance(batch, torch.Tensor):
        return [batch.numpy()]
    return [array for part in (batch.values() if isinstance(batch, dict) else batch) for array in arrays_in(part)]


def record(folder):
    """For each pipeline, a state from the middle of its second epoch, and the batch that follows it."""
    stored, batches = {}, {}
    with tempfile.TemporaryDirectory() as root:
        write_data(Path(root))
        for number, (name, pipeline) in enumerate(pipelines(Path(root)).items()):
            torch.manual_seed(number)
            seed = None if name in ("files training", "table") else number
            loader = loader_of(pipeline, seed, engine="torch")
            list(loader)
            remaining = iter(loader)
            next(remaining)
            stored[name] = {"seed": seed, "fitted": pipeline.fitted, "state": loader.state_dict()}
            for place, array in enumerate(arrays_in(next(remaining))):
                batches[f"{name} {place}"] = array.astype(np.float16) if array.ndim > 2 else array
    folder.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(folder / "batches.npz", **batches)
    for name, content in {"signatures": signatures(), "flags": flags(), "keys": yaml_keys(), "loaders": stored}.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
