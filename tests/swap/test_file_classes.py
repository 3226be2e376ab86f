"""Users' own classes that open an image, transform it and return it."""

import collections
import io
import os
import pathlib
import random
import re
import warnings

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils import data
from torchvision import datasets, transforms
from torchvision.datasets.folder import default_loader
from torchvision.io import ImageReadMode, read_image

import gpufeed
from gpufeed.swap import NotRecognised, recognise
from tests.support.swapping import assert_like_stock, assert_same, epoch, write_photos

pd = pytest.importorskip("pandas")
A = pytest.importorskip("albumentations")
cv2 = pytest.importorskip("cv2")
ToTensorV2 = pytest.importorskip("albumentations.pytorch").ToTensorV2

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

LEVEL = 1 / 255
SQUARE = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])


class Base(data.Dataset):
    def __init__(self, paths, transform=SQUARE):
        self.paths, self.transform, self.target_transform = paths, transform, None
        self.root = os.path.commonpath(paths)
        files = [os.path.relpath(path, self.root) for path in paths]
        self.frame = pd.DataFrame({"file": files, "kind": [file[0] for file in files], "age": range(len(files))})
        self.label_of, self.mode, self.seen = {"a": 0, "b": 1}, "train", []

    def __len__(self):
        return len(self.paths)


class Frame(Base):
    def __getitem__(self, idx):
        if torch.is_tensor(idx):
            idx = idx.tolist()
        row = self.frame.iloc[idx]
        image = Image.open(os.path.join(self.root, row["file"])).convert("RGB")
        label = self.label_of[row.kind]
        if self.transform is not None:
            image = self.transform(image)
        if self.target_transform:
            label = self.target_transform(label)
        return image, label


class DictResult(Base):
    def __getitem__(self, i):
        image = self.paths[i]
        name = pathlib.Path(image).stem
        image = Image.open(image)
        sample = {"image": self.transform(image), "id": name, "meta": {"age": self.frame.age[i], "index": i}}
        if self.mode != "test":
            sample["target"] = torch.tensor([float(part == "a") for part in image_parts(self.frame.file[i])])
        return sample


def image_parts(file):
    return [file[0], "a"]


class LabelFromName(Base):
    def __getitem__(self, i):
        path = self.paths[i]
        if f"{os.sep}a{os.sep}" in path:  # noqa: SIM108
            label = 0
        else:
            label = 1
        hot = torch.zeros(2)
        hot[label] = 1
        label += 1
        with Image.open(path) as image:
            image = image.convert("L").resize((24, 20))
        return transforms.functional.to_tensor(image), label, hot, path


class FromOpenFile(Base):
    def __getitem__(self, i):
        with open(self.paths[i], "rb") as file:
            image = Image.open(io.BytesIO(file.read()))
        if image.mode != "RGB":
            image = image.convert("RGB")
        return self.transform(ImageOps.exif_transpose(image)) if self.transform else image


class TwoImages(Base):
    def __getitem__(self, i):
        first, second = default_loader(self.paths[i]), default_loader(self.paths[(i + 3) % len(self.paths)])
        return [self.transform(first), self.transform(second)], np.float32(i % 2)


class TwoViews(Base):
    def __getitem__(self, i):
        image = Image.open(self.paths[i]).convert("RGB")
        return self.transform(image), self.transform(image)


class HelperMethods(Base):
    def _load(self, i):
        return Image.open(pathlib.Path(self.root) / self.frame.loc[i, "file"]).convert("RGB")

    @staticmethod
    def _label(file):
        return int(file.startswith("a"))

    def __getitem__(self, i):
        return self.transform(self._load(i)), self._label(self.frame.file[i])


class ReadImage(Base):
    def __init__(self, paths):
        super().__init__(paths, torch.nn.Sequential(transforms.Resize((32, 32)), transforms.Grayscale()))

    def __getitem__(self, i):
        plain, colour = read_image(self.paths[i]), read_image(self.paths[i], mode=ImageReadMode.RGB)
        return self.transform(plain), self.transform(colour.float() / 255.0), self.frame.iloc[i, 2]


class OpenCv(Base):
    def __init__(self, paths):
        super().__init__(paths, A.Compose([A.Resize(32, 40), A.Normalize(0.5, 1), ToTensorV2()]))

    def __getitem__(self, i):
        image = cv2.imread(self.paths[i])
        if image is None:
            raise FileNotFoundError(self.paths[i])
        image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
        if self.transform:
            augmented = self.transform(image=image)
            image = augmented["image"]
        return image, torch.tensor(self.frame.age[i]).float()


class StaysBgr(Base):
    def __getitem__(self, i):
        image = cv2.resize(cv2.imread(self.paths[i], cv2.IMREAD_COLOR), (30, 20))
        grey = cv2.resize(cv2.imread(self.paths[i], 0), (30, 20))
        return image, np.transpose(image[:, :, ::-1], (2, 0, 1)).astype(np.float32) / 255, grey


