"""Targets follow the pixels, or the pipeline is refused or warned of."""

import collections

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from gpufeed import ConfigError, DataError, DataLoader, Pipeline, sources
from gpufeed import transforms as T
from tests.support.opened import write_image

pytestmark = pytest.mark.filterwarnings("error:gpufeed. The ", "error:gpufeed. the ")

RNG = np.random.default_rng(0)
IMAGE = RNG.integers(0, 256, (24, 32, 3), np.uint8)
FLIP = [T.RandomHorizontalFlip(1)]


def batch(sample, steps=FLIP, cache=False, **options):
    return next(iter(DataLoader(Pipeline([sample] * 2, steps, **options), 2, device="cpu", cache=cache)))


@pytest.mark.parametrize(
    "target",
    [
        *map(torch.rand, [(3, 48, 64), (17, 6, 8), (1, 6, 8), (12, 16), (7, 7, 30), (4, 3, 24, 32), (17, 3), (5, 6)]),
        np.zeros((12, 16), np.int64),
        [torch.rand(6, 8), torch.rand(3, 4)],
        [[1.5, 2.5], [3.5, 4.5]],
        {"coarse": {"heat": torch.rand(2, 6, 8)}},
    ],
    ids=lambda target: str(getattr(target, "shape", type(target).__name__)),
)
def test_a_spatial_target_of_another_size_is_refused_unless_it_is_stated_to_be_a_value(target):
    with pytest.raises(ConfigError, match=r"cannot follow.*`fields=\{1: 'value'\}`"):
        batch((IMAGE, target))
    expected = torch.utils.data.default_collate([target] * 2)
    torch.testing.assert_close(batch((IMAGE, target), fields={1: "value"})[1], expected)
    torch.testing.assert_close(batch((IMAGE, target), [T.ColorJitter(0.2)])[1], expected)


@pytest.mark.parametrize(
    "step", [T.RandAugment(), T.TrivialAugmentWide(), T.RandomApply([T.Resize(8)], 0.001)], ids=str
)
def test_geometry_counts_wherever_it_is(step):
    with pytest.raises(ConfigError, match="cannot follow"):
        Pipeline([(IMAGE, torch.rand(6, 8))], [step])


def test_boxes_are_noticed_though_the_first_sample_has_none():
    with pytest.raises(ConfigError, match="cannot follow"):
        Pipeline([(IMAGE, []), (IMAGE, [[1, 2, 3, 4]])], FLIP)


@pytest.mark.parametrize(
    "target",
    [
        torch.tensor([0.1, 0.2, 0.3, 0.4]),
        np.array([3, 4, 20, 18]),
        [5.0, 7.0],
        {"x": 3, "y": 4},
        collections.namedtuple("Box", "xmin ymin")(0, 1),
        torch.rand(12, 300),
    ],
    ids=lambda target: type(target).__name__,
)
def test_what_may_be_coordinates_gets_a_warning_beside_a_geometric_step(target):
    with pytest.warns(UserWarning, match=r"may hold coordinates.*`fields=\{1: 'value'\}`"):
        Pipeline([(IMAGE, target)], FLIP)
    Pipeline([(IMAGE, target)], FLIP, fields={1: "value"})
    Pipeline([(IMAGE, target)], [T.Normalize(0.5, 0.5)])


def test_coordinates_may_be_keys_of_their_own():
    sample = {"image": IMAGE, "nose_x": 3, "nose_y": 4, "id": 7}
    with pytest.warns(UserWarning, match="'nose_y'.* may hold coordinates"):
        Pipeline([sample], FLIP)
    Pipeline([sample], FLIP, fields={"nose_y": "value"})


@pytest.mark.parametrize(
    "label", [3, 0.5, "cat", torch.tensor([0.0, 1, 1, 0]), np.array([101, 7592, 102]), {"y": 1}], ids=str
)
def test_plain_labels_get_no_warning(label):
    Pipeline([(IMAGE, label)], FLIP)


@pytest.mark.parametrize(
    ("shape", "make", "channels"),
    [
        ((20, 48, 48), np.asarray, 20),
        ((48, 48, 20), torch.as_tensor, 20),
        ((16, 16, 200), np.asarray, 200),
        ((13, 20, 30), torch.as_tensor, 13),
    ],
)
def test_a_plain_layout_needs_no_word(shape, make, channels):
    assert batch(make(np.zeros(shape, np.float32)))[0].shape[1] == channels


