"""An MLP on a table, in batches of 10,000.

torch's loader calls `__getitem__` once for each row, which takes far longer than the step. gpufeed sees that this
Dataset only indexes two tensors, keeps them on the device, and gathers whole batches there.
For several GPUs, see ddp.py.
"""

import argparse

import torch
from torch import nn
from torch.utils.data import Dataset

import gpufeed


class Rows(Dataset):
    def __init__(self, features, target):
        self.features, self.target = features, target

    def __len__(self):
        return len(self.features)

    def __getitem__(self, index):
        return self.features[index], self.target[index]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--rows", type=int, default=100_000)
    args = parser.parse_args()

    torch.manual_seed(0)
    features = torch.randn(args.rows, 50)
    dataset = Rows(features, features[:, :3].sum(1, keepdim=True))
    # Built once: each pass is shuffled anew. Batches arrive on the device, so the loop needs no `.to`.
    loader = gpufeed.DataLoader(dataset, batch_size=10_000, shuffle=True, device="auto", cache=True)
    plan = loader.explain()
    print(plan)

    model = nn.Sequential(nn.Linear(50, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1))
    model.to(plan.device)
    optimiser = torch.optim.Adam(model.parameters(), 0.003)
    for epoch in range(args.epochs):
        total = 0
        for x, y in loader:
            loss = nn.functional.mse_loss(model(x), y)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.detach()
        print(f"epoch {epoch}: loss {total / len(loader):.4f}")
    print(loader.stats)


if __name__ == "__main__":
    main()
