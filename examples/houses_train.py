"""Train on a table with an embedding, and save all that inference needs. See docs/guides/tables.md."""

from pathlib import Path

import sample_data
import torch
from torch import nn

import gpufeed

FILE = Path(__file__).with_name("houses.yaml")


class Model(nn.Module):
    def __init__(self, category_counts):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(count, 4, padding_idx=0) for count in category_counts.values())
        self.layers = nn.Sequential(nn.LazyLinear(64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, batch):
        embedded = [embed(column) for embed, column in zip(self.embeddings, batch["categories"].T, strict=True)]
        return self.layers(torch.cat([batch["features"], *embedded], dim=1))


if __name__ == "__main__":
    sold = {"source.path": sample_data.houses() / "sold.csv"}
    train, val = gpufeed.load(FILE, "train", sold), gpufeed.load(FILE, "val", sold, batch_size=1000)

    torch.manual_seed(0)
    model = Model(train.dataset.category_counts).to(train.explain().device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(10):
        for batch in train:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(batch), batch["target"]).backward()
            optimizer.step()

    (batch,) = val
    error = val.dataset.unstandardize(model(batch)) - val.dataset.unstandardize(batch["target"])
    print(f"mean error on {len(error)} held-out houses: {error.abs().mean():,.0f}")
    torch.save({"weights": model.state_dict(), "fitted": train.dataset.fitted}, "houses.pt")
