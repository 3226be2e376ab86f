"""A model on iris that is too small for a GPU, and that iterates its loader again in mid-epoch."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
species = torch.arange(150) % 3
loader = DataLoader(TensorDataset(torch.randn(150, 4) + species[:, None], species), batch_size=16, shuffle=True)
model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3)).to(device)
optimiser = torch.optim.SGD(model.parameters(), 0.1)

for _ in range(1000):
    for step, (features, target) in enumerate(loader):  # small_step
        loss = nn.functional.cross_entropy(model(features.to(device)), target.to(device))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 2 == 0:
            with torch.no_grad():
                correct = 0
                for x, y in loader:  # nested_loop
                    correct += (model(x.to(device)).argmax(1) == y.to(device)).sum()
