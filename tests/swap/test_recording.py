"""A dataset's own code runs as written, whatever it does with the images that are recorded."""

import copy
import dataclasses
import functools
import io
import os
import pickle
import random
import sys
import threading
import traceback
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from torch.utils import data
from torch.utils.dlpack import to_dlpack
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import gpufeed
from gpufeed.swap.recording import fetcher
from gpufeed.swap.recording.calls import record_of
from tests.support.recording import Calls, batches, next_draws, rgb
from tests.support.scripts import run_python
from tests.support.swapping import assert_same, photo, skip_before_python_3_11

A = pytest.importorskip("albumentations")
cv2 = pytest.importorskip("cv2")

from tests.support.todays import BOTH, COUNT, SQUARE, TRANSFORMS, ToTensorV2, side_by_side, write_files  # noqa: E402

LEVEL = 1 / 255
CROPPED = v1.Compose([v1.RandomCrop(24), v1.RandomHorizontalFlip(), v1.ToTensor()])
TO_IMAGE = v2.Compose([v2.Resize((20, 20)), v2.ToImage()])
SMALL = A.Compose([A.Resize(20, 24)])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("recording"))


def assert_like_stock(make, paths, accelerated, tolerance=LEVEL, **arguments):
    ours, theirs = Calls(make, paths), Calls(make, paths)
    with gpufeed.DataLoader(ours, 4, **arguments) as loader:
        plan = loader.explain()
        assert plan.accelerated == accelerated, plan
        assert_same(batches(loader), batches(data.DataLoader(theirs, 4, **arguments)), tolerance if accelerated else 0)
    assert ours.asked == theirs.asked
    return str(plan)


def asks_without_looking(path):
    with open(path, "rb") as file, Image.open(file) as opened:
        facts = opened.format, opened.mode, opened.size, len(opened.getbands()), isinstance(opened, Image.Image)
        image = opened.convert("L").resize((30, 20)).copy()
    tensor = v1.functional.to_tensor(image)
    assert torch.is_tensor(tensor) and tensor.dtype == torch.float32 and tensor.dim() == tensor.ndim == 3
    return tensor, facts, image.width, image.mode, tuple(tensor.shape), tensor.size(-1), SQUARE(image).shape[1]


def casts_and_turns(path):
    tensor = v1.PILToTensor()(rgb(path).resize((30, 20), Image.NEAREST))
    scaled = tensor.float()
    scaled /= 255
    assert v1.Normalize(0.5, 1, inplace=True)(scaled) is scaled
    return scaled, tensor.permute(1, 2, 0).contiguous(), (tensor / 255).to(torch.float16), tensor.long()


def changes_the_image_after_a_view(path):
    image = rgb(path)
    before = SQUARE(image)
    ImageDraw.Draw(image).rectangle((0, 0, 40, 40), fill="red")
    return before, SQUARE(image)


def changes_the_array_afterwards(path):
    array = cv2.imread(path)
    result = A.Compose([A.Resize(20, 20), A.ToFloat(), ToTensorV2()])(image=array)["image"]
    array[:] = 0
    return result


def writes_through_a_view(path):
    tensor = SQUARE(rgb(path))
    view = tensor.permute(1, 2, 0)
    view[:9] = 0
    return tensor, view.permute(2, 0, 1)


def scales_what_a_view_shows(path):
    tensor = v1.PILToTensor()(rgb(path).resize((9, 9))).float()
    view = tensor.permute(1, 2, 0)
    tensor /= 255
    return view


def looks_at_the_mask_alone(path):
    mask = tv_tensors.Mask(torch.from_numpy(np.array(rgb(path))[:, :, 0]))
    image, mask = v2.Compose([v2.RandomCrop(20), v2.ToImage()])(rgb(path), mask)
    return image, mask > 100


def restores_the_generator(path):
    state = torch.get_rng_state()
    first = CROPPED(rgb(path))
    torch.set_rng_state(state)
    return first, CROPPED(rgb(path))


def forks_the_generator(path):
    with torch.random.fork_rng():
        first = CROPPED(rgb(path))
    return first, CROPPED(rgb(path))


def builds_its_transform(path):
    side = 16 + len(path) % 2 + int(os.path.basename(path)[0]) % 3
    return v1.Compose([v1.Resize((side, side)), v1.CenterCrop(16), v1.ToTensor()])(rgb(path))


def edits_its_transform(path, transform=v1.Compose([v1.Resize((20, 20)), v1.Pad(0), v1.ToTensor()])):  # noqa: B008
    transform.transforms[1].padding, transform.transforms[1].fill = 2, 50 * (int(os.path.basename(path)[0]) % 4)
    return transform(rgb(path))


def only_sometimes(path):
    image = rgb(path)
    return SQUARE(ImageOps.mirror(image) if random.random() < 0.5 else image), SQUARE(image).flip(0)


def overwrites_its_file(path):
    scratch = os.path.join(os.path.dirname(path), "..", "..", "scratch.png")
    Image.fromarray(photo(40, 40, int(os.path.basename(path)[0]))).save(scratch)
    return SQUARE(rgb(scratch))


