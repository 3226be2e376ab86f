"""Each private name of another library, against the real library. One that has gone fails here, by its name."""

import multiprocessing
import sys

import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision.transforms import v2

from gpufeed.base import private


class Pinnable:
    def pin_memory(self):
        return "pinned"


def test_pinning_reaches_into_a_batch():
    assert private.pinned({"a": [Pinnable(), "text"]}) == {"a": ["pinned", "text"]}


def test_the_table_of_collate_functions_is_the_one_in_use(monkeypatch):
    monkeypatch.setitem(private.collate_functions(), Pinnable, lambda batch, **_: len(batch))
    assert data.default_collate([Pinnable()] * 3) == 3


def test_workers_end_at_once_and_a_persistent_loader_starts_new_ones():
    before = set(multiprocessing.active_children())
    loader = data.DataLoader(range(4), num_workers=1, persistent_workers=True)
    batches = iter(loader)
    private.end_workers(batches)
    assert set(multiprocessing.active_children()) <= before
    private.forget_iterator(loader)
    assert torch.cat(list(loader)).tolist() == [0, 1, 2, 3]


@pytest.mark.skipif(not torch.version.cuda, reason="this build of torch has no CUDA")
def test_torch_can_be_asked_for_a_context():
    assert callable(torch._C._cuda_hasPrimaryContext)


def test_an_abandoned_dali_pipeline_is_neither_collected_nor_stopped():
    pipeline = pytest.importorskip("nvidia.dali").Pipeline(1, 1, None)
    references = sys.getrefcount(pipeline)
    assert pipeline in [listed() for listed in pipeline._pipes]
    private.abandon_dali_pipeline(pipeline)
    assert sys.getrefcount(pipeline) == references + 1
    assert pipeline not in [listed() for listed in pipeline._pipes]


def test_a_modules_members_are_what_its_getattr_gives():
    module = torch.nn.Sequential(torch.nn.ReLU())
    module.register_buffer("scale", torch.ones(1))
    members = private.module_members(module)
    assert members.keys() == {"0", "scale"}
    assert all(member is getattr(module, name) for name, member in members.items())


def test_the_fill_is_the_one_that_torchvision_uses():
    pad = v2.Pad(1, fill=7)
    pad.fill = 9
    assert private.fills(pad)["others"] == pad(torch.zeros(1, 1, 1))[0, 0, 0] == 7


def test_the_ratio_is_the_one_from_which_torchvision_draws():
    torch.testing.assert_close(private.log_ratio(v2.RandomResizedCrop(4, ratio=(1, 2))), torch.tensor([1.0, 2]).log())


class Silent(data.IterableDataset):
    def __init__(self):
        self.go = multiprocessing.Event()

    def __len__(self):
        return 7

    def __iter__(self):
        self.go.wait()
        yield 0


def test_a_woken_iterator_stops_waiting_for_its_workers():
    dataset = Silent()
    batches = iter(data.DataLoader(dataset, num_workers=1))
    private.wake(batches)
    with pytest.raises(TypeError):
        next(batches)
    dataset.go.set()
    private.end_workers(batches)


def test_a_loader_remembers_the_length_that_its_stream_reported():
    loader = data.DataLoader(Silent(), 2)
    assert (private.reported_length(loader), len(loader), private.reported_length(loader)) == (None, 4, 7)


def test_both_versions_of_auto_augment_hold_their_pairs():
    from torchvision import transforms

    old, new = (module.AutoAugment(transforms.AutoAugmentPolicy.SVHN) for module in (transforms, transforms.v2))
    assert private.learned_pairs(old) == private.learned_pairs(new)
    assert private.learned_pairs(new)[0] == (("ShearX", 0.9, 4), ("Invert", 0.2, None))


def test_a_shuffle_buffer_is_found_anywhere_in_a_hugging_face_stream():
    datasets = pytest.importorskip("datasets")
    stream = datasets.Dataset.from_dict({"x": [1, 2]}).to_iterable_dataset()
    mixed = datasets.interleave_datasets([stream, stream.shuffle(0).map(dict)]).take(1)
    assert [private.has_shuffle_buffer(one) for one in (mixed, stream.map(dict), [1])] == [True, False, False]


def test_a_hugging_face_dataset_keeps_its_selection_apart_from_its_table():
    dataset = pytest.importorskip("datasets").Dataset.from_dict({"x": [1, 2, 3]})
    assert (private.selected_rows(dataset), private.selected_rows(dataset.select([2, 0])).to_pylist()) == (None, [2, 0])


def test_a_watched_tensor_is_asked_for_its_sizes():
    class Asked(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            return function(torch.ones(4, 5), *args[1:])

    tensor = private.watched_tensor(Asked, torch.zeros(2))
    assert tensor.size() == (4, 5) and tensor.sum() == 20
    assert private.unwatched_tensor(torch.zeros(2).as_subclass(Asked), torch.Tensor).tolist() == [0, 0]
    private.exchange_tensors(tensor, torch.arange(3))
    assert (type(tensor), tensor.tolist()) == (torch.Tensor, [0, 1, 2])


def test_shared_bytes_are_shared():
    block = private.shared_bytes(100)
    assert block.is_shared() and (block.dtype, block.shape) == (torch.uint8, (100,))


def test_v2_finds_its_kernels_in_a_table():
    assert private.v2_kernels(v2.functional.resize)[torch.Tensor] is v2.functional.resize_image


def test_collating_takes_other_functions():
    assert private.collated([{"a": 1}, {"a": 2}], {int: lambda values, **_: sum(values)}) == {"a": 3}


def test_pillow_holds_an_images_pixels_mode_and_size():
    image = Image.new("L", (2, 3))
    assert vars(image)[private.pillows_core_name()] is image.im
    private.describe_image(image, "RGB", (4, 5))
    assert (image.mode, image.size) == ("RGB", (4, 5))


def test_a_tensors_version_counts_the_writes_through_its_views():
    tensor = torch.zeros(2)
    before = private.version_of(tensor)
    tensor.detach()[0] = 1
    assert private.version_of(tensor) == before + 1
    with torch.inference_mode():
        assert private.version_of(torch.zeros(2)) == 0


def test_an_edit_replaces_a_part_of_a_table_that_has_a_shallow_copy():
    frame = pytest.importorskip("pandas", minversion="3").DataFrame({"a": [1.0], "b": [2]})
    shallow, parts = frame.copy(deep=False), private.table_parts(frame)
    before = [getattr(*part) for part in parts]
    frame.loc[0, "a"] = 5
    assert shallow.a[0] == 1
    assert any(getattr(*part) is not old for part, old in zip(parts, before, strict=True))
