"""Loops of many shapes. A comment marks each line that a test looks for."""

import logging
import threading

import accelerate
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchvision import tv_tensors

import gpufeed

rows = torch.ones(20, 3)
loader = DataLoader(rows, 4)
model = torch.nn.Linear(3, 1)
optimiser = torch.optim.Adam(model.parameters())
device = torch.device("cpu")


def train(batch, model=model):
    loss = model(batch).mean()
    loss.backward()
    optimiser.step()
    return loss.detach()


def evaluate():
    for batch in loader:
        model(batch)


class Syncing:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.tensor(rows[index].tolist())


class Wrapping(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield batch * 2


class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows)


rows.to(torch.float64)  # dropped
model.to(device)
kept = iter(loader)
next(kept)
assert isinstance(kept, torch.utils.data.dataloader._BaseDataLoaderIter) and len(kept) == 5
assert isinstance(tv_tensors.Image(rows).to(torch.float64), tv_tensors.Image)
assert "Uninitialized" in repr(torch.nn.LazyLinear(3).to(device).cpu().weight)
assert torch.vmap(lambda row: row.cpu() * 2)(rows).sum() == rows.to_sparse().cpu().sum() * 2

for batch in DataLoader(Syncing(), 4):  # calls
    batch.to(device, non_blocking=True)  # dropped
    loss = train(batch.to(device))
    loss.item()  # sync
    (loss + 1).tolist()  # sync
    (loss + 1).numpy()  # sync
    (loss + 1).cpu().detach().numpy()  # sync
    (loss + 1).to("cpu").item()  # sync
    np.asarray(loss + 1)  # sync
    float(loss)  # sync
    print(loss)  # sync
    text = f"{loss:.3f}"  # sync
    logging.warning("%s", loss)  # sync
    assert loss < 1e9  # sync

for batch in Wrapping(rows, 4):  # subclass
    assert torch.equal(batch, rows[:4] * 2)
for (batch,) in gpufeed.DataLoader(torch.utils.data.TensorDataset(rows), 4, engine="workers"):  # ours
    train(batch)
for batch in DataLoader(Stream(), 4):  # iterable
    train(batch)
for batch in accelerate.Accelerator(cpu=True).prepare(DataLoader(rows, 4)):  # accelerate
    train(batch)

compiled = torch.compile(lambda batch: model(batch.to(device)), backend="eager", fullgraph=True)
for batch in DataLoader(rows, 4):  # compiled
    train(batch, compiled)

other = DataLoader(rows, 4)
for first, second in zip(loader, other, strict=True):  # zipped
    train(first + second)

peeked = DataLoader(rows, 4)
for _ in range(5):
    train(next(iter(peeked)))  # peeks

phases = {phase: DataLoader(rows, 4) for phase in ("train", "validate")}
for _ in range(2):
    for phase, phase_loader in phases.items():
        for batch in phase_loader:  # phases
            if phase == "train":
                train(batch)

for _ in range(2):
    for step, batch in enumerate(loader):
        train(batch)
        if step in (1, 2):
            evaluate()  # nested
        if step == len(loader) - 1:
            evaluate()
    evaluate()

thread = threading.Thread(target=evaluate)
thread.start()
thread.join()
