"""A Lightning module that notes what it is given."""

import lightning
import torch


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.epochs, self.steps, self.validated = [], [], []

    def on_train_epoch_start(self):
        self.epochs.append([])

    def training_step(self, batch, _):
        if not self.epochs:  # a resumed epoch has no start
            self.epochs.append([])
        self.epochs[-1] += batch[-1].tolist()
        self.steps.append((batch[-1].tolist(), batch[0].sum().item()))
        return (batch[0] * self.weight).mean()

    def validation_step(self, batch, _):
        self.validated += batch[-1].tolist()

    def predict_step(self, batch, _):
        return batch[-1]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def trainer(folder, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options.setdefault("enable_checkpointing", "callbacks" in options)
    return lightning.Trainer(default_root_dir=folder, accelerator="cpu", num_sanity_val_steps=0, **quiet, **options)
