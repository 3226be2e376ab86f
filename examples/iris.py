"""A small model on a table shaped like iris.

No loader can keep a GPU busy with 131 parameters: launching a step takes longer than computing it on the CPU. So this
stays on the CPU, and evaluates after each epoch. A second pass in mid-epoch would be harmless, but would cost time.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed import transforms as T

MEANS = {"setosa": (5.0, 3.4, 1.5, 0.2), "versicolor": (5.9, 2.8, 4.3, 1.3), "virginica": (6.6, 3.0, 5.6, 2.0)}


def write_flowers(path):
    rng = np.random.default_rng(0)
    rows = ["sepal_length,sepal_width,petal_length,petal_width,species"]
    for species, means in MEANS.items():
        rows += [",".join([*(f"{size:.1f}" for size in sizes), species]) for sizes in rng.normal(means, 0.3, (50, 4))]
    path.write_text("\n".join(rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        write_flowers(path := Path(folder, "iris.csv"))
        pipeline = Pipeline(sources.Table(path, target="species"), [T.Standardize()])
    loader = gpufeed.DataLoader(pipeline, batch_size=16, shuffle=True, seed=0, device="cpu")
    print(loader.explain())

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, len(pipeline.classes)))
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for epoch in range(args.epochs):
        total = correct = 0
        for features, target in loader:
            loss = nn.functional.cross_entropy(model(features), target)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.detach()
        with torch.no_grad():
            for features, target in loader:
                correct += (model(features).argmax(1) == target).sum()
        print(f"epoch {epoch}: loss {total / len(loader):.4f}, accuracy {correct / len(pipeline):.0%}")
    print(loader.stats)


if __name__ == "__main__":
    main()
