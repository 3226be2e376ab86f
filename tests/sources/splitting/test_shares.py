"""Held-out shares of a source."""

import numpy as np
import pandas as pd
import pytest

import gpufeed
from gpufeed.sources.splitting.splits import HeldOut, Holdout
from tests.support.commands import write_pipeline

SHARES = (("val", 0.2), ("test", 0.1))


def held_out(shares, name):
    return HeldOut({own: Holdout(share) for own, share in shares}, name)


def members(shares, labels, length=None):
    length = len(labels) if length is None else length
    return {name: held_out(shares, name)(length, labels).tolist() for name in (*dict(shares), "train")}


def test_the_members_never_change():
    """A failure here means that users' validation sets have changed. Mend the code, not the numbers."""
    plain, stratified = members(SHARES, None, 30), members(SHARES, np.arange(30) % 7 // 2)
    assert (plain["val"], plain["test"]) == ([0, 4, 16, 22, 23, 29], [8, 24, 26])
    assert (stratified["val"], stratified["test"]) == ([4, 13, 22, 23, 26, 29], [0, 16, 18])


@pytest.mark.filterwarnings("ignore:gpufeed. The split")
@pytest.mark.parametrize("seed", range(20))
def test_splits_are_disjoint_stratified_and_leave_every_class_to_train(seed):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(12), np.r_[40, rng.geometric(0.1, 11)]))
    shares = (("val", round(rng.uniform(0.05, 0.5), 2)), ("test", round(rng.uniform(0.05, 0.3), 2)))
    found = members(shares, labels)
    assert sorted(found["train"] + found["val"] + found["test"]) == list(range(len(labels)))
    assert set(labels[found["train"]]) == set(labels)
    held = np.bincount(labels[found["val"]], minlength=12)
    assert np.abs(held - shares[0][1] * np.bincount(labels)).max() <= 1
    assert abs(held.sum() - shares[0][1] * len(labels)) <= 0.5 + 1e-9
    assert found["val"] == members(shares[:1], labels)["val"] == members(shares, 100 - labels)["val"]


def test_classes_of_one_sample_stay_in_train_and_that_is_said():
    with pytest.warns(UserWarning, match="has 1 samples and not 6"):
        assert len(held_out((("val", 0.5),), "val")(12, np.r_[0, np.arange(11)])) == 1
    with pytest.raises(gpufeed.DataError, match="would be empty"):
        held_out(SHARES, "val")(5, np.arange(5))


def test_a_tables_fraction_ignores_the_seed_and_is_fitted_on_the_rest(tmp_path):
    frame = pd.DataFrame({"x": np.random.default_rng(0).normal(3, 2, 50), "y": list("aaaab") * 10})
    frame.to_csv(tmp_path / "t.csv", index=False)
    source, output = {"type": "table", "path": "t.csv", "target": "y"}, {"fields": ["features", "index"]}
    path = write_pipeline(
        tmp_path, source, transforms=["standardize"], output=output, splits={"val": {"fraction": 0.2}}
    )
    ((features, index),) = gpufeed.load(path, "val", batch_size=50, seed=1, device="cpu")
    ((_, rest),) = gpufeed.load(path, batch_size=50, seed=2, shuffle=True)
    val, train = frame.iloc[index.tolist()], frame.iloc[rest.tolist()]
    assert sorted([*val.index, *train.index]) == list(range(50))
    assert val.y.value_counts().to_dict() == {"a": 8, "b": 2}
    np.testing.assert_allclose(features[:, 0], (val.x - train.x.mean()) / train.x.std(ddof=0), atol=1e-5)
