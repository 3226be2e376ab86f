"""`gpufeed.patch()`: torch's loader is ours, and all that a script could do with it still works."""

import copy
import os
import pickle

import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import gpufeed
from tests.support.swapping import assert_same, write_photos

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

ROWS = data.TensorDataset(torch.arange(40.0).reshape(20, 2), torch.arange(20))


class Doubling(DataLoader):
    def __init__(self, dataset, factor=2, **arguments):
        self.device = "its own"
        super().__init__(dataset, **arguments)
        self.factor = factor

    def __iter__(self):
        return ([self.factor * part for part in batch] for batch in super().__iter__())


class ByName(DataLoader):
    def __init__(self, *arguments, **keywords):
        DataLoader.__init__(self, *arguments, **keywords)


class OwnIterator(DataLoader):
    def _get_iterator(self):
        return iter(["its own"])


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(5))


@pytest.fixture
def patched():
    with gpufeed.patch():
        yield


def shuffled(build):
    torch.manual_seed(0)
    loader = build(ROWS, batch_size=6, shuffle=True)
    return loader, [list(loader), list(loader), torch.rand(1)]


@pytest.mark.parametrize(
    "spelling",
    [
        "DataLoader",
        "data.DataLoader",
        "torch.utils.data.dataloader.DataLoader",
        "DataLoader[int]",
        "Doubling",
        "ByName",
    ],
)
def test_every_spelling_is_fast_and_gives_the_stock_batches(spelling):
    stock, expected = shuffled(eval(spelling))
    with gpufeed.patch():
        loader, found = shuffled(eval(spelling))
        assert isinstance(loader, type(stock)) and isinstance(stock, data.DataLoader)
    assert isinstance(loader, gpufeed.DataLoader) and type(loader).__name__ == type(stock).__name__
    assert "gather" in loader.explain().accelerated
    torch.testing.assert_close(found, expected)


def test_a_subclass_from_after_the_patch_is_swapped_unless_it_iterates_by_itself(patched):
    class Later(data.DataLoader):
        pass

    assert "gather" in Later(ROWS).explain().accelerated
    assert type(OwnIterator(ROWS)) is OwnIterator and list(OwnIterator(ROWS)) == ["its own"]


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
@pytest.mark.parametrize("cls", [DataLoader, Doubling])
def test_a_swapped_loader_can_be_copied(patched, cls, clone):
    loader = cls(ROWS, batch_size=6)
    twin = clone(loader)
    assert type(twin) is type(loader) and "gather" in twin.explain().accelerated
    torch.testing.assert_close(list(twin), list(loader))


def test_our_own_inner_loaders_stay_stock():
    with gpufeed.patch(cache=True):
        assert list(DataLoader(Stream(), None, num_workers=1)) == [0, 1, 2, 3, 4]
        assert torch.cat(list(DataLoader(range(5), 2))).tolist() == [0, 1, 2, 3, 4]


def test_the_options_fill_in_what_a_loader_does_not_say():
    with gpufeed.patch(device="meta"), gpufeed.patch(cache=True):
        for cls in DataLoader, gpufeed.DataLoader:
            loader = cls(ROWS, 4)
            assert next(iter(loader))[0].is_meta and loader.cache
        assert next(iter(gpufeed.DataLoader(ROWS, device="cpu")))[0].is_cpu


def test_a_with_block_leaves_nothing_behind():
    before = dict(os.environ)
    with gpufeed.patch():
        assert os.environ != before
    assert type(DataLoader(ROWS)) is DataLoader and os.environ == before


def test_accelerate_prepares_a_fast_loader(patched):
    accelerate = pytest.importorskip("accelerate")
    loader = accelerate.Accelerator(cpu=True).prepare(DataLoader(ROWS, 6))
    assert "gather" in loader.explain().accelerated
    assert torch.cat([labels for _, labels in loader]).tolist() == list(range(20))
    assert torch.cat([labels for _, labels in accelerate.skip_first_batches(loader, 2)]).tolist() == list(range(12, 20))


def test_accelerate_prepares_a_fast_loader_over_images_with_a_collate_fn(tmp_path):
    accelerate, vision = pytest.importorskip("accelerate"), pytest.importorskip("torchvision")
    write_photos(tmp_path)
    steps = vision.transforms.Compose([vision.transforms.Resize((9, 9)), vision.transforms.ToTensor()])
    arguments = {"dataset": vision.datasets.ImageFolder(tmp_path, steps), "batch_size": 4, "collate_fn": list}
    expected = list(DataLoader(**arguments))
    with gpufeed.patch():
        loader = accelerate.Accelerator(cpu=True).prepare(DataLoader(**arguments))
    assert loader.explain().accelerated == ("decode", "transforms")
    assert_same(list(loader), expected, 1 / 255)


class Tokens(data.Dataset):
    def __init__(self):
        self.ids = torch.randint(30, (16, 5), generator=torch.Generator().manual_seed(0))
        self.labels = torch.arange(16) % 2

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        return {"input_ids": self.ids[index], "labels": self.labels[index]}


@pytest.mark.parametrize("workers", [0, 1])
def test_transformers_trainer_is_fast_and_learns_the_same_weights(workers, tmp_path):
    transformers = pytest.importorskip("transformers")

    def trained():
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=30, **sizes))
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=4, num_train_epochs=2, use_cpu=True, report_to=[], save_strategy="no"
        )
        arguments.dataloader_num_workers = workers
        trainer = transformers.Trainer(model, arguments, train_dataset=Tokens())
        trainer.train()
        return model.state_dict(), trainer.get_train_dataloader()

    expected, _ = trained()
    with gpufeed.patch():
        weights, loader = trained()
    torch.testing.assert_close(weights, expected)
    assert loader.explain().accelerated == ("gather",)


def test_lightning_trains_alike_and_its_checkpoints_resume_without_the_patch(tmp_path):
    pytest.importorskip("lightning")
    from tests.support.training import Recorder, trainer

    class Model(Recorder):
        def train_dataloader(self):
            return DataLoader(ROWS, 6, shuffle=True)

        def predict_dataloader(self):  # Lightning builds this one again
            return Doubling(ROWS, 3, batch_size=6)

    def fitted(epochs, **more):
        torch.manual_seed(0)
        model, runner = Model(), trainer(tmp_path, max_epochs=epochs)
        runner.fit(model, **more)
        return model, runner

    with gpufeed.patch():
        model, runner = fitted(2)
        assert "gather" in runner.train_dataloader.explain().accelerated
        runner.save_checkpoint(tmp_path / "last.ckpt")
        assert torch.cat(runner.predict(model)).tolist() == list(range(0, 60, 3))
        assert "gather" in runner.predict_dataloaders.explain().accelerated
    assert model.steps == fitted(2)[0].steps
    assert len(fitted(3, ckpt_path=tmp_path / "last.ckpt")[0].steps) == 4
