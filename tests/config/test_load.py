"""`gpufeed.load`: splits, overrides, keywords and balanced sampling."""

import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from torchvision import transforms

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed import transforms as T
from gpufeed.tools.cli.common import overrides
from tests.support.commands import write, write_pipeline
from tests.support.pipelines import assert_same, write_folder

PHOTOS = {"type": "image_folder", "root": "photos"}
STEPS = [{"resize": [16, 16]}, "random_horizontal_flip"]


@pytest.fixture
def tables(tmp_path):
    """Three files whose `x` differs in scale, of which only `train` has every class."""
    rng = np.random.default_rng(0)
    for scale, (name, classes) in enumerate(
        {"train": "a" * 90 + "b" * 9 + "c", "val": "bc" * 5, "other": "c" * 7}.items()
    ):
        frame = pd.DataFrame({"x": rng.normal(5 * scale, 1 + scale, len(classes)), "y": list(classes)})
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    return write_pipeline(
        tmp_path,
        {"type": "table", "path": "train.csv", "target": "y"},
        transforms=["standardize"],
        loader={"batch_size": 200, "shuffle": True, "sampler": "balanced", "seed": 0},
        splits={"train": {}, "val": {"source": {"path": "val.csv"}}},
    )


def test_a_version_1_file_keeps_its_meaning(folder, request):
    path = shutil.copy(request.config.rootpath / "tests/fixtures/pipeline_v1.yaml", folder)
    train = gpufeed.load(path)
    normalize = T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    steps = T.RandomResizedCrop(24, (0.5, 1)), T.RandomHorizontalFlip(), T.RandomApply([T.GaussianBlur(3)], 0.25)
    assert train.dataset.transforms == (*steps, normalize)
    assert (len(train), train.seed, train.memory_budget, train.on_error) == (4, 7, 2**30, "skip")
    (batch,) = gpufeed.load(path, split="val")
    assert batch["index"].tolist() == [0, 4, 8, 9, 16, 21]
    assert (batch["image"].shape[1:], batch["image"].dtype) == ((3, 24, 24), torch.float16)
    assert [len(batch["image"][0]) for batch in gpufeed.load(path, split="test")] == [1] * 6


def test_a_file_gives_the_batches_of_the_same_pipeline_in_python(folder, monkeypatch):
    path = write_pipeline(folder, PHOTOS, transforms=STEPS, loader={"batch_size": 5, "shuffle": True, "seed": 3})
    monkeypatch.chdir(folder / "photos")
    pipeline = Pipeline(sources.ImageFolder(folder / "photos"), [T.Resize((16, 16)), T.RandomHorizontalFlip()])
    assert_same(gpufeed.load(path), gpufeed.DataLoader(pipeline, 5, shuffle=True, seed=3))


@pytest.mark.parametrize("container", [transforms.Compose, list])
def test_an_override_may_give_another_librarys_steps(folder, container):
    path = write_pipeline(folder, PHOTOS, loader={"batch_size": 5, "seed": 3}, splits={"val": {"fraction": 0.5}})
    theirs = container([transforms.Resize((16, 16)), transforms.RandomHorizontalFlip(), transforms.ToTensor()])
    for split in "train", "val":
        assert_same(gpufeed.load(path, split, {"transforms": theirs}), gpufeed.load(path, split, {"transforms": STEPS}))


def test_other_splits_inherit_all_but_the_training_order(folder):
    loader = {"batch_size": 5, "shuffle": True, "drop_last": True, "sampler": "balanced"}
    splits = {"val": {"transforms": STEPS[:1], "output": {"fields": ["index"]}}}
    path = write_pipeline(folder, PHOTOS, transforms=STEPS, loader=loader, output={"dict": True}, splits=splits)
    assert [batch["index"].tolist() for batch in gpufeed.load(path, "val")] == [
        list(range(22))[start : start + 5] for start in range(0, 22, 5)
    ]
    assert len(gpufeed.load(path)) == 4


