"""A UNet on paired weather arrays.

`.cpu()` and `.item()` in each step make the host wait for the GPU, and then the GPU for the host. Here the sums stay on
the device until the epoch ends. One draw crops and flips the input and the target alike.
"""

import argparse

import numpy as np
import torch
from torch import nn

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed import transforms as T


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(4, 32, 3, padding=1), nn.ReLU())
        self.middle = nn.Sequential(nn.Conv2d(32, 64, 3, 2, 1), nn.ReLU(), nn.ConvTranspose2d(64, 32, 2, 2))
        self.last = nn.Conv2d(64, 1, 3, padding=1)

    def forward(self, x):
        skip = self.first(x)
        return self.last(torch.cat([skip, self.middle(skip)], 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()

    forecast = np.random.default_rng(0).standard_normal((96, 4, 80, 80), np.float32)
    rain = np.maximum(forecast[:, :1] + forecast[:, 1:2], 0)
    # The path of a .npy file may stand in each array's place.
    fields = {"input": {"data": forecast, "kind": "map"}, "target": {"data": rain, "kind": "map"}}
    pipeline = Pipeline(sources.Arrays(fields), [T.RandomCrop(64), T.RandomHorizontalFlip()])
    loader = gpufeed.DataLoader(pipeline, batch_size=8, shuffle=True, seed=0)
    plan = loader.explain()
    print(plan)

    torch.manual_seed(0)
    model = UNet().to(plan.device)
    optimiser = torch.optim.Adam(model.parameters(), 0.003)
    for epoch in range(args.epochs):
        total, worst = 0, torch.zeros((), device=plan.device)
        for inputs, target in loader:
            output = model(inputs)
            loss = nn.functional.mse_loss(output, target)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.detach()
            worst = torch.maximum(worst, (output.detach() - target).abs().max())
        print(f"epoch {epoch}: loss {total.item() / len(loader):.4f}, worst error {worst.item():.2f}")
    print(loader.stats)


if __name__ == "__main__":
    main()
