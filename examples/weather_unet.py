"""A UNet on weather arrays in an HDF5 file. See docs/guides/weather.md."""

from pathlib import Path

import sample_data
import torch
from torch import nn

import gpufeed


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(4, 32, 3, padding=1), nn.ReLU())
        self.middle = nn.Sequential(nn.Conv2d(32, 64, 3, 2, 1), nn.ReLU(), nn.ConvTranspose2d(64, 32, 2, 2))
        self.last = nn.Conv2d(64, 1, 3, padding=1)

    def forward(self, x):
        skip = self.first(x)
        return self.last(torch.cat([skip, self.middle(skip)], 1))


file, weather = Path(__file__).with_suffix(".yaml"), sample_data.weather() / "weather.h5"
paths = {"source.fields.input.path": weather, "source.fields.target.path": weather}
train, val = gpufeed.load(file, "train", paths), gpufeed.load(file, "val", paths)
print("fitted means:", [round(mean) for mean in train.dataset.fitted["normalize"]["input"]["mean"]])

torch.manual_seed(0)
model = UNet().to(train.explain().device)
optimizer = torch.optim.Adam(model.parameters(), 0.003)
for epoch in range(2):
    for inputs, target in train:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), target).backward()
        optimizer.step()

    with torch.no_grad():  # the sum stays on the device: an .item() for each batch would make the host wait for it
        total = sum(nn.functional.mse_loss(model(inputs), target) for inputs, target in val)
    print(f"epoch {epoch}: loss {total / len(val):.3f} on the last {len(val.dataset)} days")