def test_a_layout_in_doubt_is_settled_by_another_part_or_stated():
    scan, mask = RNG.random((20, 24, 32), np.float32), np.zeros((24, 32), np.int64)
    assert torch.equal(batch((scan, mask))[0][0], torch.from_numpy(scan).flip(-1))
    with pytest.warns(UserWarning, match=r"\(20, 24, 32\), is taken to have its channels last"):
        Pipeline([scan], FLIP)
    for layout, shape in ("NCHW", (20, 24, 32)), ("NHWC", (32, 20, 24)):
        assert batch(scan, fields={0: {"layout": layout}})[0].shape[1:] == shape


@pytest.mark.parametrize("cache", [False, True])
def test_each_stated_kind_is_treated_as_in_arrays(cache):
    plane, deep = IMAGE[:, :, 0], RNG.integers(-500, 3000, (2, 24, 32), np.int16)
    sample = {"mask": plane % 3 * np.float32(2), "noisy": plane, "clean": plane, "depth": deep}
    kinds = {"mask": "mask", "noisy": "image", "clean": "image", "depth": "map"}
    ours = batch(sample, [*FLIP, T.Normalize(0.5, 0.25)], cache, fields=kinds)
    arrays = {name: {"data": np.stack([sample[name]] * 2), "kind": kind} for name, kind in kinds.items()}
    theirs = Pipeline(sources.Arrays(arrays), [*FLIP, T.Normalize(0.5, 0.25)], output={"dict": True})[0]
    for name in kinds:
        torch.testing.assert_close(ours[name][0], theirs[name], check_dtype=name != "mask")
    assert ours["depth"][0].tolist() == deep[..., ::-1].tolist()


@pytest.mark.parametrize(
    ("target", "kind"),
    [
        (Image.fromarray(IMAGE[:, :, 0]), "mask"),
        (IMAGE // 128 * 255, "image"),
        ((IMAGE[:, :, 0] % 5).astype(np.float32), "map"),
    ],
    ids=["grey photo", "colour mask", "float indices"],
)
def test_a_kind_that_the_values_speak_against_gets_a_warning(target, kind):
    with pytest.warns(UserWarning, match=f"taken to be of the kind {kind}, but"):
        Pipeline([(IMAGE, target)], FLIP)
    Pipeline([(IMAGE, target)], FLIP, fields={1: kind})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({1: "map"}, "has not the size"),
        ({2: "mask"}, "cannot be of the kind mask"),
        ({"label": "value"}, "no part 'label'. Count"),
        ({0: "picture"}, "Give its `kind`"),
        ({0: {"layout": "CWH"}}, "NCHW or NHWC"),
        (["image"], "Give a dict"),
    ],
)
def test_wrong_fields_are_named(fields, words):
    with pytest.raises(ConfigError, match=words):
        Pipeline([(IMAGE, torch.rand(6, 8), 1)], fields=fields)


def test_planes_of_whole_numbers_are_sent_to_the_kind_map():
    sample = IMAGE, np.ones((5, 24, 32), np.int64)
    with pytest.raises(DataError, match=r"A sample of list: .*kind map"):
        batch(sample)
    assert batch(sample, fields={1: "map"})[1].shape == (2, 5, 24, 32)


def test_sources_warn_of_values_that_would_stay_behind(tmp_path):
    image, target = {"data": IMAGE[None], "kind": "image"}, np.zeros((1, 24, 32))
    with pytest.warns(UserWarning, match="'target' may hold pixels"):
        Pipeline(sources.Arrays({"image": image, "target": target}), FLIP)
    Pipeline(sources.Arrays({"image": image, "target": {"data": target, "kind": "value"}}), FLIP)
    write_image(tmp_path / "a.png")
    table = sources.ImageTable(pd.DataFrame({"file": ["a.png"], "x": 0.5, "y": 0.5}), tmp_path, target=["x", "y"])
    with pytest.warns(UserWarning, match="suggest coordinates"):
        Pipeline(table, FLIP)
    Pipeline(table)


def test_a_dataset_whose_classes_are_shifted_is_refused():
    def dataset(*classes):
        return type("Photos", (list,), {"classes": classes})([(IMAGE, 0)])

    train = Pipeline(dataset("ant", "bee", "cat"))
    Pipeline(dataset("ant", "bee"), fit_on=train)
    with pytest.raises(ConfigError, match="'cat' has the label 1 here, but 2"):
        Pipeline(dataset("ant", "cat"), fit_on=train)