def test_a_split_must_not_inherit_random_steps(folder):
    path = write_pipeline(folder, PHOTOS, transforms=STEPS, splits={"train": {}, "val": {"fraction": 0.2}})
    with pytest.raises(gpufeed.ConfigError, match=r"yaml:\d+: the split 'val' would inherit random_horizontal_flip"):
        gpufeed.load(path, "val")
    assert gpufeed.load(path, "val", {"transforms": [T.Resize(8)]}).dataset.transforms == (T.Resize(8),)


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        ({"val": {"fraction": 0.2, "source": {"root": "x"}}}, "Remove it, or the `source`"),
        ({"train": {"fraction": 0.8}}, "`train` takes no `fraction`"),
        ({"val": {"fraction": 0.5}, "test": {"fraction": 0.5}}, "add up to 1"),
        ({"val": {"fraction": 0}}, "greater than 0"),
        ({"val": {"root": "x"}}, "splits.val: unknown key 'root'"),
        ({"Train": {}, "val": {}}, "Call it `train`"),
        ({"valid": {}}, "there is no split 'val'. Did you mean 'valid'?"),
        (["val"], "`splits` cannot be"),
    ],
)
def test_wrong_splits_are_refused(folder, splits, expected):
    with pytest.raises(gpufeed.ConfigError) as caught:
        gpufeed.load(write_pipeline(folder, PHOTOS, splits=splits), "val")
    assert expected in str(caught.value)


@pytest.mark.parametrize(("name", "labels"), [("val", [1, 2] * 5), ("other", [2] * 7)])
def test_val_is_fitted_on_train_also_when_its_file_is_overridden(tables, monkeypatch, name, labels):
    monkeypatch.chdir(tables.parent)
    ((features, target),) = gpufeed.load(tables, "val", {"source.path": "other.csv"} if name == "other" else None)
    train, val = (pd.read_csv(f"{file}.csv").x for file in ("train", name))
    np.testing.assert_allclose(features[:, 0].cpu(), (val - train.mean()) / train.std(ddof=0), rtol=1e-5)
    assert target.tolist() == labels


def test_an_override_reaches_train_where_the_splits_share_the_setting(folder, monkeypatch):
    splits = {"train": {"source": {"root": "nowhere"}}, "val": {"fraction": 0.25}}
    path = write_pipeline(folder / "elsewhere", {"type": "image_folder"}, splits=splits)
    monkeypatch.chdir(folder)
    for given in ({"source.root": "photos"}, {"source": {"root": folder / "photos"}}):
        assert [len(gpufeed.load(path, split, given).dataset) for split in splits] == [16, 6]
    assert len(gpufeed.load(path, "val", {"source.root": "photos", "splits.val.fraction": 0.5}).dataset) == 11


def test_a_split_that_is_not_loaded_needs_neither_its_files_nor_its_variables(folder):
    path = write_pipeline(folder, PHOTOS, splits={"val": {"source": {"root": "${GPUFEED_UNSET}"}}})
    assert len(gpufeed.load(path).dataset) == 22


def test_another_file_for_an_array_keeps_its_kind(tmp_path):
    for name in ("a", "b"):
        np.save(tmp_path / f"{name}.npy", np.full((2, 8, 8), 255, np.uint8))
    source = {"type": "arrays", "fields": {"x": {"path": "a.npy", "kind": "image"}}}
    path = write_pipeline(tmp_path, source, splits={"val": {"source": {"fields": {"x": "b.npy"}}}})
    for loader in (gpufeed.load(path, "val"), gpufeed.load(path, overrides={"source.fields.x": tmp_path / "b.npy"})):
        assert loader.dataset.source.fields["x"]["path"] == tmp_path / "b.npy"
        assert torch.equal(loader.dataset[0][0], torch.ones(1, 8, 8))


