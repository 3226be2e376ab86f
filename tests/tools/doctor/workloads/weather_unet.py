"""A UNet on paired weather arrays, with `.cpu()` and `.item()` inside the loop."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(4, 32, 3, padding=1), nn.ReLU())
        self.middle = nn.Sequential(nn.Conv2d(32, 64, 3, 2, 1), nn.ReLU(), nn.ConvTranspose2d(64, 32, 2, 2))
        self.last = nn.Conv2d(64, 1, 3, padding=1)

    def forward(self, x):
        skip = self.first(x)
        return self.last(torch.cat([skip, self.middle(skip)], 1))


device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
forecast = torch.randn(128, 4, 64, 64)
loader = DataLoader(TensorDataset(forecast, forecast.mean(1, keepdim=True)), batch_size=8, shuffle=True)
model = UNet().to(device)
optimiser = torch.optim.Adam(model.parameters())

for _ in range(1000):
    total, predictions = 0.0, []
    for inputs, target in loader:
        output = model(inputs.to(device))
        loss = nn.functional.mse_loss(output, target.to(device))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        predictions.append(output.detach().cpu().numpy())  # host_sync
        total += loss.item()  # host_sync
