"""Price new houses with what houses_train.py saved, and without its data. See docs/guides/tables.md."""

import torch
from houses_train import FILE, Model

import gpufeed

saved = torch.load("houses.pt", map_location="cpu")
new = gpufeed.load(FILE, overrides={"source.path": "data/houses/new.csv"}, fit_on=saved["fitted"], device="cpu")
model = Model(new.dataset.category_counts)
model.load_state_dict(saved["weights"])

with torch.no_grad():
    for batch in new:
        for name, price in zip(batch["id"], new.dataset.unstandardize(model(batch)), strict=True):
            print(f"{name}: {price.item():,.0f}")
