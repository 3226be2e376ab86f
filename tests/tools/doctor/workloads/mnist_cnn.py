"""A CNN on torchvision's MNIST, with Pillow's work for each image. It has no `__main__` guard, and so no workers."""

import sys

import torch
from torch import nn
from torchvision import datasets, transforms

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
steps = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.1307,), (0.3081,))])
loader = torch.utils.data.DataLoader(datasets.MNIST(sys.argv[1], transform=steps), batch_size=64, shuffle=True)
model = nn.Sequential(
    nn.Conv2d(1, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(1936, 10)
).to(device)
optimiser = torch.optim.SGD(model.parameters(), 0.01)

for _ in range(1000):
    total = 0.0
    for images, labels in loader:  # data_wait
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        total += loss.item()  # host_sync
