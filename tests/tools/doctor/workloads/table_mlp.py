"""An MLP on a table: one Python call per row, a loader rebuilt each epoch, and a `.to` whose result is dropped."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Rows(Dataset):
    def __init__(self, features, target):
        self.features, self.target = features, target

    def __len__(self):
        return len(self.features)

    def __getitem__(self, index):
        return self.features[index], self.target[index]


device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
features = torch.randn(50_000, 50)
dataset = Rows(features, features[:, :3].sum(1, keepdim=True))
model = nn.Sequential(nn.Linear(50, 32), nn.ReLU(), nn.Linear(32, 1)).to(device)
optimiser = torch.optim.Adam(model.parameters())

for _ in range(1000):
    loader = DataLoader(dataset, batch_size=10_000, shuffle=True)  # loader_rebuilt
    for x, y in loader:  # data_wait
        x.to(device)  # discarded_to
        loss = nn.functional.mse_loss(model(x.to(device)), y.to(device))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