class LabelFromAFile(Base):
    def __getitem__(self, i):
        if not os.path.exists(self.paths[i]):
            raise FileNotFoundError(self.paths[i])
        with open(self.paths[i], "rb") as file:
            label = ord(file.read(1))
        return cv2.resize(cv2.imread(self.paths[i]), (30, 20)), label


class ScalesInPlace(Base):
    def __getitem__(self, i):
        small = cv2.resize(cv2.imread(self.paths[i]), (30, 20))
        image = small.astype(np.float32)
        image /= 255.0
        return image, torch.FloatTensor(small / 255.0), torch.Tensor(small).div(255), small


class PillowToAlbumentations(OpenCv):
    def __getitem__(self, i):
        return self.transform(image=np.array(Image.open(self.paths[i]).convert("RGB")))["image"], i


class UsesExtras(Base):
    def __getitem__(self, i, *args):
        return self.transform(Image.open(self.paths[i])), len(args)


class ConvertsIfNeeded(Base):
    def __getitem__(self, i):
        image = Image.open(self.paths[i])
        if image.mode != "RGB":
            image = image.convert("RGB")
        return self.transform(image), Label(self.label_of.get(self.frame.kind[i]), self.frame.age[i] / 2)


Label = collections.namedtuple("Label", "kind age")


class Wrapper:
    def __init__(self):
        self.steps = {"train": SQUARE, "val": None}

    def __call__(self, image, phase="train"):
        return self.steps[phase](image)


class AlbumentationsWrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = A.Compose([A.Resize(16, 16), ToTensorV2()])

    def forward(self, image):
        return self.steps(image=np.array(image))["image"]


class IgnoresExtras(Wrapper):
    def __call__(self, image, *args, **kwargs):
        return self.steps["train"](image)


class WrapperWithPhase(Base):
    def __init__(self, paths):
        super().__init__(paths, Wrapper())

    def __getitem__(self, i):
        return self.transform(Image.open(self.paths[i]), self.mode)


class WithPaths(datasets.ImageFolder):
    def __init__(self, paths):
        super().__init__(os.path.commonpath(paths), SQUARE)

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image, label, self.samples[index][0]


class AppendsPath(WithPaths):
    def __getitem__(self, index):
        return datasets.ImageFolder.__getitem__(self, index) + (self.imgs[index][0],)  # noqa: RUF005


class OverSubset(data.Dataset):
    def __init__(self, paths):
        self.subset = data.Subset(datasets.ImageFolder(os.path.commonpath(paths)), [7, 2, 3, 9, 0])
        self.transform = SQUARE

    def __len__(self):
        return len(self.subset)

    def __getitem__(self, index):
        x, y = self.subset[index]
        return self.transform(x), y


@pytest.mark.parametrize(
    "kind",
    [
        *(Frame, DictResult, LabelFromName, FromOpenFile, TwoImages, TwoViews, HelperMethods, ReadImage, OpenCv),
        *(StaysBgr, PillowToAlbumentations, WrapperWithPhase, WithPaths, OverSubset, ScalesInPlace, AppendsPath),
        *(LabelFromAFile, UsesExtras, ConvertsIfNeeded),
    ],
)
def test_recognised_classes_give_the_stock_batches_and_stay_untouched(kind, photo_paths):
    dataset = kind(photo_paths)
    before = dict(vars(dataset))
    assert_like_stock(dataset, kind is not FromOpenFile or ("decode", "transforms"), LEVEL)
    assert vars(dataset).keys() == before.keys()
    assert all(vars(dataset)[name] is value for name, value in before.items())


@pytest.mark.parametrize("wrapper", [Wrapper, AlbumentationsWrapper, IgnoresExtras])
def test_wrappers_that_only_pass_on(wrapper, photo_folder):
    assert_like_stock(datasets.ImageFolder(photo_folder, wrapper()), True, LEVEL, engine="torch")


def test_subsets_concatenations_and_the_cache(photo_paths):
    dataset = data.Subset(Frame(photo_paths), [8, 1, 1, 5]) + Frame(photo_paths[::-1])
    loader, stock = gpufeed.DataLoader(dataset, 4, True, cache=True), epoch(data.DataLoader(dataset, 4, True))
    assert loader.explain().engine != "workers"
    for _ in range(2):
        assert_same(epoch(loader), stock, LEVEL)


@pytest.mark.filterwarnings("ignore:gpufeed. Several batches")
def test_cached_pixels_never_meet_another_files_label(photo_paths):
    dataset = Frame(photo_paths)
    loader = gpufeed.DataLoader(dataset, 4, cache=True, engine="torch")
    list(loader)
    dataset.frame = dataset.frame[::-1]
    for _ in range(2):
        assert_same(list(loader), list(data.DataLoader(dataset, 4)), LEVEL)


