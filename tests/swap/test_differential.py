"""Random Datasets give the stock loader's batches, or its type of exception.

With GPUFEED_TEST_SECONDS, it goes on for that long. With `-s`, it prints how many reached each fast path.
"""

import collections
import itertools
import os
import pathlib
import random
import time
import warnings

import numpy as np
import pytest
import torch
from torch.utils import data

import gpufeed
from gpufeed.base.nested import leaves

for name in ("albumentations", "pandas", "timm", "transformers"):
    pytest.importorskip(name)
hub = pytest.importorskip("datasets")

from tests.support import grammar, todays  # noqa: E402
from tests.support.recording import next_draws  # noqa: E402

CASES, SECONDS = 120, float(os.environ.get("GPUFEED_TEST_SECONDS", "0"))


def outcomes(loader):
    """Each batch, or the type of the exception that came in its place, and last the generators' next draws."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    batches, found = iter(loader), []
    for _ in range(len(loader)):
        try:
            found.append(next(batches))
        except Exception as error:
            found.append(type(error))
    return [*found, next_draws()]


def assert_close(ours, theirs):
    for (way, one, _), (their_way, other, _) in zip(leaves(ours), leaves(theirs), strict=True):
        assert (way, type(one)) == (their_way, type(other))
        if isinstance(other, np.ndarray | np.generic | float):
            one, other = torch.tensor(np.array(one)), torch.tensor(np.array(other))
        if not isinstance(other, torch.Tensor):
            assert one == other
        elif other.numel() < 100:
            torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True)
        else:
            assert (one.dtype, one.shape) == (other.dtype, other.shape)
            one, other = one.double().nan_to_num(), other.double().nan_to_num()
            assert (one - other).abs().flatten(int(other.ndim > 3)).mean(-1).max() <= (
                other.abs().max() + other.max() - other.min()
            ) / 255


def random_case(rng, folders, files, file):
    """A function that builds the dataset, its `collate_fn`, and its text."""
    if rng.random() < 0.1:
        name, style = rng.choice(list(todays.STYLES.items()))
        return lambda: style.make(files), style.collate, name
    file.write_text(source := grammar.random_source(rng))
    scope = {**grammar.NAMES, "Base": grammar.Base, "__name__": "case"}
    exec(compile(source, file, "exec"), scope)
    # torchvision's decoder can crash on a damaged file.
    kind = rng.choice([name for name in folders if name != "damaged" or "decode_image" not in source])
    picks = {name: rng.randrange(len(options)) for name, options in grammar.TRANSFORMS.items()}
    arguments = *folders[kind], picks, rng.random() < 0.2
    return lambda: scope["Case"](*arguments), rng.choice([None] * 5 + [list]), f"{source}{kind} {arguments[2:]}"


def wrapped(dataset, how):
    indices = [4, 0, 5, 2]
    subset = data.Subset(dataset, [indices, np.array(indices, np.int32), torch.tensor(indices)][how % 3])
    return [subset, subset, subset, data.ConcatDataset([dataset, dataset]), dataset][min(how, 4)]


def test_random_datasets_give_the_stock_batches_or_exceptions(tmp_path):
    folders, files = grammar.write_folders(tmp_path), todays.write_files(tmp_path)
    for name, paths in folders.items():
        images = [{"bytes": pathlib.Path(path).read_bytes(), "path": None} for path in paths]
        folders[name] = paths, hub.Dataset.from_dict({"image": images}).cast_column("image", hub.Image())
    counts, failures = collections.Counter(), []
    end = time.monotonic() + SECONDS
    for seed in itertools.takewhile(lambda seed: seed < CASES or time.monotonic() < end, itertools.count()):
        rng = random.Random(seed)
        make, collate, text = random_case(rng, folders, files, tmp_path / f"case{seed}.py")
        arguments = {"batch_size": rng.choice([1, 3, 4]), "shuffle": rng.random() < 0.5, "collate_fn": collate}
        arguments["num_workers"], how = int(os.name == "posix" and rng.random() < 0.04), rng.randrange(12)
        how += how == 2 and "iloc" in text  # pandas refuses a tensor as a position, and gpufeed does not ask it
        with warnings.catch_warnings(), gpufeed.DataLoader(wrapped(make(), how), **arguments) as loader:
            warnings.simplefilter("ignore")
            plan, theirs = loader.explain(), outcomes(data.DataLoader(wrapped(make(), how), **arguments))
            try:
                for ours, expected in zip(outcomes(loader), theirs, strict=True) if plan.draws != "gpufeed" else ():
                    assert_close(ours, expected)
            except (AssertionError, ValueError) as error:
                failures.append(f"seed {seed}, {arguments}, wrapped {how}, {plan.accelerated}:\n{text}\n{error!r}")
        path = "recorded" if plan.in_workers else "not compared" if plan.draws == "gpufeed" else "skipped as pure"
        counts[path if plan.accelerated else "as it is", any(isinstance(one, type) for one in theirs)] += 1
    print(
        *(f"{path}{', with exceptions' * fails}: {count}" for (path, fails), count in sorted(counts.items())), sep="\n"
    )
    assert not failures, "\n\n".join(failures[:12])
    assert min(counts["recorded", False], counts["skipped as pure", False]) > CASES // 12
