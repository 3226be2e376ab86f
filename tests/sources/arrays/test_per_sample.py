import os
import pickle

import h5py
import numpy as np
import pytest
import tifffile
import torch

import gpufeed
from gpufeed import ConfigError, DataError, DataLoader, GpufeedError, Pipeline
from gpufeed import transforms as T
from gpufeed.base.units import size_text
from gpufeed.io.array_files import ArrayDecoding
from gpufeed.sources import Arrays, ImageFolder
from tests.support.array_files import WRITERS, assert_fields, delivered, numbers, write_samples
from tests.support.commands import write_pipeline
from tests.support.opened import damaged

pytestmark = pytest.mark.filterwarnings("error:gpufeed", "ignore:gpufeed. skipped", "ignore:gpufeed. 1 of 9")


def maps(path, **settings):
    return {"path": path, "kind": "map", **settings}


@pytest.mark.parametrize("form", WRITERS)
def test_each_kind_of_file_gives_what_was_written(tmp_path, form):
    x, mask, vector = numbers((6, 5, 12, 14)) * 1e3, numbers((6, 12, 14), "int16") - 99, numbers((6, 2, 3), "float64")
    fields = {
        "x": maps(write_samples(tmp_path / "x", x, form)),
        "mask": {"path": write_samples(tmp_path / "mask", mask, form), "kind": "mask"},
        "vector": write_samples(tmp_path / "vector", vector, form),
    }
    pipeline = pickle.loads(pickle.dumps(Pipeline(Arrays(fields))))
    assert_fields(delivered(pipeline), [x, mask.astype(np.int64), vector])
    assert_fields(pipeline[4], [x[4], mask[4].astype(np.int64), vector[4]])


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(
    ("kind", "dtype", "shape"),
    [
        *[("image", "uint8", (20, 24, 3)), ("image", "uint8", (20, 24)), ("image", "uint16", (3, 20, 24))],
        *[("map", "float32", (20, 24, 7)), ("map", "float16", (20, 24)), ("map", "uint8", (2, 20, 24))],
        *[("mask", "uint8", (20, 24)), ("mask", "bool", (20, 24)), ("mask", "int64", (2, 20, 24))],
        *[("mask", "float64", (20, 24)), ("map", "float64", (2, 20, 24))],
    ],
)
def test_files_give_the_batches_of_their_stack(tmp_path, kind, dtype, shape, cache):
    stack = numbers((7, *shape), dtype)
    stack = stack + 2**40 if dtype == "int64" else stack
    steps = [T.Resize((15, 21)), T.RandomCrop(12, padding=2), T.RandomHorizontalFlip()]
    steps[0] = T.Resize((15, 21), interpolation="nearest") if cache else steps[0]
    settings = {"kind": kind} | ({} if kind == "image" else {"fill": 7})
    pipelines = [
        Pipeline(Arrays({"x": {"path": at, **settings}}), steps) for at in (write_samples(tmp_path, stack), stack)
    ]
    ours, theirs = (DataLoader(one, 3, shuffle=True, seed=1, device="cpu", cache=cache) for one in pipelines)
    for _ in range(2):
        assert_fields(delivered(ours), delivered(theirs))
        for file in tmp_path.glob("*.npy") if cache else ():
            file.unlink()


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(2, 200, 190), (200, 190, 2), (200, 190), (3, 20, 20)])
def test_a_crop_that_is_read_alone_is_that_of_the_whole_array(tmp_path, shape, channels_last):
    stack = numbers((5, *shape))
    flips = [T.RandomHorizontalFlip(), T.RandomVerticalFlip()]
    for steps in [T.RandomCrop((12, 9)), *flips], [*flips, T.RandomResizedCrop(8, scale=(0.05, 0.3))], flips:
        sources = (Arrays({"x": maps(at)}) for at in (write_samples(tmp_path, stack), stack))
        assert_fields(*(delivered(Pipeline(one, steps, output={"channels_last": channels_last})) for one in sources))
    os.truncate(tmp_path / "002.npy", stack[0].nbytes)
    with pytest.raises(DataError, match=r"002\.npy: the file is cut short"):
        delivered(Arrays({"x": maps(tmp_path)}), [T.CenterCrop(4)])