def through_a_thread(path):
    results, tensor = [], SQUARE(rgb(path))
    (thread := threading.Thread(target=lambda: results.append(tensor * 2))).start()
    thread.join()
    return results[0]


def turns_an_array(path):
    array = SMALL(image=cv2.imread(path))["image"]
    height, width, _ = array.shape
    return array[:, :, ::-1].transpose(2, 0, 1).astype(np.float32) / 255, np.expand_dims(array, 0)[0], height, width


def asks_for_the_exact_type(path):
    image = SQUARE(rgb(path))
    return image if type(image) is torch.Tensor else torch.zeros(3, 32, 32)


def notes_the_exact_type(path):
    kind = type(image := rgb(path))
    return SQUARE(image), kind.__name__


def asks_for_an_equal_type(path):
    image, tensor = rgb(path), SQUARE(rgb(path))
    return tensor, type(image) == Image.Image, {torch.Tensor: 1}[type(tensor)], tensor.__class__.__name__  # noqa: E721


def changes_its_arguments(path):
    size, mean = [20, 20], torch.zeros(3, 1, 1)
    first, second = (v1.functional.to_tensor(rgb(path).resize(size)) - mean for _ in range(2))
    size[0], mean[0] = 9, 1
    return first, second.sqrt()


def enhances_a_changed_image(path):
    enhancer = ImageEnhance.Color(image := rgb(path))
    before = enhancer.enhance(0.5)
    image.paste(0, (0, 0, 40, 40))
    return SQUARE(before), SQUARE(enhancer.enhance(0.5))


def asks_for_other_types(path):
    if type(path) not in (str, bytes):
        raise TypeError(f"a {type(path)} is no path")
    return SQUARE(rgb(path))


def hides_opencvs_error(path):
    found = SMALL(image=cv2.imread(path))
    try:
        return cv2.flip(found["image"], 1)
    except Exception:
        return np.zeros((20, 24, 3), np.uint8)


def reads_an_arrays_memory(path):
    return np.frombuffer(np.array(rgb(path).resize((9, 9))), np.uint8).copy()


def assigns_to_data(path):
    holder = torch.empty(0)
    holder.data = SQUARE(rgb(path))
    return holder, SQUARE(rgb(path)).data


class Tagged(torch.Tensor):
    pass


def makes_a_subclass(path):
    return Tagged(SQUARE(rgb(path))).as_subclass(torch.Tensor)


def sends_it_to_a_process(path):
    return pickle.loads(ForkingPickler.dumps(SQUARE(rgb(path))))


def exports_it_after_growing(path):
    return torch.from_dlpack(to_dlpack(SQUARE(rgb(path)).resize_(3, 64, 64).fill_(1)))


def writes_to_the_array_behind_an_image(path):
    array = np.array(rgb(path).convert("L"))
    image = Image.fromarray(array)
    before = image.resize((20, 20))
    array[:30] = 0
    return before.tobytes().hex(), SQUARE(image)


def enlarges_by_half(path):
    return SQUARE(v1.functional.affine(rgb(path).resize((40, 40)), 0, [0, 0], 1.5, [0, 0]))


@pytest.mark.parametrize(
    ("make", "accelerated"),
    [
        *((make, ()) for make in (reads_an_arrays_memory, assigns_to_data, makes_a_subclass)),
        *((make, ()) for make in (sends_it_to_a_process, exports_it_after_growing)),
        *((make, TRANSFORMS) for make in (enlarges_by_half, writes_to_the_array_behind_an_image)),
        *((make, BOTH) for make in (asks_without_looking, casts_and_turns, changes_the_image_after_a_view)),
        *((make, BOTH) for make in (builds_its_transform, edits_its_transform, only_sometimes, turns_an_array)),
        *((make, BOTH) for make in (restores_the_generator, forks_the_generator, notes_the_exact_type)),
        *((make, BOTH) for make in (changes_its_arguments, asks_for_an_equal_type, enhances_a_changed_image)),
        *((make, TRANSFORMS) for make in (changes_the_array_afterwards, overwrites_its_file)),
        *((make, ()) for make in (writes_through_a_view, scales_what_a_view_shows)),
        (looks_at_the_mask_alone, BOTH),
        *((make, ()) for make in (through_a_thread, hides_opencvs_error, asks_for_the_exact_type)),
        (asks_for_other_types, BOTH),
    ],
)
def test_whatever_the_code_does_it_gives_the_stock_batches(make, accelerated, files):
    skip_before_python_3_11(make is turns_an_array)
    assert_like_stock(make, files.photos, accelerated)