@pytest.mark.parametrize("kind", [Frame, DictResult])
def test_a_full_cache_touches_no_file(kind, tmp_path):
    loader = gpufeed.DataLoader(kind(write_photos(tmp_path)), 4, cache=True)
    first = list(loader)
    for path in loader.dataset.paths:
        os.remove(path)
    assert_same(list(loader), first)


def test_two_views_get_draws_of_their_own(photo_paths):
    dataset = TwoViews(photo_paths, transforms.Compose([transforms.RandomCrop(16), transforms.ToTensor()]))
    first, second = next(iter(gpufeed.DataLoader(dataset, 10, engine="torch")))
    assert (first != second).flatten(1).any(1).all()


def test_opencv_turns_by_exif_and_decodes_odd_files_itself(tmp_path):
    paths = write_photos(tmp_path, 4)
    image, exif = Image.open(paths[0]).copy(), Image.Exif()
    exif[0x0112] = 6
    image.save(paths[0], exif=exif)
    image.convert("CMYK").save(paths[1])
    Image.fromarray(np.asarray(image)[:, :, 0].astype(np.uint16) * 200).save(paths[2])
    for kind in (OpenCv, Frame, FromOpenFile):
        assert_like_stock(kind(paths), kind is not FromOpenFile, LEVEL)


def test_unconverted_grey_files_keep_one_channel(tmp_path):
    assert_like_stock(DictResult(write_photos(tmp_path, mode="L")), True, LEVEL)


def test_unconverted_palette_files_run_as_they_are(tmp_path):
    paths = [str(tmp_path / f"{name}.png") for name in "ab"]
    for path in paths:
        Image.effect_noise((9, 9), 50).convert("P").save(path)
    assert "as it is opened" in assert_like_stock(DictResult(paths), fast=False)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_files_of_another_mode_are_served_by_the_dataset_with_a_warning(tmp_path, on_error):
    paths = write_photos(tmp_path / "x", 2) + write_photos(tmp_path / "y", 4, mode="L")
    with pytest.warns(UserWarning, match="own code.*differs in its channels"):
        assert_like_stock(DictResult(paths), True, LEVEL, {"batch_size": 1}, on_error=on_error)


@pytest.mark.parametrize(
    ("kind", "error"), [(Frame, FileNotFoundError), (OpenCv, FileNotFoundError), (StaysBgr, cv2.error)]
)
def test_a_missing_file_raises_the_users_own_error_unless_it_is_skipped(kind, error, tmp_path):
    paths = write_photos(tmp_path, 6)
    os.remove(paths[0])
    with pytest.raises(error):
        list(gpufeed.DataLoader(kind(paths), 3, engine="torch"))
    loader = gpufeed.DataLoader(kind(paths), 3, engine="torch", on_error="skip")
    with pytest.warns(UserWarning, match="skipped"):
        assert [len(batch[0]) for batch in loader] == [2, 3]
    assert [sample.index for sample in loader.bad_samples] == [0]


