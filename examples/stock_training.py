"""An ordinary PyTorch script, with no gpufeed in it. See docs/guides/existing-script.md."""

import sample_data
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

device = "cuda" if torch.cuda.is_available() else "cpu"
steps = [transforms.RandomResizedCrop(32, (0.5, 1)), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
dataset = datasets.ImageFolder(sample_data.photos(), transforms.Compose(steps))
loader = DataLoader(dataset, batch_size=20, shuffle=True)

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(16, 3))
optimizer = torch.optim.Adam(model.to(device).parameters(), 0.01)
for epoch in range(10):
    total = 0
    for images, labels in loader:
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.detach()
    print(f"epoch {epoch}: loss {total / len(loader):.2f}")