@pytest.mark.parametrize(
    ("scaled", "accelerated"),
    [
        (lambda mask: v1.functional.to_tensor(mask) * 255, TRANSFORMS),
        (lambda mask: v1.functional.to_tensor(mask).flip(2).mul_(255), ()),
        (lambda mask: v1.functional.to_tensor(mask) * 51, ()),
        (lambda mask: v1.functional.to_tensor(mask) * 2 - 1, TRANSFORMS),
    ],
)
def test_a_mask_that_is_scaled_up_again_keeps_its_classes(scaled, accelerated):
    mask = Image.fromarray(np.arange(256, dtype=np.uint8).reshape(16, 16))
    assert_like_stock(lambda _: scaled(mask), range(4), accelerated, tolerance=0)


class Gathered(data.Dataset):
    rows = np.ones((8, 3, 9, 9))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return [torch.tensor(self.rows[index])]


@pytest.mark.parametrize("recorded", [True, False])
def test_the_samples_of_a_collate_fn_are_apart_for_autograd(recorded, files):
    def gradient(kind):
        dataset = Calls(lambda path: [SQUARE(rgb(path))], files.photos) if recorded else Gathered()
        patch, loss = torch.ones(3, 4, 4, requires_grad=True), 0
        for (image,) in next(iter(kind(dataset, 4, collate_fn=lambda samples: samples[::-1]))):
            image[:, :4, :4] = patch
            loss = loss + image.square().sum()
        return torch.autograd.grad(loss, patch)

    assert_same(gradient(gpufeed.DataLoader), gradient(data.DataLoader))


def test_a_tensor_that_a_sample_holds_twice_is_one_object(files):
    dataset = Calls(lambda path: [SQUARE(rgb(path))] * 2, files.photos)
    assert all(first is second for first, second in next(iter(gpufeed.DataLoader(dataset, 4, collate_fn=list))))


@pytest.mark.parametrize(
    "cursor",
    [
        lambda: io.BytesIO(b"line\n" * 20),
        pytest.param(lambda: (n for n in range(20)), marks=pytest.mark.skipif(sys.platform != "linux", reason="forks")),
    ],
)
def test_explain_moves_no_cursor(cursor, files):
    records = cursor()
    loader = gpufeed.DataLoader(Calls(lambda path: (SQUARE(rgb(path)), next(records)), files.photos), 4)
    # Python 3.10's generators refer to all of this module, in which some code forbids recording.
    assert loader.explain().accelerated == BOTH or sys.version_info < (3, 11)
    assert len(list(records)) == 20


AFTERWARDS = [
    lambda x: x.unsqueeze(0),
    lambda x: x[None].double(),
    lambda x: x[0],
    lambda x: x.transpose(1, 2).contiguous(),
    lambda x: torch.movedim(x, 0, -1).detach().cpu(),
    lambda x: x.to("cpu").flatten(1).to(dtype=torch.float64),
    lambda x: x.permute(2, 0, 1).squeeze(),
]


@pytest.mark.parametrize("change", AFTERWARDS)
def test_any_cast_or_change_of_axes_leaves_the_image_to_the_backends(change, files):
    dataset = Calls(lambda path: change(SQUARE(rgb(path))), files.photos)
    assert gpufeed.DataLoader(dataset).explain().accelerated == BOTH
    [ours], [theirs] = (list(kind(dataset, COUNT)) for kind in (gpufeed.DataLoader, data.DataLoader))
    assert_same(ours, theirs, LEVEL)
    assert next(iter(gpufeed.DataLoader(dataset, COUNT, device="meta"))).shape == theirs.shape


@pytest.mark.parametrize("change", AFTERWARDS)
def test_what_follows_such_a_change_gets_the_real_tensor(change, files):
    def make(path):
        tensor = SQUARE(rgb(path))
        changed = change(tensor)
        return tuple(changed.shape), str(changed.dtype), v1.CenterCrop(9)(changed), changed.mul_(2), tensor

    assert_same(*(batches(kind(Calls(make, files.photos), 4)) for kind in (gpufeed.DataLoader, data.DataLoader)), LEVEL)


def test_an_opened_file_beside_its_tensor_is_not_decoded_for_nothing(files):
    def collate(samples):
        undecoded = [bool(image.tile) for image, _ in samples]
        return undecoded, [image.tobytes() for image, _ in samples], torch.stack([tensor for _, tensor in samples])

    dataset = Calls(lambda path: (image := Image.open(path), SQUARE(image.convert("RGB"))), files.photos)
    [ours], [theirs] = (
        list(kind(dataset, COUNT, collate_fn=collate)) for kind in (gpufeed.DataLoader, data.DataLoader)
    )
    assert ours[0] == [path.endswith(".jpg") for path in files.photos] and not any(theirs[0])
    assert_same(ours[1:], theirs[1:], LEVEL)


