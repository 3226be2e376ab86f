"""What every engine and backend must do. A test module subclasses this, with the fixtures `device` and `backend`."""

import gc
import json
import multiprocessing
import threading

import pytest
import torch
from torch.utils import data

from gpufeed import transforms as T
from tests.support.pipelines import COUNT, WAYS, assert_same, indices_of, loader_for, write_folder


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("gpufeed")]


def running():
    return {*our_threads(), *multiprocessing.active_children()}


def draws_by_position(way):
    """A plain Dataset draws from its worker's generators instead, one number after another."""
    return WAYS[way][0] != "plain"


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
class Contract:
    @pytest.fixture
    def folder(self, tmp_path):
        write_folder(tmp_path)
        return tmp_path

    @pytest.fixture(params=WAYS)
    def way(self, request):
        if "dali" in request.param:
            pytest.importorskip("nvidia.dali")
        return request.param

    @pytest.fixture
    def make(self, way, folder, device, backend, monkeypatch):
        def build(**arguments):
            with monkeypatch.context() as patched:  # other loaders, such as references, keep the default
                patched.setenv("GPUFEED_BACKEND", backend)
                loader = loader_for(way, folder, device=device, **arguments)
            if draws_by_position(way):
                assert loader._resources.planner.plan(loader, None).backend == backend
            return loader

        return build

    def test_each_sample_comes_once_an_epoch_with_its_own_label(self, make, device):
        loader = make(shuffle=True)
        for _ in range(2):
            batches = list(loader)
            assert sorted(indices_of(batches)) == list(range(COUNT))
            assert [len(batch[0]) for batch in batches] == [4] * 5 + [2]
            assert len(loader) == len(batches)
            for batch in batches:
                images, labels, index = batch
                assert type(batch) is list
                assert {field.device.type for field in batch} == {device}
                assert (images.dtype, images.shape[1:], images.is_contiguous()) == (torch.float32, (3, 32, 32), True)
                assert labels.tolist() == (index * 3 // COUNT).tolist() == images.mean((2, 3)).argmax(1).tolist()

    def test_a_seed_fixes_the_batches_whatever_the_threads_or_workers(self, make, way):
        crop = T.RandomCrop(32, padding=2) if draws_by_position(way) else T.CenterCrop(32)
        steps = [T.Resize(128), crop]  # large enough to be worth threads
        one, three = (make(transforms=steps, shuffle=True, seed=3, num_workers=count) for count in (1, 3))
        if str(one.explain()) == str(three.explain()):
            pytest.skip("it runs on the loop's thread")
        before = torch.get_rng_state()
        for _ in range(2):
            assert_same(one, three)
        assert torch.equal(before, torch.get_rng_state())

    def test_epochs_and_seeds_differ_and_do_not_add_up(self, make):
        def images(seed, epoch):
            loader = make(seed=seed)
            loader.set_epoch(epoch)
            return next(iter(loader))[0]

        assert not torch.equal(images(1, 0), images(1, 1))
        assert not torch.equal(images(1, 0), images(0, 1))

    def test_a_sample_that_comes_twice_gets_two_draws(self, make):
        images = next(iter(make(sampler=[5] * 4, seed=0)))[0]
        assert len({image.cpu().numpy().tobytes() for image in images}) == 4

    def test_draws_do_not_depend_on_the_batch_size(self, make):
        small, large = (torch.cat([batch[0] for batch in make(seed=1, batch_size=size)]) for size in (3, 8))
        assert_same([[small]], [[large]], levels=0.5)

    @pytest.mark.parametrize("on", ["loader", "sampler"])
    def test_set_epoch_names_the_pass_even_after_iter(self, make, on):
        loader = make(shuffle=True, seed=0)
        epochs = [list(loader) for _ in range(3)]
        for epoch in (1, 1, 0):
            batches = iter(loader)
            (loader if on == "loader" else loader.sampler).set_epoch(epoch)
            assert_same(batches, epochs[epoch])
        assert_same(loader, epochs[1])

    def test_only_a_pass_that_delivers_uses_up_an_epoch(self, make):
        reference, loader = make(shuffle=True, seed=0), make(shuffle=True, seed=0)
        epochs = [list(reference) for _ in range(3)]
        iter(loader)
        assert_same([next(iter(loader))], epochs[0][:1])
        outer = iter(loader)
        first = next(outer)
        assert_same(loader, epochs[2])
        assert_same([first, *outer], epochs[1])

    def test_batches_belong_to_the_caller(self, make):
        loader = make(transforms=[T.CenterCrop(40)], output={"dtype": "uint8"})
        kept = list(loader)
        copies = [[field.clone() for field in batch] for batch in kept]
        for batch, copy in zip(loader, copies, strict=True):
            assert_same([batch], [copy])
            for field in batch:
                field.zero_()
        assert_same(loader, copies)
        assert_same(kept, copies)

    def test_editing_a_batch_leaves_the_backward_pass_of_another_alone(self, make, way, device):
        if WAYS[way][0] == "plain":
            pytest.skip("its own code makes the tensors, under the caller's mode, as with the stock loader")
        with torch.inference_mode():
            first, second, *_ = make(seed=0)
        weight = torch.ones((), device=device, requires_grad=True)
        loss = (first[0] * weight).sum()
        second[0].mul_(2)
        loss.backward()
        torch.testing.assert_close(weight.grad, first[0].sum())

    @pytest.mark.parametrize("seed", [None, 4])
    @pytest.mark.parametrize("stop", [1, 3, 6])
    def test_a_pass_resumes_exactly(self, make, way, seed, stop):
        steps = None if draws_by_position(way) else [T.CenterCrop(32)]
        loader = make(transforms=steps, shuffle=True, seed=seed)
        list(loader)
        batches = iter(loader)
        for _ in range(stop):
            next(batches)
        state, generator = json.loads(json.dumps(loader.state_dict())), torch.get_rng_state()
        expected = [rest for rest in (list(batches), list(loader)) if rest]
        resumed = make(transforms=steps, shuffle=True, seed=seed)
        resumed.load_state_dict(state)
        torch.set_rng_state(generator)
        for rest in expected:
            assert_same(resumed, rest)

    @pytest.mark.parametrize("dtype", ["float16", "bfloat16", "uint8"])
    @pytest.mark.parametrize("channels_last", [False, True])
    def test_output_dtype_and_layout_apply_to_images_alone(self, make, dtype, channels_last):
        steps = [T.RandomResizedCrop(64), T.RandomHorizontalFlip()]
        expected = next(iter(make(transforms=steps, seed=0)))[0]
        output = {"dtype": dtype, "channels_last": channels_last, "dict": True}
        batch = next(iter(make(transforms=steps, seed=0, output=output)))
        assert (batch["image"].dtype, batch["label"].dtype) == (getattr(torch, dtype), torch.int64)
        assert batch["image"].is_contiguous(memory_format=torch.channels_last) == channels_last
        assert batch["image"].is_contiguous() != channels_last
        assert_same([[batch["image"] / (255 if dtype == "uint8" else 1)]], [[expected]], levels=0.5)

    def test_abandoned_passes_and_dropped_loaders_leave_no_thread_or_worker(self, make):
        gc.collect()
        before = running()
        gc.disable()
        try:
            loader = make(seed=0, sampler=[0, 1] * 2000)
            for _ in range(3):
                next(iter(loader))
            assert running() <= before
            loader = make(seed=0)
            list(loader)
            del loader
            assert running() <= before
        finally:
            gc.enable()

    def test_close_ends_live_passes_and_the_loader_works_again(self, make):
        gc.collect()
        before = running()
        with make(seed=0) as loader:
            batches = iter(loader)
            next(batches)
        assert running() <= before
        with pytest.raises(Exception, match="closed"):
            next(batches)
        assert indices_of(loader) == list(range(COUNT))

    def test_stats_count_what_was_delivered(self, make):
        loader = make()
        list(loader)
        batches = iter(loader)
        next(batches)
        assert (loader.stats.batches, loader.stats.samples) == (7, COUNT + 4)
        assert 0 < loader.stats.wait_share <= 1
        assert loader.stats.samples_per_s > 0

    def test_a_small_model_learns(self, make, device):
        torch.manual_seed(0)
        layers = torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten(), torch.nn.Linear(12, 3)
        model = torch.nn.Sequential(*layers).to(device)
        optimizer, loader = torch.optim.Adam(model.parameters(), lr=0.1), make(shuffle=True, batch_size=8)
        for _ in range(10):
            for images, labels, _ in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
        assert all(torch.equal(model(images).argmax(1), labels) for images, labels, _ in loader)

    def test_it_agrees_with_another_engine_on_the_cpu_in_every_epoch(self, make, way, folder, device):
        steps = [T.Resize(64), T.RandomResizedCrop(28), T.RandomHorizontalFlip(), T.ColorJitter(0.2, hue=0.05)]
        arguments = {"shuffle": True, "seed": 2 if draws_by_position(way) else None}
        loader = make(transforms=steps, **arguments)
        if draws_by_position(way):
            first, second = ("streamed", "resident") if WAYS[way][0] == "arrays" else ("torch", "workers-pipeline")
            reference = loader_for(second if (way, device) == (first, "cpu") else first, folder, steps, **arguments)
        else:
            reference = data.DataLoader(loader.dataset, 4, shuffle=True, collate_fn=loader.collate_fn)
        for epoch in range(3):
            torch.manual_seed(epoch)
            expected = list(reference)
            torch.manual_seed(epoch)
            assert_same(loader, expected, levels=1)