def test_another_type_inherits_only_the_settings_that_it_has(folder):
    write(folder / "list.csv", "file,kind\nclass0/000.jpg,class0\n")
    source = {"type": "image_table", "path": "list.csv", "root": "photos", "target": "kind", "mode": "gray"}
    splits = {"train": {"source": {"type": "image_folder"}}, "val": {}}
    path = write_pipeline(folder, source, splits=splits)
    assert gpufeed.load(path).dataset.source == sources.ImageFolder(folder / "photos", mode="gray")
    assert len(gpufeed.load(path, "val").dataset) == 1


@pytest.mark.parametrize(
    ("setting", "steps"),
    [
        ("transforms.0.resize.size=8", [T.Resize(8), T.RandomHorizontalFlip()]),
        ("transforms[0].size=[8, 9]", [T.Resize((8, 9)), T.RandomHorizontalFlip()]),
        ("transforms.0.antialias=no", [T.Resize((16, 16), antialias=False), T.RandomHorizontalFlip()]),
        ("transforms.-1.p=1e-1", [T.Resize((16, 16)), T.RandomHorizontalFlip(0.1)]),
        ("transforms.1={center_crop: 4}", [T.Resize((16, 16)), T.CenterCrop(4)]),
        ("transforms=[]", []),
    ],
)
def test_an_override_reaches_into_the_steps(folder, setting, steps):
    path = write_pipeline(folder, PHOTOS, transforms=STEPS)
    assert list(gpufeed.load(path, overrides=overrides([setting])).dataset.transforms) == steps


@pytest.mark.parametrize("name", ["[raw]", "a: b #c", "2024", "{x}", "a=b"])
def test_a_path_on_the_command_line_needs_no_yaml_quotes(tmp_path, monkeypatch, name):
    if ":" in name and tmp_path.drive:
        pytest.skip("Windows has no colon in names")
    write_folder(tmp_path / name, 3)
    monkeypatch.chdir(tmp_path)
    assert len(gpufeed.load(write_pipeline(tmp_path, PHOTOS), overrides=overrides([f"source.root={name}"]))) == 3


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("source.rot=x", "--set source.rot: image_folder: unknown key 'rot'. Did you mean 'root'?"),
        ("sorce.root=x", "--set sorce.root: pipeline: unknown key 'sorce'. Did you mean 'source'?"),
        ("source.root=nowhere", "--set source.root: `root`:"),
        ("source.root.deep=x", "which has no 'deep'"),
        ("transforms.2.size=8", "a list of 2, with no item '2'"),
        ("transforms.0.center_crop.size=8", "that step is resize"),
        ("loader.batch_size=0", "--set loader.batch_size: loader: `batch_size` cannot be 0"),
        ("source..root=x", "names no setting"),
        ("source.root", "there is no value"),
    ],
)
def test_a_wrong_override_is_named(folder, setting, expected):
    with pytest.raises(gpufeed.ConfigError) as caught:
        gpufeed.load(write_pipeline(folder, PHOTOS, transforms=STEPS), overrides=overrides([setting]))
    assert expected in str(caught.value)


@pytest.mark.parametrize(
    ("old", "new", "kind", "expected"),
    [
        ("photos", "fotos", gpufeed.ConfigError, r"p.yaml:4: `root`: .*fotos does not exist. Did you mean 'photos'"),
        ("photos", "empty", gpufeed.DataError, r"p.yaml:4: .*empty holds no images"),
        ("[0.5]", "[0.5, 0.5]", gpufeed.ConfigError, r"p.yaml:9: normalize: `mean` has 2 values"),
        ("resize: 8", "standardize", gpufeed.ConfigError, r"p.yaml:6: standardize needs a table's features"),
        ("label]", "lable]", gpufeed.ConfigError, r"p.yaml:10: .*Did you mean 'label'"),
        ("cpu", "gpu0", gpufeed.ConfigError, r"p.yaml:12: `device` cannot be 'gpu0'"),
        ("device: cpu", "persistent_workers: true", gpufeed.ConfigError, r"p.yaml:12: persistent_workers"),
        ("device: cpu", "timeout: 5", gpufeed.ConfigError, r"p.yaml:12: `timeout` needs"),
    ],
)
def test_an_error_on_opening_has_the_settings_line(folder, old, new, kind, expected):
    text = """
    version: 1
    source:
      type: image_folder
      root: photos
    transforms:
      - resize: 8
      - normalize:
          std: 0.5
          mean: [0.5]
    output: {fields: [image, label]}
    loader:
      device: cpu
    """
    (folder / "empty").mkdir()
    with pytest.raises(kind, match=expected):
        gpufeed.load(write(folder / "p.yaml", text.replace(old, new)))