LOOKS = [
    *(np.asarray, torch.tensor, torch.as_tensor, torch.FloatTensor, copy.copy, copy.deepcopy, tv_tensors.Image),
    *(len, repr, list, torch.from_dlpack, v1.ToPILImage(), torch.nn.Parameter, v2.functional.invert),
    lambda x: pickle.loads(pickle.dumps(x)),
    lambda x: torch.cat([x, x]),
    lambda x: torch.from_dlpack(to_dlpack(x)),
    lambda x: torch.from_dlpack(to_dlpack(x[:, 3:9].permute(2, 0, 1))),
    lambda x: (torch.from_dlpack(to_dlpack(x)).mul_(2), x)[1],
    lambda x: torch.ones(2).as_subclass(type(x)) + 1,
    lambda x: torch.nn.Parameter(x.mul_(x)),
    lambda x: torch.zeros(3, 32, 32).copy_(x),
    lambda x: torch.ones(3, 32, 32)[x > 0.5].sum(),
    lambda x: tv_tensors.Mask(torch.ones(32, 32)) * x,
    lambda x: (x.numel(), x.stride(), x.is_contiguous(), x.requires_grad, x.data_ptr() > 0),
    lambda x: torch.jit.CompilationUnit("def f(x): return x.view(x.size(1), -1)\n").f(x),
]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("look", LOOKS, ids=lambda look: getattr(look, "__name__", type(look).__name__))
def test_anything_that_looks_at_a_tensor_gets_the_real_one(look, files):
    def make(path):
        seen = look(SQUARE(rgb(path)))
        return np.array(seen) if isinstance(seen, Image.Image) else seen.data if torch.is_tensor(seen) else seen

    ours, theirs = (batches(kind(Calls(make, files.photos[:3]), 3)) for kind in (gpufeed.DataLoader, data.DataLoader))
    assert_same(ours, theirs, LEVEL if look in (torch.as_tensor, tv_tensors.Image, v2.functional.invert) else 0)


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(
    "look",
    [
        *(np.array, copy.deepcopy, ImageOps.invert, ImageOps.exif_transpose, v2.functional.to_image),
        lambda image: pickle.loads(pickle.dumps(image)),
        lambda image: image.load()[3, 4],
        lambda image: image.thumbnail((20, 20)) or image,
        lambda image: image.draft("L", (20, 20)) and None or image,  # noqa: RUF021
        lambda image: image.verify() or 0,
        lambda image: image.save(file := io.BytesIO(), "BMP") or file.getvalue(),
        lambda image: (
            image.copy().info == image.info,
            getattr(image, "n_frames", 1),
            sorted(image.info),
            image.filename,
            list(getattr(image.convert("L") and image, "text", ())),
        ),
        lambda image: (canvas := Image.new("RGB", (30, 30))).paste(image) or canvas,
        lambda image: image.convert("HSV").split()[0],
        lambda image: setattr(image, "mine", 3) or image.mine,
    ],
)
def test_anything_that_looks_at_an_image_gets_the_real_one(look, cache, files):
    def make(path):
        seen = look(Image.open(path))
        return np.array(seen) if isinstance(seen, Image.Image) else seen, random.random()

    theirs = batches(data.DataLoader(Calls(make, files.photos[:3])))
    loader = gpufeed.DataLoader(Calls(make, files.photos[:3]), cache=cache)
    assert_same([batches(loader), batches(loader)], [theirs, theirs])


@dataclasses.dataclass
class Record:
    image: torch.Tensor


class Box:
    def __init__(self, image):
        self.image = image


@pytest.mark.parametrize(("kind", "accelerated"), [(Record, BOTH), (Box, ())])
def test_no_recorded_value_reaches_a_collate_fn_in_an_object(kind, accelerated, files):
    def collate(samples):
        assert {type(sample.image) for sample in samples} == {torch.Tensor}
        return torch.stack([sample.image for sample in samples])

    assert_like_stock(lambda path: kind(SQUARE(rgb(path))), files.photos, accelerated, collate_fn=collate)


def test_what_the_code_keeps_is_real_and_is_what_the_batch_holds(files):
    kept = {}

    def make(path):
        kept[path] = Image.open(path), rgb(path), CROPPED(rgb(path)), TO_IMAGE(rgb(path))
        return kept[path][2]

    batch = next(iter(gpufeed.DataLoader(Calls(make, files.photos), COUNT)))
    for path, made in zip(files.photos, batch, strict=True):
        opened, image, tensor, tv = kept[path]
        assert list(map(type, kept[path])) == [type(Image.open(path)), Image.Image, torch.Tensor, tv_tensors.Image]
        assert opened.tobytes() == image.tobytes() == rgb(path).tobytes()
        assert torch.equal(tensor, made) and torch.equal(tv, TO_IMAGE(image))


def test_other_threads_and_the_loop_see_no_change(files):
    def libraries():
        image = rgb(files.photos[0])
        functions = Image.open, cv2.imread, np.array, Image.Image.resize, v1.functional.to_tensor
        return *functions, *map(type, (image, SQUARE(image)))

    def make(path):
        image = rgb(path)
        assert path.endswith(".png") or record_of(image)
        (thread := threading.Thread(target=lambda: seen.append(libraries()))).start()
        thread.join()
        return SQUARE(image)

    before, members, seen = libraries(), dict(vars(Image.Image)), []
    for _ in gpufeed.DataLoader(Calls(make, files.photos), 5):
        seen.append(libraries())
        assert (type(Image), type(torch), dict(vars(Image.Image))) == (type(os), type(os), members)
    assert seen == [before] * (COUNT + 2)