@pytest.mark.parametrize("cache", [True, "disk"])
def test_every_kind_of_field_is_cached_and_a_changed_file_is_read_again(tmp_path, monkeypatch, cache):
    stacks = {
        "map": numbers((6, 5, 12, 14)),
        "mask": numbers((6, 12, 14), "int64") + 2**40,
        "value": numbers((6, 3), "float64"),
    }
    fields = {kind: {"path": write_samples(tmp_path / kind, stack), "kind": kind} for kind, stack in stacks.items()}
    with h5py.File(tmp_path / "d.h5", "w") as file:
        for key, sign in ("a", 1), ("b", -1):
            stacks[key] = sign * stacks["map"]
            file.create_dataset(key, data=stacks[key], chunks=(1, 5, 12, 14))
            fields[key] = maps(tmp_path / "d.h5")
    monkeypatch.setattr("gpufeed.sources.arrays.stacked.SMALL_BYTES", 0)
    loader = DataLoader(Pipeline(Arrays(fields)), 4, device="cpu", cache=cache)
    assert_fields(delivered(loader), stacks.values())
    assert f"about {size_text(sum(stack.nbytes for stack in stacks.values()))}" in str(loader.explain())
    reads = []
    for name in "read_lines", "read_whole":

        def noted(self, files, row, *more, read=getattr(ArrayDecoding, name)):  # noqa: B008
            reads.append(files.name(row))
            return read(self, files, row, *more)

        monkeypatch.setattr(ArrayDecoding, name, noted)
    if cache == "disk":
        loader.close()
        stacks["value"][2] = 7
        np.save(tmp_path / "value/002.npy", stacks["value"][2])
        loader = DataLoader(Pipeline(Arrays(fields)), 4, device="cpu", cache=cache)
    for batch in loader:
        for tensor in batch:
            tensor.zero_()
    assert_fields(delivered(loader), stacks.values())
    assert reads == [str(tmp_path / "value/002.npy")] * (cache == "disk")


def test_values_alone_stream_and_never_ask_for_dali(tmp_path):
    x = numbers((9, 4), "complex64")
    pipeline = Pipeline(Arrays({"x": write_samples(tmp_path, x)}), output={"fields": ["x", "path"]})
    plan = DataLoader(pipeline, 4, device="cpu").explain()
    assert plan.engine == "torch"
    assert pipeline[3][1] == str(tmp_path / "003.npy")
    assert_fields(pipeline[3][:1], [x[3]])
    with pytest.raises(ConfigError, match="decodes image files, and this data has none"):
        DataLoader(pipeline, device="cpu", engine="dali").explain()


def test_pipelines_of_files_can_be_joined(tmp_path):
    x = numbers((8, 8, 9))
    folders = [write_samples(tmp_path / name, part) for name, part in zip("ab", np.split(x, 2), strict=True)]
    joined = torch.utils.data.ConcatDataset([Pipeline(Arrays({"x": maps(one), "y": one})) for one in folders])
    assert_fields(delivered(DataLoader(joined, 3, device="cpu", cache=True)), [x, x])


