"""Several views of each image, from one decoding."""

import json
import pickle

import numpy as np
import pytest
import torch
from jsonschema import validate
from ruamel.yaml import YAML
from torch.utils import data
from torchvision import datasets as vision_datasets
from torchvision import transforms as v1

import gpufeed
from gpufeed import ConfigError, DataError, DataLoader, Pipeline, sources
from gpufeed import transforms as T
from gpufeed.decoders.host import HostDecoder
from tests.support import datasets
from tests.support.commands import run, write
from tests.support.distributions import assert_images_distributed_alike
from tests.support.pipelines import limit_pieces
from tests.support.pixels import on_engines, one_batch, pictures
from tests.support.swapping import assert_same, write_photos

LEVEL = 1 / 255
CROP = [T.RandomResizedCrop(12), T.RandomHorizontalFlip()]
PIXELS = pictures(10, 3, 20, 24)
FILE = """
version: 1
source: {type: image_folder, root: photos}
transforms:
  - resize: 48
  - views:
      - [{random_resized_crop: 32}, random_horizontal_flip]
      - - center_crop: 16
  - normalize: {mean: 0.5, std: 0.25}
loader: {batch_size: 4, seed: 0}
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("views")
    write_photos(root / "photos", 8)
    return root


def arrays(images=PIXELS, **others):
    return sources.Arrays({"image": {"data": images, "kind": "image"}, "label": np.arange(len(images)), **others})


class TwoViews:
    def __init__(self, *composes):
        self.composes = composes

    def __call__(self, image):
        return [compose(image) for compose in self.composes]


@on_engines("torch", "dali", "dataset")
def test_views_are_what_torchvision_makes_of_each_list(root, engine):
    before, after = v1.Resize((70, 80)), [v1.ToTensor(), v1.Normalize(0.5, 1)]
    views = [[v1.CenterCrop(50), v1.RandomHorizontalFlip(1)], [], [v1.Grayscale(), v1.Resize(30)]]
    stock = TwoViews(*(v1.Compose([before, *view, *after]) for view in views))
    theirs = next(iter(data.DataLoader(vision_datasets.ImageFolder(root / "photos", stock), 8)))
    for source in sources.ImageFolder(root / "photos"), vision_datasets.ImageFolder(root / "photos"):
        pipeline = Pipeline(source, [before, T.Views([v1.Compose(views[0]), *views[1:]]), *after])
        ours = one_batch(
            pickle.loads(pickle.dumps(pipeline)), engine if isinstance(source, sources.ImageFolder) else "auto"
        )
        assert type(ours[0]) is list
        assert_same(ours, theirs, LEVEL)


def test_floats_from_before_the_views_reach_them():
    pipeline = Pipeline(arrays(), [v1.ToTensor(), T.Views([[v1.Pad(1, 0.5)], []]), T.OnBatch(lambda batch: batch[0])])
    assert_same(one_batch(pipeline), [v1.Pad(1, 0.5)(PIXELS / 255), PIXELS / 255], 1e-6)


def test_steps_before_share_a_draw_and_all_others_have_their_own():
    def same(*steps):
        first, second = one_batch(Pipeline(arrays(), steps))[0]
        return [torch.equal(*pair) for pair in zip(first, second, strict=True)]

    assert all(same(*CROP, T.Views([[], []])))
    assert not any(same(T.Views([CROP, CROP])))
    assert not any(same(T.Views([[], []]), *CROP))


def test_each_view_is_distributed_as_its_steps_alone():
    source = arrays(PIXELS[:1].expand(600, -1, -1, -1))
    alone = one_batch(Pipeline(source, CROP), seed=1)[0]
    for view in one_batch(Pipeline(source, [T.Views([CROP, CROP])]))[0]:
        assert_images_distributed_alike(view, alone)


@pytest.mark.parametrize("images", [PIXELS, PIXELS.numpy(), PIXELS.double()], ids=["tensor", "array", "float64"])
def test_a_sample_has_its_views_whatever_the_batch_size(images):
    pipeline = Pipeline(arrays(images), [T.Views([CROP, [T.Resize(7)]])], output={"channels_last": True})
    whole, labels = one_batch(pipeline)
    batches = list(DataLoader(pipeline, 3, seed=0, device="cpu"))
    assert_same([torch.cat(view) for view in zip(*(views for views, _ in batches), strict=True)], whole)
    assert all(view.is_contiguous(memory_format=torch.channels_last) for view in batches[0][0])
    assert labels.tolist() == list(range(10))


@pytest.mark.parametrize("cache", [True, "disk"])
def test_each_file_is_decoded_once_and_cached_once(root, monkeypatch, cache):
    decoded, decode = [], HostDecoder.run

    def counting(self, pictures, *others):
        decoded.extend(pictures.sizes)
        return decode(self, pictures, *others)

    pipeline = Pipeline(sources.ImageFolder(root / "photos"), [T.Resize(40), T.Views([CROP] * 3)])
    expected = one_batch(pipeline, "torch")
    monkeypatch.setattr(HostDecoder, "run", counting)
    assert len(pipeline[0][0]) == 3 and len(decoded) == 1
    with DataLoader(pipeline, 8, engine="torch", seed=0, device="cpu", cache=cache) as loader:
        (first,), _ = list(loader), list(loader)
        decoded.clear()
        (later,) = list(loader)
    assert_same(first, expected, LEVEL / 2)
    assert not decoded and not torch.equal(first[0][0], later[0][0])


def test_a_batch_that_is_made_in_pieces_is_the_same(root, monkeypatch):
    pipeline = Pipeline(sources.ImageFolder(root / "photos"), [T.Views([CROP, [T.Resize((9, 9))]])])
    whole = one_batch(pipeline, "torch")
    limit_pieces(monkeypatch, 1)
    assert_same(one_batch(pipeline, "torch"), whole)
    with pytest.raises(DataError, match="differ in size"):
        one_batch(Pipeline(sources.ImageFolder(root / "photos"), [T.Views([CROP, []])]), "torch")


def test_a_mask_follows_each_view():
    source = arrays(mask={"data": PIXELS[:, 0].long(), "kind": "mask"})
    view = [T.RandomCrop(9), T.RandomRotate90()]
    steps = [T.RandomHorizontalFlip(), T.Views([view, view])]
    images, _, masks = one_batch(Pipeline(source, steps, output={"dtype": "uint8"}))
    assert_same([view[:, 0].long() for view in images], masks)
    assert not torch.equal(*masks)


@pytest.mark.parametrize("engine", ["torch", "dataset"])
def test_boxes_follow_each_view(tmp_path, engine):
    datasets.voc(tmp_path / "boxes", tmp_path / "images", 3)
    source, views = sources.Voc(tmp_path / "boxes", tmp_path / "images"), [[T.Resize(20)], [T.RandomHorizontalFlip(1)]]
    each = [one_batch(Pipeline(source, [T.Pad(3), *view]), "torch") for view in views]
    assert_same(
        one_batch(Pipeline(source, [T.Pad(3), T.Views(views)]), engine), list(map(list, zip(*each, strict=True)))
    )


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (lambda: [T.Views([])], "a list of steps for each view"),
        (lambda: [T.Views(CROP)], "each view should be a list"),
        (lambda: [T.Views([CROP, [T.Pad(1), print]])], r"transforms\[0\]\.views\[1\]\[1\]: print .*is not a gpufeed"),
        (lambda: [T.Views([[]]), T.Views([[]])], "listed twice"),
        (lambda: [T.Views([[T.Views([[]])]])], "listed twice"),
        (lambda: [T.RandomApply([T.Views([CROP])])], "cannot stand inside"),
        (lambda: [T.Views([CROP]), T.MixUp()], "mixes labels"),
        (lambda: [T.CutMix(), T.Views([CROP])], "mixes labels"),
        (lambda: [T.Views([[T.OnBatch(print)]])], "cannot hold"),
        (lambda: [T.Views([[], [T.Grayscale()]]), T.Normalize([0, 0, 0], 1)], "`mean` has 3 values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_views_cannot_do_is_refused(steps, message):
    with pytest.raises(ConfigError, match=message):
        Pipeline(arrays(), steps())


def test_views_need_pixels():
    with pytest.raises(ConfigError, match="views needs an image"):
        Pipeline(sources.Arrays({"x": np.zeros((4, 2))}), [T.Views([[], []])])


def test_a_file_gives_the_views_that_python_gives(root):
    views = T.Views([[T.RandomResizedCrop(32), T.RandomHorizontalFlip()], [T.CenterCrop(16)]])
    pipeline = Pipeline(sources.ImageFolder(root / "photos"), [T.Resize(48), views, T.Normalize(0.5, 0.25)])
    file = write(root / "pipeline.yaml", FILE)
    assert_same(list(gpufeed.load(file, device="cpu")), list(DataLoader(pipeline, 4, seed=0, device="cpu")))
    validate(YAML(typ="safe").load(FILE), json.loads(run("schema").out))
    changed = gpufeed.load(file, overrides={"transforms.1.views.1.0.size": 8})
    assert [view.shape[-1] for view in next(iter(changed))[0]] == [32, 8]


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("- center_crop: 16", r":7\b.*a view is a list of steps"),
        ("- [centre_crop]", r":7\b.*Did you mean 'center_crop'"),
        ("- [{pad: {padding: 1, fill: 0.5}}]", r":7\b.*whole numbers"),
        ("- [" + "blur, " * 200 + "]", "limit of 200"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_in_a_view_is_named_at_its_line(root, written, message):
    with pytest.raises(ConfigError, match=message):
        gpufeed.load(write(root / "wrong.yaml", FILE.replace("- - center_crop: 16", written)))


def test_explain_and_preview_show_each_view(root):
    file = write(root / "pipeline.yaml", FILE)
    plan = run("explain", file).out
    assert "view 1: random_horizontal_flip" in plan and "view 2: normalize(" in plan
    assert "a list of views: 1 of float32 [4, 3, 32, 32]; 1 of float32 [4, 3, 16, 16]" in plan
    assert "transforms" in DataLoader(Pipeline(arrays(), [T.Views([CROP])])).explain().accelerated
    plain = gpufeed.preview(Pipeline(sources.ImageFolder(root / "photos"), CROP))
    assert gpufeed.preview(file).image.size == plain.image.size  # the original, and both views twice


def test_check_tries_each_view(root):
    assert run("check", write(root / "pipeline.yaml", FILE)).status == 0
    for step, finding in ("random_crop: 49", "too few for random_crop"), ("pad: 1", "differ in size"):
        result = run("check", write(root / "wrong.yaml", FILE.replace("center_crop: 16", step)))
        assert result.status == 1 and finding in " ".join(result.out.split())