def test_without_workers_the_code_runs_on_the_loops_thread_and_not_ahead(files):
    def make(path):
        return SQUARE(rgb(path)), setting[0], torch.rand(1), threading.get_ident()

    def run(kind):
        torch.manual_seed(0)
        for setting[0], batch in enumerate(kind(Calls(make, files.photos), 2)):
            yield batch, torch.rand(1)
        setting[0] = -1

    setting = [-1]
    assert_same(list(run(gpufeed.DataLoader)), list(run(data.DataLoader)), LEVEL)


def test_random_steps_are_drawn_for_each_view_and_follow_torchs_generator(files):
    def views(start, **arguments):
        torch.manual_seed(start)
        return next(iter(loaders.setdefault(str(arguments), gpufeed.DataLoader(dataset, COUNT, **arguments))))

    dataset, loaders = Calls(lambda path: [CROPPED(image := rgb(path)), CROPPED(image)], files.photos), {}
    first, second = views(0)
    assert (first != second).flatten(1).any(1).all()
    assert torch.equal(views(0)[0], first) and not torch.equal(views(1)[0], first)
    anew = [next(iter(gpufeed.DataLoader(dataset, COUNT, generator=torch.Generator())))[0] for _ in range(2)]
    assert not torch.equal(*anew)
    assert torch.equal(views(0, seed=3)[0], next(iter(gpufeed.DataLoader(dataset, COUNT, seed=3)))[0])


@pytest.mark.parametrize("library", ["albumentations", "torchvision"])
def test_a_mask_moves_with_its_image(library, files):
    def make(path):
        ids = cv2.imread(path, 0) // 16
        if library == "albumentations":
            both = by_keyword(image=np.dstack([ids] * 3), mask=ids)
            return both["image"], both["mask"]
        return by_type(tv_tensors.Image(np.stack([ids] * 3)), tv_tensors.Mask(ids, dtype=torch.int64))

    by_keyword = A.Compose([A.RandomCrop(40, 40), A.HorizontalFlip(), A.RandomRotate90(), A.ToFloat(), ToTensorV2()])
    by_type = v2.Compose(
        [v2.RandomCrop(40, 3), v2.RandomHorizontalFlip(), v2.RandomRotation(30), v2.ToDtype(torch.float32, True)]
    )
    loader = gpufeed.DataLoader(Calls(make, files.photos[:1] * 20), 20, seed=0)
    image, mask = next(iter(loader))
    assert loader.explain().accelerated == TRANSFORMS
    assert (image.dtype, mask.dtype) == (torch.float32, torch.uint8 if library == "albumentations" else torch.int64)
    assert torch.equal((255 * image[:, 0]).round().long(), mask.long()) and len(mask.unique(dim=0)) == 20


def counts_its_failures(path, failures=[]):  # noqa: B006
    try:
        image = rgb(path)
    except Exception as error:
        failures.append(path)
        return torch.zeros(3, 32, 32), type(error).__name__
    return SQUARE(image), "fine"


def looks_outside_its_try(path):
    try:
        image = rgb(path)
    except OSError:
        image = Image.new("RGB", (40, 40), "blue")
    return SQUARE(image.crop((0, 0, 30, 30)))


def tries_a_crop_that_is_too_large(path):
    try:
        return v1.Compose([v1.RandomCrop((80, 80)), v1.CenterCrop(9), v1.ToTensor()])(rgb(path)).shape[0], True
    except (OSError, ValueError):
        return 0, False


@pytest.mark.parametrize("make", [counts_its_failures, looks_outside_its_try, tries_a_crop_that_is_too_large])
def test_the_users_own_except_sees_the_failure(make, files):
    ours, theirs = (batches(kind(Calls(make, files.damaged), 4)) for kind in (gpufeed.DataLoader, data.DataLoader))
    assert_same(ours, theirs, LEVEL)
    if make is counts_its_failures:
        assert sorted(make.__defaults__[0]) == sorted([files.damaged[number] for number in (1, 4, 5)] * 2)


def opens_and_transforms(path):
    return SQUARE(rgb(path))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("bad", [1, 4, 5], ids=["cut", "text", "broken"])
def test_an_exception_keeps_its_type_and_its_traceback(bad, workers, files):
    dataset = Calls(opens_and_transforms, [files.photos[0], files.damaged[bad], files.photos[1]])
    with pytest.raises(OSError) as theirs:
        list(data.DataLoader(dataset))
    ours = iter(gpufeed.DataLoader(dataset, num_workers=workers))
    next(ours)
    with pytest.raises(theirs.type) as raised:
        next(ours)
    assert "return SQUARE(rgb(path))" in "".join(traceback.format_exception(raised.value))
    assert len(list(ours)) == 1


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("on_error", "count"), [("skip", 7), ("replace", 10)])
def test_on_error_covers_each_kind_of_damage(on_error, count, workers, files):
    loader = gpufeed.DataLoader(Calls(opens_and_transforms, files.damaged), 5, num_workers=workers, on_error=on_error)
    with pytest.warns(UserWarning, match="see loader.bad_samples"):
        assert sum(map(len, loader)) == count
    assert sorted(sample.index for sample in loader.bad_samples) == [1, 4, 5]