def test_an_error_in_the_code_for_labels_keeps_its_type(photo_paths):
    dataset = Frame(photo_paths)
    dataset.frame.loc[5, "kind"] = "c"
    with pytest.raises(KeyError, match="c"):
        list(gpufeed.DataLoader(dataset, 4, engine="torch"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert sum(len(labels) for _, labels in gpufeed.DataLoader(dataset, 4, on_error="skip")) == 9


class Crops(Base):
    def __getitem__(self, i):
        return self.transform(Image.open(self.paths[i]).crop((0, 0, 20, 20)))


class ReadsSize(Base):
    def __getitem__(self, i):
        image = Image.open(self.paths[i])
        return self.transform(image), image.size[0]


class PicksPartner(Base):
    def __getitem__(self, i):
        return self.transform(Image.open(self.paths[int(torch.randint(10, ()))]))


class DrawsInHelper(Base):
    def label(self):
        return torch.empty(1).exponential_()

    def __getitem__(self, i):
        return self.transform(Image.open(self.paths[i])), self.label()


class DrawsInLibrary(Base):
    def __getitem__(self, i):
        return self.transform(Image.open(self.paths[i])), torch.poisson(torch.ones(3))


class OwnGenerator(Base):
    generator = random.Random(0)

    def __getitem__(self, i):
        return self.transform(Image.open(self.paths[i])), self.generator.getrandbits(1) * 0


class WritesToSelf(Base):
    def __getitem__(self, i):
        self.last = i
        return self.transform(Image.open(self.paths[i]))


class AppendsThroughAlias(Base):
    def __getitem__(self, i):
        seen = self.seen
        seen.append(i)
        return self.transform(Image.open(self.paths[i]))


class TransformsSomeSamples(Base):
    def __getitem__(self, i):
        image = Image.open(self.paths[i])
        if i % 2:
            image = ImageOps.mirror(image)
        return self.transform(image)


class CatchesErrors(Base):
    def __getitem__(self, i):
        try:
            image = Image.open(self.paths[i])
        except OSError:
            image = Image.new("RGB", (8, 8))
        return self.transform(image)


class EditsResult(Base):
    def __getitem__(self, i):
        image = self.transform(Image.open(self.paths[i]))
        image[0] = 0
        return image


class ScalesThroughView(Base):
    def __getitem__(self, i):
        image = cv2.resize(cv2.imread(self.paths[i]), (30, 20)).astype(np.float32)
        view = image.transpose(2, 0, 1)
        view /= 255
        return image


class ScalesInHelper(Base):
    def scale(self, image):
        image /= 255

    def __getitem__(self, i):
        image = cv2.resize(cv2.imread(self.paths[i]), (30, 20)).astype(np.float32)
        self.scale(image)
        return image


class TellsTheMode(Base):
    def __getitem__(self, i):
        image, grey = Image.open(self.paths[i]), False
        if image.mode != "RGB":
            image, grey = image.convert("RGB"), True
        return self.transform(image), grey


class HidesInDict(Base):
    def __getitem__(self, i):
        sample = {"image": self.transform(Image.open(self.paths[i]))}
        for key in sample:
            sample[key] = -sample[key]
        return sample


class HidesInLambda(Base):
    def __getitem__(self, i):
        later = [lambda: image.mean()]
        image = self.transform(Image.open(self.paths[i]))
        return image, max(later)()


class SharesDraw(Base):
    flip = transforms.RandomHorizontalFlip()

    def __getitem__(self, i):
        image = self.flip(Image.open(self.paths[i]))
        return self.transform(image), self.transform(image)


class ReplaysDraws(SharesDraw):
    def __getitem__(self, i):
        state = torch.get_rng_state()
        first = self.flip(Image.open(self.paths[i]))
        torch.set_rng_state(state)
        second = self.flip(Image.open(self.paths[i]))
        return self.transform(first), self.transform(second)


class Brightens:
    def __call__(self, image):
        return SQUARE(image) * 1.1


class WrapperDoesMore(Frame):
    def __init__(self, paths):
        super().__init__(paths, Brightens())


class WritesALog(Base):
    def __getitem__(self, i):
        with open(os.devnull, mode="a"):
            return cv2.resize(cv2.imread(self.paths[i]), (30, 20))


class WithMask(OpenCv):
    def __getitem__(self, i):
        both = self.transform(image=cv2.imread(self.paths[i]), mask=cv2.imread(self.paths[i], 0))
        return both["image"], both["mask"]


@pytest.mark.parametrize(
    "kind",
    [
        *(Crops, ReadsSize, PicksPartner, DrawsInHelper, DrawsInLibrary, OwnGenerator, WritesToSelf),
        *(AppendsThroughAlias, TransformsSomeSamples, CatchesErrors, EditsResult, HidesInDict, HidesInLambda),
        *(ReplaysDraws, WrapperDoesMore, WithMask, ScalesThroughView, ScalesInHelper, TellsTheMode, WritesALog),
    ],
)
def test_near_misses_have_their_own_code_run(kind, photo_paths):
    dataset = kind(photo_paths)
    with pytest.raises(NotRecognised, match=f"{re.escape(__file__)}:"):
        recognise(dataset, data.default_collate)
    assert_same(epoch(gpufeed.DataLoader(dataset, 4, True)), epoch(data.DataLoader(dataset, 4, True)), LEVEL)


class DrawsForOneSample(Base):
    def __getitem__(self, i):
        image = self.transform(Image.open(self.paths[i]))
        return image, torch.rand(()) if i == 1 else torch.zeros(())


def test_a_branch_that_no_tried_sample_takes_is_left_to_the_datasets_own_code(photo_paths):
    dataset, arguments = DrawsForOneSample(photo_paths * 20), {"batch_size": 2, "sampler": range(4)}
    loader = gpufeed.DataLoader(dataset, **arguments)
    for in_workers in (False, True):
        assert loader.explain().in_workers == in_workers
        assert_same(epoch(loader), epoch(data.DataLoader(dataset, **arguments)), LEVEL)


def test_a_replaced_opener_is_noticed(photo_paths, monkeypatch):
    original = Image.open

    def open(path):
        return original(path).rotate(90)

    monkeypatch.setattr(Image, "open", open)
    assert "as written" in assert_like_stock(Frame(photo_paths), ("decode", "transforms"), LEVEL)