def test_one_archive_holds_all_fields_of_a_sample_and_its_label_stratifies(tmp_path):
    x, labels = numbers((20, 2, 8, 8)), np.arange(20) % 2
    for row in range(20):
        np.savez(tmp_path / f"{row:02}.npz", inputs=x[row], label=labels[row], year=2000 + row // 5)
    fields = {"x": maps(".", key="inputs"), "label": ".", "year": "."}
    splits = {"train": {}, "val": {"fraction": 0.2}, "test": {"where": {"year": 2003}}}
    file = write_pipeline(tmp_path, {"type": "arrays", "fields": fields}, splits=splits)
    assert_fields(delivered(gpufeed.load(file, "test", device="cpu")), [x[15:], labels[15:], np.full(5, 2003)])
    val = gpufeed.load(file, "val", device="cpu").dataset
    assert (val.classes, set(val.labels.tolist())) == ([0, 1], {0, 1})


@pytest.mark.parametrize(
    ("first", "second", "patterns"),
    [
        ("a/{}", "b/{}", ("a", "b")),
        ("a/deep/{}", "b/{}", ("a", "b/*.npz")),
        ("{}_x", "{}_y", ("*_x.npy", "*_y.*")),
        ("day/in{}", "day/truth_{}", ("**/in*", "**/truth_*.npz")),
        ("{}/x", "{}/y", ("*/x.npy", "*/y.npz")),
    ],
)
def test_partners_are_found_by_stem_or_by_what_the_wildcards_stand_for(tmp_path, first, second, patterns):
    for number in range(12):
        for name, save, value in (first, np.save, number), (second, np.savez, -number):
            (path := tmp_path / name.format(number)).parent.mkdir(parents=True, exist_ok=True)
            save(path, [value])
    (tmp_path / "a").mkdir(exist_ok=True)
    for clutter in "._3.npy", "notes.txt":
        (tmp_path / "a" / clutter).write_text("no array")
    expected = np.arange(12)[:, None]  # 2 comes before 10
    assert_fields(delivered(Arrays({"a": tmp_path / patterns[0], "b": tmp_path / patterns[1]})), [expected, -expected])


def test_an_array_beside_unpadded_numbers_is_warned_of(tmp_path):
    write_samples(tmp_path, numbers((11, 2)), name="{}")
    with pytest.warns(UserWarning, match="2 before 10"):
        Pipeline(Arrays({"x": tmp_path, "y": np.zeros(11)}))
    with pytest.raises(DataError, match="'y' has 12 samples, but 'x' has 9"):
        Pipeline(Arrays({"x": tmp_path / "[1-9].npy", "y": np.zeros(12)}))


FAULTS = {
    "shape": (
        lambda path: np.save(path, np.zeros((2, 8, 9), "f4")),
        r"000\.npy: its shape is \(2, 8, 9\).*\(2, 8, 8\)",
    ),
    "channels": (lambda path: np.save(path, np.zeros((8, 2, 8), "f4")), r"000\.npy: its shape is \(8, 2, 8\)"),
    "dtype": (lambda path: np.save(path, np.zeros((2, 8, 8), "i4")), r"000\.npy: it holds int32"),
    "cut": (lambda path: os.truncate(path, 300), r"000\.npy: the file is cut short"),
    "empty": (lambda path: os.truncate(path, 0), r"000\.npy: the file is empty"),
    "pickle": (lambda path: np.save(path, np.array([{}])), r"000\.npy.*pickles are never loaded"),
    "pointer": (lambda path: path.write_text("version https://git-lfs"), r"000\.npy.*git lfs pull"),
    "no partner": (os.remove, r"x.000\.npy has no partner in .*y\."),
}


@pytest.mark.parametrize("kind", ["map", "value"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_sample_is_named_and_on_error_covers_it(tmp_path, fault, kind):
    x, y, (spoil, message) = numbers((9, 8, 8)), numbers((9, 2, 8, 8), seed=1), FAULTS[fault]
    spoil(write_samples(tmp_path / "y", y) / "000.npy")
    source = Arrays({"x": maps(write_samples(tmp_path / "x", x)), "y": {"path": tmp_path / "y", "kind": kind}})
    with pytest.raises(DataError, match=message):
        delivered(source)
    loader = DataLoader(Pipeline(source), 4, device="cpu", on_error="skip", cache=True)
    for _ in range(2):
        assert_fields(delivered(loader), [x[1:], y[1:]])
    assert [sample.index for sample in loader.bad_samples] == [0]


def test_a_label_that_cannot_be_read_is_never_made_up(tmp_path):
    x, labels = numbers((9, 3, 8, 8), "uint8"), np.arange(9) % 3
    os.truncate(write_samples(tmp_path, labels) / "004.npy", 130)
    source = Arrays({"x": {"path": x, "kind": "image"}, "label": tmp_path})
    with pytest.raises(DataError, match=r"004\.npy"):
        delivered(source)
    assert delivered(source, on_error="skip")[1].tolist() == np.delete(labels, 4).tolist()


def test_a_missing_partner_is_said_at_once_on_either_side(tmp_path):
    for name, lost in ("x", "001.npy"), ("y", "005.npy"):
        os.remove(write_samples(tmp_path / name, numbers((8, 2))) / lost)
    with pytest.warns(UserWarning, match=r"2 of 8 samples lack a file. .*y.001\.npy has no partner in .*x\."):
        Pipeline(Arrays({"x": tmp_path / "x", "y": tmp_path / "y"}))
    write_samples(tmp_path / "z", numbers((8, 2)), name="target_{:03}")
    with pytest.raises(DataError, match=r"000\.npy has no partner in .*z, which has files such as target_000.*globs"):
        Pipeline(Arrays({"x": tmp_path / "x", "z": tmp_path / "z"}))


def test_folders_that_cannot_be_fields_are_refused(tmp_path):
    with pytest.raises(DataError, match=r"holds no \.npy"):
        Pipeline(Arrays({"x": tmp_path}))
    with pytest.raises(ConfigError, match=r"gives no \.npy"):
        Pipeline(Arrays({"x": tmp_path / "*.npy"}))
    write_samples(tmp_path, numbers((2, 8, 8)), "tiff")
    with pytest.raises(ConfigError, match=r"is one sample\. Give its folder"):
        Pipeline(Arrays({"x": tmp_path / "000.tif"}))
    with pytest.raises(ConfigError, match="Remove `key`"):
        Pipeline(Arrays({"x": {"path": tmp_path, "key": "a"}}))
    write_samples(tmp_path, numbers((2, 8, 8)))
    with pytest.raises(DataError, match=r"000\.npy and .*000\.tif have one stem"):
        Pipeline(Arrays({"x": tmp_path}))


@pytest.mark.parametrize("cache", [False, True])
def test_sizes_may_differ_if_the_source_says_so(tmp_path, cache):
    x = [numbers((2, 10 + 2 * (row % 3), 12), seed=row) for row in range(6)]
    fields = {"x": maps(write_samples(tmp_path, x))}
    with pytest.raises(DataError, match="`same_size` to false"):
        delivered(Arrays(fields), [T.CenterCrop(8)])
    expected = np.stack([one[:, len(one[0]) // 2 - 4 : len(one[0]) // 2 + 4, 2:10] for one in x])
    assert_fields(delivered(Arrays(fields, same_size=False), [T.CenterCrop(8)], cache=cache), [expected])


def test_windows_run_over_files_and_stay_within_the_last_split(tmp_path):
    frames, hours = numbers((20, 8, 9, 2)), numbers((20, 3))
    for name, stack in ("frames", frames), ("hours", hours):
        write_samples(tmp_path / name, stack, name="t{}")
    fields = {"x": maps("frames"), "hours": "hours", "y": maps("frames", take="after")}
    splits = {"train": {}, "val": {"fraction": 0.3, "last": True}}
    file = write_pipeline(tmp_path, {"type": "arrays", "fields": fields, "window": 3}, splits=splits)
    frames = frames.transpose(0, 3, 1, 2)
    for split, starts in ("train", range(11)), ("val", range(14, 17)):
        expected = [(frames[at : at + 3].reshape(6, 8, 9), hours[at : at + 3], frames[at + 3]) for at in starts]
        assert_fields(delivered(gpufeed.load(file, split, device="cpu")), map(np.stack, zip(*expected, strict=True)))


@pytest.mark.parametrize(
    "settings",
    [
        {"planarconfig": "separate"},
        {"planarconfig": "contig", "compression": "zlib", "predictor": True},
        {"planarconfig": "contig", "tile": (16, 16), "bigtiff": True, "byteorder": ">"},
    ],
)
def test_a_tiff_tells_where_its_bands_are_and_its_overviews_are_left_out(tmp_path, settings):
    x = numbers((3, 20, 20, 20), "uint16") * 200
    for row, bands in enumerate(x):
        stored = bands.transpose(1, 2, 0) if settings["planarconfig"] == "contig" else bands
        with tifffile.TiffWriter(
            tmp_path / f"{row}.tif", **{key: settings[key] for key in settings.keys() & {"bigtiff", "byteorder"}}
        ) as file:
            own = {key: settings[key] for key in settings.keys() - {"bigtiff", "byteorder"}}
            file.write(stored, photometric="minisblack", metadata=None, **own)
            file.write(stored[::2, ::2, ::2].copy(), photometric="minisblack", metadata=None, subfiletype=1, **own)
    assert_fields(delivered(Arrays({"x": maps(tmp_path)})), [x.astype(np.float32)])


def test_pages_that_were_written_one_by_one_are_bands(tmp_path):
    x = numbers((3, 9, 8))
    for band in x:
        tifffile.imwrite(tmp_path / "a.tif", band, append=True)
    assert_fields(delivered(Arrays({"x": maps(tmp_path)})), [x[None]])
    tifffile.imwrite(tmp_path / "a.tif", x[0, :5], append=True)
    with pytest.raises(DataError, match=r"a\.tif: its pages differ"):
        delivered(Arrays({"x": maps(tmp_path)}))


@pytest.mark.parametrize(
    ("dtype", "shape", "settings"),
    [
        ("float32", (20, 24), {}),
        ("int32", (20, 24), {}),
        ("int16", (20, 24), {}),
        ("float32", (20, 24, 3), {"photometric": "rgb"}),
        ("uint16", (20, 24, 9), {"photometric": "minisblack", "planarconfig": "contig"}),
        ("uint8", (5, 20, 24), {"photometric": "minisblack"}),
    ],
)
def test_the_advice_of_image_sources_on_such_tiffs_works(tmp_path, monkeypatch, dtype, shape, settings):
    monkeypatch.setattr("gpufeed.base.process.process.said", set())
    x = numbers((2, *shape), dtype)
    for row, folder in enumerate(("cloud", "clear")[::-1]):
        (tmp_path / folder).mkdir()
        tifffile.imwrite(tmp_path / folder / "0.tif", x[row], **settings)
    with pytest.raises((DataError, UserWarning), match="folder of TIFFs to the `arrays` source with `kind: map`"):
        Pipeline(ImageFolder(tmp_path))[0]
    expected = x.transpose(0, 3, 1, 2) if len(shape) == 3 and shape[0] == 20 else x
    assert_fields(delivered(Arrays({"x": maps(tmp_path)})), [expected.astype(np.float32)])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["npy", "compressed", "tiff"])
def test_damage_gives_a_result_or_our_error_and_a_cut_file_never_gives_other_values(tmp_path, form):
    x = numbers((3, 3, 8, 9))
    file = min(write_samples(tmp_path, x, form).iterdir())
    whole, pipeline, refused = file.read_bytes(), Pipeline(Arrays({"x": maps(tmp_path)})), 0
    for data in [*damaged(whole, 100), *(whole[:end] for end in range(0, len(whole), 37))]:
        file.write_bytes(data)
        try:
            (found,) = pipeline[0]
            assert not whole.startswith(data) or torch.equal(found, torch.from_numpy(x[0]))
        except GpufeedError as error:
            refused += file.name in str(error)
    assert refused > 40


def test_a_run_resumes_on_the_same_files_and_on_no_others(tmp_path):
    def loader(name):
        source = Arrays({"x": maps(write_samples(tmp_path / name, numbers((12, 8, 8)), name=name + "{:02}"))})
        return DataLoader(Pipeline(source, [T.RandomCrop(4)]), 4, shuffle=True, seed=3, device="cpu")

    first, second = loader("a"), loader("a")
    next(batches := iter(first))
    second.load_state_dict(state := first.state_dict())
    assert_fields(delivered(second), [torch.cat([x for (x,) in batches]).numpy()])
    with pytest.raises(GpufeedError):
        other = loader("b")
        other.load_state_dict(state)
        delivered(other)