def gives_its_worker_a_colour(worker):
    data.get_worker_info().dataset.colour = "red"


class Coloured(Calls):
    def __getitem__(self, index):
        try:
            return SQUARE(rgb(self.paths[index]))
        except OSError:
            return SQUARE(Image.new("RGB", (9, 9), self.colour))


@pytest.mark.parametrize("collate", [None, torch.stack])
def test_the_code_finds_what_the_worker_init_fn_set_up(collate, files):
    arguments = {"num_workers": 1, "worker_init_fn": gives_its_worker_a_colour, "collate_fn": collate}
    ours, theirs = (
        list(kind(Coloured(None, files.damaged), 5, **arguments)) for kind in (gpufeed.DataLoader, data.DataLoader)
    )
    assert_same(ours, theirs, LEVEL)


def test_a_collate_fn_runs_and_draws_in_the_workers(files):
    def collate(samples):
        return torch.stack(samples), np.random.rand(), random.random(), data.get_worker_info().id

    assert_like_stock(opens_and_transforms, files.photos, BOTH, collate_fn=collate, num_workers=2)


def test_explain_asks_a_worker_about_a_dataset_that_needs_one(files):
    def make(path):
        return SQUARE(rgb(path)), data.get_worker_info().id

    assert_like_stock(make, files.photos, BOTH, num_workers=2)


def test_a_patch_that_comes_between_two_passes_is_run(files, monkeypatch):
    assert_like_stock(opens_and_transforms, files.photos, BOTH)
    monkeypatch.setattr(v1.ToTensor, "__call__", lambda self, image: -v1.functional.to_tensor(image))
    assert_like_stock(opens_and_transforms, files.photos, ())


@pytest.mark.parametrize(
    ("owner", "name"), [(Image.Image, "resize"), (Image.Image, "tobytes"), (v1.functional, "to_tensor")]
)
def test_nothing_is_recorded_past_a_patch_of_what_it_would_skip(owner, name, files, monkeypatch):
    original = getattr(owner, name)
    monkeypatch.setattr(
        owner, name, functools.wraps(original)(lambda image, *given: original(ImageOps.flip(image), *given))
    )
    assert f"{name}` has been replaced" in assert_like_stock(opens_and_transforms, files.photos, ())


@pytest.mark.parametrize("policy", [None, "rand-m9-mstd0.5-inc1"])
def test_timms_training_transforms_are_taken_over_whole(policy, files):
    transform = pytest.importorskip("timm.data").create_transform(16, True, auto_augment=policy, re_prob=0.25)
    loader = gpufeed.DataLoader(Calls(lambda path: transform(rgb(path)), files.photos), COUNT)
    assert (loader.explain().accelerated, loader.explain().reasons) == (BOTH, ())
    assert next(iter(loader)).shape == (COUNT, 3, 16, 16)


def converts_a_tiny_image(number):
    return v1.ToTensor()(Image.new("L", (28, 28), number % 256))


def scales_by_a_draw(path):
    return SQUARE(rgb(path)) * random.random()


def test_what_would_not_pay_runs_as_it_is(files):
    for make, paths, why in (
        (converts_a_tiny_image, range(400), "small"),
        (scales_by_a_draw, files.photos * 9, "other"),
    ):
        loader = gpufeed.DataLoader(Calls(make, paths), 32)
        assert loader.explain().accelerated == () and why in loader.explain().reasons[-1]
        assert_same(batches(loader), batches(data.DataLoader(Calls(make, paths), 32)))


@pytest.mark.parametrize(
    ("side", "step", "batch_size", "taken"),
    [
        (32, A.Normalize(), 64, ()),
        (256, A.Resize(128, 128), 64, ()),
        (256, A.RandomGamma(), 64, ()),
        (256, A.Normalize(), 8, ()),
        (256, A.Normalize(), 64, TRANSFORMS),
    ],
)
def test_opencvs_steps_are_taken_over_only_for_large_batches_of_floats(side, step, batch_size, taken):
    def make(_):
        return steps(image=pixels)["image"]

    steps, pixels = A.Compose([step, ToTensorV2()]), photo(side, side)
    assert gpufeed.DataLoader(Calls(make, range(50_000)), batch_size).explain().accelerated == taken


@pytest.mark.parametrize(("batch_size", "workers", "taken"), [(1, 0, ()), (48, 0, BOTH), (48, 8, ()), (256, 8, BOTH)])
def test_files_are_taken_over_only_in_batches_that_pay(batch_size, workers, taken, tmp_path):
    Image.fromarray(photo(120, 160)).save(tmp_path / "0.jpg")
    dataset = Calls(opens_and_transforms, [tmp_path / "0.jpg"] * 10_000)
    assert gpufeed.DataLoader(dataset, batch_size, num_workers=workers).explain().accelerated == taken


