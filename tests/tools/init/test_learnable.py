"""What `gpufeed init` writes can be learnt from, and its summary owns up to all that it leaves out."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageFilter

import gpufeed
from tests.support import datasets as make
from tests.support.commands import run, write

pytestmark = pytest.mark.filterwarnings("ignore:gpufeed")


def ratings(names=("userId", "movieId", "rating", "timestamp"), count=600):
    """Each rating is the sum of its user's and its item's leaning."""
    rng = np.random.default_rng(0)
    users, items = rng.integers(1, 21, count), rng.integers(1, 81, count)
    stars = 1 + rng.integers(0, 3, 21)[users] + rng.integers(0, 3, 81)[items]
    return pd.DataFrame(dict(zip(names, [users, items, stars, rng.integers(9e8, 1.5e9, count)], strict=False)))


def source_for(*arguments):
    result = run("init", "data", *arguments)
    assert result.status == 0, result.out + result.err
    return gpufeed.load("pipeline.yaml").dataset.source


def test_a_model_learns_ratings_from_the_pipeline(data):
    ratings().to_csv(data / "ratings.csv", index=False)
    ratings(("userId", "movieId", "tag", "timestamp"), 30).to_csv(data / "tags.csv", index=False)
    assert source_for().drop == ("timestamp",)
    train, val = (gpufeed.load("pipeline.yaml", split, {"loader.batch_size": 600}) for split in ("train", "val"))

    def design(loader):
        ((categories, target),) = loader
        counts = train.dataset.category_counts
        columns = map(torch.nn.functional.one_hot, categories.T, counts.values())
        return torch.cat(list(columns), 1).double(), target.double()

    weights, (inputs, target) = torch.linalg.lstsq(*design(train), driver="gelsd").solution, design(val)
    assert (inputs @ weights - target).abs().median() < 0.01 < target.std()


@pytest.mark.parametrize(
    "names",
    [
        ("user_id", "item_id", "rating", "timestamp"),
        ("user", "item", "stars", "time"),
        ("User-ID", "ISBN", "Book-Rating"),
        ("reviewerID", "asin", "overall", "unixReviewTime"),
        ("userid", "movieid", "score", "created_at"),
        ("store", "item", "sales", "date"),
        ("user_id:token", "item_id:token", "rating:float", "timestamp:float"),
        ("listener", "album", "rating", "when"),
    ],
)
@pytest.mark.parametrize("as_text", [False, True])
def test_ids_become_embeddings_whatever_they_are_called(data, names, as_text):
    table = ratings(names)
    if as_text:
        table[list(names[:2])] = "B" + table[list(names[:2])].astype(str)
    table.assign(review_id=range(len(table))).to_parquet(data / "t.parquet")
    source = source_for()
    assert (source.target, dict(source.categorical)) == (names[2], dict.fromkeys(names[:2], "embedding"))
    assert set(source.drop) == {*names[3:], "review_id"}


@pytest.mark.parametrize("columns", [3, 4])
def test_ratings_without_a_header(data, columns):
    ratings().iloc[:, :columns].to_csv(data / "u.data", sep="\t", header=False, index=False)
    source = source_for()
    assert (source.target, source.target_type, list(source.categorical.values())) == ("2", "float", ["embedding"] * 2)


def test_ratings_keep_their_other_features_and_a_named_target(data):
    table = ratings().assign(category=["a", "b", None] * 200, price=np.arange(600) / 7)
    table.loc[3, "userId"] = None
    table.to_csv(data / "t.csv", index=False)
    source = source_for("--target", "rating")
    assert dict(source.categorical) == {"userId": "embedding", "movieId": "embedding", "category": "one_hot"}
    assert [tuple(field.shape) for field in gpufeed.load("pipeline.yaml").dataset[0]][:2] == [(3,), (2,)]


def measurements(**more):
    rng = np.random.default_rng(0)
    return pd.DataFrame({"a": rng.random(40), "duration_time": rng.integers(1, 900, 40), "sick": [0, 1] * 20, **more})


@pytest.mark.parametrize(
    "extra",
    [
        {"patient_id": np.arange(40) // 4},
        {"recorded_at": 1_700_000_000_000 + np.arange(40)},
        {"date": ["2024-01-01", "2024-01-02"] * 20},
        {"No": np.arange(40) + 1},
        {"kfold": np.arange(40) % 5},
    ],
    ids=str,
)
def test_bookkeeping_is_neither_the_target_nor_a_feature(data, extra):
    measurements(**extra).to_csv(data / "t.csv", index=False)
    source = source_for()
    assert (source.target, source.drop, source.categorical) == ("sick", tuple(extra), ())


def test_a_rating_among_many_features_is_one_of_them(data):
    table = measurements().assign(store_id=np.arange(40) // 4, rating=np.arange(40) % 5, closed=[0, 0, 1, 1] * 10)
    table.to_csv(data / "t.csv", index=False)
    source = source_for()
    assert (source.target, source.drop) == ("closed", ("store_id",))
    assert "`categorical: {store_id: embedding}`" in (data.parent / "pipeline.yaml").read_text()


def test_the_target_in_other_words_is_no_feature(data):
    measurements().rename(columns={"sick": "label"}).assign(label_name=["no", "ill"] * 20).to_parquet(
        data / "t.parquet"
    )
    assert source_for().drop == ("label_name",)


def test_a_bare_series_says_how_to_learn_from_it(data):
    pd.DataFrame({"value": np.arange(40) / 3, "timestamp": np.arange(40)}).to_csv(data / "t.csv", index=False)
    assert source_for().target == "value" and "`window`" in (data.parent / "pipeline.yaml").read_text()


def scene(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((48, 48), Image.Resampling.BICUBIC)


def fill(folder, names, change=lambda image: image, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    for number, name in enumerate(names):
        change(scene(seed + number)).save(folder / name)


NUMBERED = [f"{number:04}.png" for number in range(10)]
SCENES = [f"{name}.png" for name in ["baby", "bird", "butterfly", "head", "woman", "zebra", "pepper", "monarch"]]


def unrelated(*folders, names=NUMBERED):
    return lambda data: [fill(data / folder, names, seed=100 * at) for at, folder in enumerate(folders)]


def derived(change):
    return lambda data: (fill(data / "one", NUMBERED), fill(data / "two", NUMBERED, change))


PAIRS = {
    "smaller": derived(lambda image: image.resize((12, 12))),
    "blurred": derived(lambda image: image.filter(ImageFilter.GaussianBlur(2))),
    "darker and grey": derived(lambda image: image.convert("L").point(lambda level: level // 3)),
    "inverted": derived(lambda image: image.point(lambda level: 255 - level)),
    "by their folders": unrelated("input", "target"),
    "as x and y": unrelated("x", "y"),
    "as images and labels": unrelated("images", "labels"),
    "in splits": unrelated("train/LR", "train/HR", "val/LR", "val/HR"),
    "pix2pix": unrelated("trainA", "trainB"),
    "in scenes": unrelated(*(f"scene{at}/{side}" for at in range(5) for side in ("blur", "sharp"))),
    "of scenes": unrelated(*(f"{side}/scene{at}" for at in range(5) for side in ("noisy", "gt"))),
    "by their names": unrelated("one", "two", names=SCENES),
    "with a scale": lambda data: (
        fill(data / "DIV2K_train_HR", NUMBERED),
        fill(data / "DIV2K_train_LR_bicubic/X2", [name.replace(".", "x2.") for name in NUMBERED]),
    ),
    "a folder each": unrelated("s1", "s2", "s3", names=["noisy.png", "clean.png"]),
}
CLASSES = {
    "numbered alike": unrelated("cat", "dog"),
    "letters": unrelated(*"ABCDE"),
    "gestures": unrelated("down", "left", "right", "stop", "up"),
    "the same poses": lambda data: [
        fill(data / f"person{at}", NUMBERED, lambda image, at=at: image.point(lambda level: level // at))
        for at in range(1, 6)
    ],
    "other names": lambda data: (fill(data / "low", NUMBERED), fill(data / "high", SCENES)),
}


@pytest.mark.parametrize("layout", PAIRS)
def test_pairs_are_not_taken_for_classes(data, layout):
    PAIRS[layout](data)
    result = run("init", "data", "--json")
    if layout == "in scenes":
        assert result.status == 1 and "look like a pair" in result.err, result.out + result.err
        assert not (data.parent / "pipeline.yaml").exists()
        return
    assert (result.status, result.json.get("type")) == (0, "image_pairs"), result.out + result.err
    assert 2 * sum(result.json["samples"].values()) == len(list(data.rglob("*.png")))
    images, targets = next(iter(gpufeed.load("pipeline.yaml")))
    assert targets.shape[1:] == (3, 48, 48) and images.shape[-1] == (12 if layout == "smaller" else 48)


@pytest.mark.parametrize("layout", CLASSES)
def test_classes_may_name_their_files_alike(data, layout):
    CLASSES[layout](data)
    result = run("init", "data", "--json")
    assert (result.status, result.json.get("type")) == (0, "image_folder"), result.err
    assert ("image_pairs" in str(result.json["guessed"])) == (layout == "numbered alike")


def test_pairs_of_tiffs_become_two_fields(data):
    names = [name.replace("png", "tif") for name in NUMBERED]
    for split in "train", "val":
        fill(data / split / "GT", names)
        fill(data / split / "low", names, lambda image: image.point(lambda level: level // 2))
    assert run("init", "data", "--json").json["samples"] == {"train": 10, "val": 10}
    image, target = (field.permute(1, 2, 0).numpy() * 255 for field in gpufeed.load("pipeline.yaml").dataset[3])
    np.testing.assert_allclose([image, target], [np.array(scene(3)) // 2, scene(3)], atol=1e-3)


def outlines(data):
    content = json.loads((path := make.coco(data / "a.json", data / "images", 4)).read_text())
    content["annotations"][0]["segmentation"] = [[1, 1, 9, 1, 9, 9]]
    write(path, json.dumps(content))


def named_samples(data):
    for number in range(8):
        np.savez(data / f"{number}.npz", x=np.ones(3), y=np.ones(1), city=np.array("Ulm"))


def two_tables(data):
    measurements().to_csv(data / "t.csv", index=False)
    write(data / "wards.csv", "ward,beds\nnorth,12\n")


LEFT_OUT = {
    "another table": (two_tables, "wards.csv: another table. To use it instead, give it as DATA."),
    "rows without a target": (
        lambda data: measurements(sick=[0, 1, 1, None] * 10).to_csv(data / "t.csv", index=False),
        "10 of 40 rows",
    ),
    "an index": (lambda data: measurements().to_csv(data / "t.csv"), "Unnamed: 0"),
    "a title": (lambda data: write(data / "t.csv", "Survey\n\n" + measurements().to_csv(index=False)), "Survey"),
    "a readme": (lambda data: (make.classes(data, 4), write(data / "README.md", "Cats")), "README.md"),
    "notes among images": (lambda data: (make.classes(data, 4), write(data / "cat/a.log", "")), "image's extension"),
    "outlines": (outlines, "masks: true"),
    "text in samples": (named_samples, "city"),
    "what may be, if it does not run": (
        lambda data: (make.classes(data / "train", 4), make.classes(data / "val", 2, ["cat", "owl"])),
        "not known",
    ),
}


@pytest.mark.parametrize("layout", LEFT_OUT)
def test_the_summary_names_what_is_left_out(data, layout):
    fill, words = LEFT_OUT[layout]
    fill(data)
    before, _, left_out = run("init", "data").out.partition("Left out:")
    assert words in left_out and "nothing" not in left_out and "left out" not in before


def test_a_note_about_held_out_rows_names_their_split(data):
    measurements(weight=[1.5, None] * 20).to_csv(data / "t.csv", index=False)
    train, val = (note for note in run("init", "data", "--json").json["guessed"] if "missing values" in note)
    assert train.startswith("data") and val.startswith("in val, data")


def test_it_says_nothing_where_that_is_true(data):
    make.classes(data, 4)
    assert "Left out:\n  nothing\n" in run("init", "data").out


def test_a_folder_that_cannot_be_listed_is_named(web, data):
    make.classes(data / "train", 4)
    make.classes(data / "val", 4)
    web.fault = lambda method, path: 403 if "/val" in path else None
    result = run("init", f"{web.url}/data")
    assert result.status == 1 and "data/val" in result.err and "denied" in result.err


def test_rows_whose_list_of_labels_is_null_are_dropped(data):
    pd.DataFrame({"x": np.arange(40) / 7, "tags": ["a b", "b", "", None] * 10}).to_parquet(data / "t.parquet")
    result = run("init", data, "--json")
    assert (result.status, sum(result.json["samples"].values())) == (0, 30)