def test_keywords_win_over_the_file_and_what_they_exclude(folder):
    loader = {"batch_size": 4, "shuffle": True, "drop_last": True, "num_workers": 2, "persistent_workers": True}
    path = write_pipeline(folder, PHOTOS, loader=loader, output={"fields": ["index"]})

    def order(**keywords):
        return [batch[0].tolist() for batch in gpufeed.load(path, **keywords)]

    assert order(batch_size=11, shuffle=False, num_workers=0) == [list(range(11)), list(range(11, 22))]
    assert order(sampler=[5, 4, 3, 2, 1]) == [[5, 4, 3, 2]]
    assert order(batch_sampler=[[1], [2, 3]]) == [[1], [2, 3]]
    with pytest.raises(gpufeed.ConfigError, match="Did you mean 'batch_size'"):
        gpufeed.load(path, batchsize=2)
    with pytest.raises(gpufeed.ConfigError, match=r"^`device` cannot be"):
        gpufeed.load(path, overrides={"loader.device": "cpu"}, device="gpu0")


def test_balanced_sampling_draws_as_torchs_weighted_sampler_does(tables):
    torch.manual_seed(0)
    ((_, target),) = gpufeed.load(tables, seed=None)
    labels = torch.tensor([0] * 90 + [1] * 9 + [2])
    sampler = torch.utils.data.WeightedRandomSampler(1 / labels.bincount()[labels].double(), 100)
    torch.manual_seed(0)
    assert torch.equal(target.cpu(), next(iter(torch.utils.data.DataLoader(labels, 200, sampler=sampler))))


def test_balanced_sampling_evens_out_the_classes_of_a_fraction(folder):
    for path in sorted((folder / "photos/class0").iterdir())[2:]:
        path.unlink()
    path = write_pipeline(folder, PHOTOS, output={"fields": ["label"]}, splits={"val": {"fraction": 0.3}})
    loader = pickle.loads(pickle.dumps(gpufeed.load(path, sampler="balanced", batch_size=50, seed=0)))
    counts = torch.cat([labels for _ in range(100) for (labels,) in loader]).bincount()
    assert (counts / counts.sum()).tolist() == pytest.approx([1 / 3] * 3, abs=0.05)


def test_balanced_sampling_needs_classes(tables):
    with pytest.raises(gpufeed.ConfigError, match=r"yaml:\d+: `sampler: balanced` needs one class for each sample"):
        gpufeed.load(tables, overrides={"source.target": "x", "source.categorical": ["y"]})


@pytest.mark.parametrize("written", ["[c, d]", "c", "{c: one_hot}"])
def test_a_mapping_replaces_what_is_not_one(tmp_path, written):
    (tmp_path / "t.csv").write_text("c,d\nu,w\nv,w\n")
    (tmp_path / "p.yaml").write_text(f"version: 1\nsource: {{type: table, path: t.csv, categorical: {written}}}\n")
    loader = gpufeed.load(tmp_path / "p.yaml", overrides=overrides(["source.categorical={c: codes, d: codes}"]))
    assert loader.dataset[1][0].tolist() == [1, 0]