def test_slight_work_has_the_stock_draws_from_the_first_batch_on():
    def make(_):
        return steps(pixels)

    steps, pixels = v1.Compose([v1.RandomCrop(4), v1.PILToTensor()]), Image.fromarray(photo(32, 32))
    dataset = Calls(make, range(50_000))

    def first(kind):
        torch.manual_seed(0)
        return next(iter(kind(dataset, 64)))

    assert torch.equal(first(gpufeed.DataLoader), first(data.DataLoader))


@pytest.mark.parametrize(("workers", "collate"), [(0, None), (2, None), (2, side_by_side)])
def test_a_pass_that_has_given_up_finds_later_images_that_are_worth_it(workers, collate, files, monkeypatch):
    monkeypatch.setattr(fetcher, "_FEW_SAMPLES", 900)

    def make(number):
        image = torch.full((3, 32, 32), float(number)) if number < 40 * 4 else SQUARE(rgb(files.photos[0]))
        return image, record_of(image) is not None

    arguments = {"batch_size": 4, "num_workers": workers, "collate_fn": collate}
    ours, theirs = (list(kind(Calls(make, range(900)), **arguments)) for kind in (gpufeed.DataLoader, data.DataLoader))
    assert_same([batch[0] for batch in ours], [batch[0] for batch in theirs], LEVEL)
    assert not any(ours[41][1]) and all(ours[-1][1])


def test_a_large_decoded_image_is_cropped_before_it_is_sent():
    def make(_):
        return steps(image=pixels)["image"]

    pixels = photo(400, 400)
    steps = A.Compose([A.CenterCrop(20, 20), A.Normalize(0.5, 1), ToTensorV2()])
    explanation = assert_like_stock(make, range(4), TRANSFORMS)
    assert "normalize" in explanation and "crop" not in explanation


def test_images_of_unequal_sizes_raise_the_stock_error_unless_a_collate_fn_takes_them(files):
    def make(path):
        return TO_IMAGE.transforms[1](rgb(path)), SMALL(image=cv2.imread(path))["image"], 3, [1.5], None

    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        list(gpufeed.DataLoader(Calls(lambda path: make(path)[:1], files.photos), 4))
    ours, theirs = (
        next(iter(kind(Calls(make, files.photos), 4, collate_fn=side_by_side)))
        for kind in (gpufeed.DataLoader, data.DataLoader)
    )
    assert_same(ours[0], theirs[0], LEVEL)
    assert ours[2:] == theirs[2:] and type(ours[1][0]) is np.ndarray and ours[1][0].shape == (20, 24, 3)


def test_samples_that_only_a_collate_fn_can_send(files):
    def make(path):
        return SQUARE(rgb(path)), lambda: 3

    def collate(samples):
        return torch.stack([image * number() for image, number in samples])

    dataset = Calls(make, files.photos)
    ours = gpufeed.DataLoader(dataset, 4, collate_fn=collate, num_workers=1)
    assert_same(list(ours), list(data.DataLoader(dataset, 4, collate_fn=collate)), 3 * LEVEL)
    on_device = gpufeed.DataLoader(dataset, 5, collate_fn=collate, num_workers=1, device="meta")
    assert [(batch.is_meta, len(batch)) for batch in on_device] == [(True, 5)] * 2


def test_indices_reach_the_dataset_as_the_sampler_gave_them(files):
    by_name = Calls(opens_and_transforms, {"a": files.photos[0], (1, 2): files.photos[1]})
    assert next(iter(gpufeed.DataLoader(by_name, 2, sampler=[(1, 2), "a"]))).shape == (2, 3, 32, 32)
    assert by_name.asked == [(1, 2), "a"]


def test_batches_reach_the_device(files):
    loader = gpufeed.DataLoader(Calls(only_sometimes, files.photos), 4, device="meta")
    assert {part.device.type for batch in loader for part in batch} == {"meta"}


@pytest.mark.parametrize(
    ("make", "code", "fix"),
    [
        (writes_through_a_view, "view[:9] = 0", "It needs the pixels"),
        (lambda path: SQUARE(rgb(path).effect_spread(0)), "effect_spread(", "With cache=True"),
        (hides_opencvs_error, "cv2.imread(", "cache=True"),
        (asks_for_the_exact_type, "type(image)", "isinstance"),
    ],
)
def test_explain_names_each_blocker_at_its_line(make, code, fix, files):
    reasons = gpufeed.DataLoader(dataset := Calls(make, files.photos)).explain().reasons
    [reason] = [reason for reason in reasons if fix in reason]
    file, line = reason.partition(": `")[0].rsplit(":", 1)
    with open(file, encoding="utf-8") as source:
        assert file == __file__ and code in source.readlines()[int(line) - 1]
    assert dataset.asked == []


