import pytest
import torch
from torch.utils import data

import gpufeed
from gpufeed import Pipeline
from gpufeed import transforms as T
from tests.support.pipelines import COUNT, FIELDS, array_source, augmentations, indices_of

lightning = pytest.importorskip("lightning")
from tests.support.training import Recorder, trainer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def make_loader(**arguments):
    return gpufeed.DataLoader(Pipeline(array_source(), augmentations(), output=FIELDS), 4, **arguments)


def test_lightning_fits_validates_and_predicts(tmp_path):
    model, runner = Recorder(), trainer(tmp_path, max_epochs=2)
    runner.fit(model, make_loader(shuffle=True, seed=0), make_loader())
    reference = make_loader(shuffle=True, seed=0)
    assert model.epochs == [indices_of(reference), indices_of(reference)]
    runner.validate(model, make_loader(), verbose=False)
    assert model.validated == list(range(COUNT)) * 3
    assert torch.cat(runner.predict(model, make_loader(engine="resident", cache=True))).tolist() == list(range(COUNT))


def test_lightning_trains_on_the_stock_loaders_batches(tmp_path):
    def steps(loader_class):
        torch.manual_seed(0)
        model, dataset = Recorder(), data.TensorDataset(torch.rand(20, 2), torch.arange(20))
        trainer(tmp_path, max_epochs=3).fit(model, loader_class(dataset, 6, shuffle=True), loader_class(dataset, 6))
        return model.steps

    assert steps(gpufeed.DataLoader) == steps(data.DataLoader)


def test_lightning_resumes_exactly_in_mid_epoch_and_at_an_epochs_end(tmp_path):
    checkpoints = lightning.pytorch.callbacks.ModelCheckpoint
    every_step = checkpoints(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = Recorder()
    runner = trainer(tmp_path, max_epochs=3, callbacks=[every_step, checkpoints(tmp_path, "{epoch}", save_top_k=-1)])
    runner.fit(whole, make_loader(shuffle=True, seed=0))
    for name, done in (("step=2", 2), ("step=6", 6), ("step=9", 9), ("epoch=0", 6), ("epoch=1", 12)):
        model = Recorder()
        trainer(tmp_path, max_epochs=3).fit(
            model, make_loader(shuffle=True, seed=0), ckpt_path=tmp_path / f"{name}.ckpt"
        )
        assert model.steps == whole.steps[done:], name


def checkpointed_run(folder, model, loaders):
    every_step = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer(folder, max_epochs=3, callbacks=[every_step]).fit(model, loaders)
    return model.steps


class TwoLoaders(Recorder):
    def training_step(self, batch, number):
        return super().training_step([batch["long"][0], torch.cat([batch["long"][-1], batch["short"][-1]])], number)


def test_lightning_resumes_a_dict_of_loaders_of_which_one_is_cycled(tmp_path):
    def loaders():
        short = gpufeed.DataLoader(data.TensorDataset(torch.arange(8)), 4, shuffle=True, seed=1)
        return {"long": make_loader(shuffle=True, seed=0), "short": short}

    whole = checkpointed_run(tmp_path, TwoLoaders(), loaders())
    for done in (2, 3, 6, 9, 10, 11, 12):
        model = TwoLoaders()
        trainer(tmp_path, max_epochs=3).fit(model, loaders(), ckpt_path=tmp_path / f"step={done}.ckpt")
        assert model.steps == whole[done:], done


class Stream(data.IterableDataset):
    def __len__(self):
        return 12

    def __iter__(self):
        return ((torch.ones(1), index) for index in torch.randperm(12))


class Estimates(Recorder):
    """Lightning then sets its loaders up before it reads the checkpoint, and never gives them their states."""

    loader_states = ()

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return super().configure_optimizers()

    def on_load_checkpoint(self, checkpoint):
        self.loader_states = checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]

    def on_train_start(self):
        for state in self.loader_states:
            self.trainer.train_dataloader.load_state_dict(state)


@pytest.mark.parametrize("module", [Recorder, Estimates])
@pytest.mark.parametrize("stream", [False, True])
def test_lightning_resumes_streams_and_after_estimating_its_steps_with_the_documented_hooks(tmp_path, module, stream):
    def loader():
        return gpufeed.DataLoader(Stream(), 2, seed=0) if stream else make_loader(shuffle=True, seed=0)

    whole = checkpointed_run(tmp_path, module(), loader())
    for done in (2, 6, 9):
        model = module()
        trainer(tmp_path, max_epochs=3).fit(model, loader(), ckpt_path=tmp_path / f"step={done}.ckpt")
        assert model.steps == whole[done:], done


def test_the_loader_that_accelerate_builds_gives_the_same_batches():
    accelerate = pytest.importorskip("accelerate")
    pipeline = Pipeline(array_source(), [T.CenterCrop(16), T.Normalize([0.5], [0.2])], output={"dict": True})
    loader = gpufeed.DataLoader(data.Subset(pipeline, range(3, 20)), 4)
    torch.testing.assert_close(list(accelerate.Accelerator(cpu=True).prepare(loader)), list(loader))