def damaged_jpegs(whole, count):
    """Copies of a file with a few bytes changed, dropped or turned into markers, half of them within its header."""
    rng = random.Random(0)
    for number in range(count):
        at = rng.randrange(2, 620 if number % 2 else len(whole))
        new = rng.choice([b"", rng.randbytes(1), rng.randbytes(9), bytes([255, rng.randrange(0xC0, 256)])])
        yield whole[:at] + new + whole[at + rng.choice([len(new), len(new), 40]) :]


@pytest.mark.parametrize("progressive", [False, True])
def test_any_damage_to_a_jpeg_raises_inside_the_users_try_or_gives_pillows_pixels(progressive):
    def make(content):
        try:
            image = Image.open(io.BytesIO(content))
            return v1.PILToTensor()(image.convert("RGB")) if max(image.size) < 500 else "huge"
        except Exception as error:
            return type(error).__name__

    Image.fromarray(photo(40, 56)).save(file := io.BytesIO(), "JPEG", progressive=progressive)
    contents = list(damaged_jpegs(file.getvalue(), int(os.environ.get("GPUFEED_TEST_DAMAGED", "384"))))
    for start in range(0, len(contents), 128):
        ours, theirs = (Calls(make, contents[start : start + 128]) for _ in range(2))
        loader = gpufeed.DataLoader(ours, 128, collate_fn=list)
        assert_same(list(loader), list(data.DataLoader(theirs, 128, collate_fn=list)))
        assert ours.asked == theirs.asked
    assert loader.explain().accelerated == BOTH


@pytest.mark.parametrize("cache", [False, True])
def test_the_loops_process_runs_no_python_for_each_image(cache, files):
    def calls_in_a_pass(batch_size):
        def count(frame, event, _):
            calls.append(event == "call" and frame.f_globals["__name__"].startswith("gpufeed."))

        calls, dataset = [], Calls(lambda path: (steps(rgb(path)), path, 3), files.photos[:4] * (batch_size // 2))
        threading.setprofile(count)
        try:
            with gpufeed.DataLoader(dataset, batch_size, num_workers=1, cache=cache) as loader:
                batches(loader), calls.clear(), sys.setprofile(count), batches(loader)
        finally:
            threading.setprofile(None), sys.setprofile(None)
        return sum(calls)

    steps = v1.Compose([v1.RandomResizedCrop(16), v1.RandomHorizontalFlip(), v1.RandomGrayscale(0.5), v1.ToTensor()])
    few, many = calls_in_a_pass(32), calls_in_a_pass(64)
    assert many - few < 32


@pytest.mark.parametrize("workers", [0, 2])
def test_random_steps_have_the_stock_draws_and_leave_the_generators_as_it_does(workers, files):
    steps = v1.Compose([v1.RandomResizedCrop(24), v1.ColorJitter(0.4, 0.4, 0.4, 0.1), v1.ToTensor()])
    dataset = Calls(lambda path: (steps(rgb(path)), torch.rand(1), random.random()), files.photos)
    ours, theirs = (
        (batches(kind(dataset, 4, True, num_workers=workers)), next_draws())
        for kind in (gpufeed.DataLoader, data.DataLoader)
    )
    assert_same(ours, theirs, LEVEL)


def test_huge_images_are_made_a_piece_at_a_time(files, monkeypatch):
    monkeypatch.setattr("gpufeed.planning.sizing.piece_bytes", lambda device: 30_000)
    assert_like_stock(lambda path: CROPPED(rgb(path)), files.photos, BOTH)


def test_a_batch_that_finds_no_shared_memory_goes_through_the_pipe(files, monkeypatch):
    monkeypatch.setattr("gpufeed.swap.recording.sending._ROOM", 2**60)
    assert_like_stock(opens_and_transforms, files.photos, BOTH, num_workers=1)


UNGUARDED = """
import multiprocessing, sys, gpufeed
from PIL import Image
from torchvision import transforms

multiprocessing.set_start_method("spawn")

if __name__ == "__main__":
    print("this guards nothing", file=sys.stderr)

class Photos:
    def __len__(self):
        return len(sys.argv) - 1

    def __getitem__(self, index):
        with open(sys.argv[1 + index], "rb") as file:
            return transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])(Image.open(file))

loader = gpufeed.DataLoader(Photos(), 4, num_workers=2)
print(sum(map(len, loader)), *loader.explain().accelerated, "cannot start" in str(loader.explain()))
"""


def test_a_script_without_a_guard_runs_under_spawn(files, tmp_path):
    (tmp_path / "train.py").write_text(UNGUARDED)
    assert run_python(tmp_path / "train.py", *files.photos).split() == [str(COUNT), *BOTH, "True"]


def test_a_dataset_that_no_spawned_worker_could_find_runs_here(files):
    dataset = Calls(lambda path: SQUARE(rgb(path)), files.photos)
    loader = gpufeed.DataLoader(dataset, 4, num_workers=2, multiprocessing_context="spawn", collate_fn=torch.stack)
    assert "without lambdas" in str(loader.explain())
    assert_same(list(loader), list(data.DataLoader(dataset, 4)), LEVEL)
