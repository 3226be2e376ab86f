import numpy as np
import pytest

from gpufeed import ConfigError, Pipeline, sources
from gpufeed import transforms as T
from tests.support.pixels import one_batch

pd = pytest.importorskip("pandas")
FRAME = pd.DataFrame(
    {"a": [1.5, 2.0, np.nan, 8.0, -3.0], "b": [1000.1, 1000.2, 1000.4, 1000.3, 1000.0], "c": [0.1] * 5}
)


def standardized(frame):
    return ((frame - frame.mean()) / frame.std(ddof=0)).fillna({"c": 0})


def test_columns_match_pandas_with_gaps_and_a_constant():
    (features,) = one_batch(Pipeline(sources.Table(FRAME, missing="keep"), [T.Standardize()]))
    np.testing.assert_allclose(features, standardized(FRAME), atol=1e-5)


def test_only_the_named_columns_change():
    (features,) = one_batch(Pipeline(sources.Table(FRAME, missing="keep"), [T.Standardize(["b"])]))
    np.testing.assert_allclose(features, FRAME.assign(b=standardized(FRAME).b), atol=1e-5)


@pytest.mark.parametrize("window", [1, 2, 5])
@pytest.mark.parametrize("columns", [["b"], ["b", "c"]])
def test_each_row_of_overlapping_windows_counts_once(window, columns):
    (features,) = one_batch(Pipeline(sources.Table(FRAME[columns], window=window), [T.Standardize()]))
    rows = standardized(FRAME)[columns].to_numpy()
    np.testing.assert_allclose(features, [rows[start : start + window] for start in range(6 - window)], atol=1e-5)


TIMES = pd.DataFrame({"t": 1_700_000_000.0 + np.arange(60) ** 1.5 // 1, "wide": np.arange(60.0)})


@pytest.mark.parametrize("missing", ["keep", "mean", "median", "drop"])
def test_unix_times_are_standardized_before_they_are_rounded(missing):
    frame = TIMES.assign(t=TIMES.t.mask(TIMES.index == 7))
    filled = frame.dropna() if missing == "drop" else frame if missing == "keep" else frame.fillna(frame.agg(missing))
    train = Pipeline(sources.Table(frame, missing=missing), [T.Standardize()])
    np.testing.assert_allclose(one_batch(train)[0], standardized(filled), atol=1e-6)
    # These rows are far apart, so only the training data shows that they need their digits.
    new = pd.DataFrame({"t": [1_700_000_001, 0], "wide": 0})
    (features,) = one_batch(Pipeline(sources.Table(new, missing=missing), [T.Standardize()], fit_on=train.fitted))
    np.testing.assert_allclose(features, (new - filled.mean()) / filled.std(ddof=0), rtol=1e-6)


@pytest.mark.parametrize("steps", [None, 3])
def test_so_are_targets_vectors_and_windows(steps):
    frame = pd.DataFrame({"v": TIMES.to_numpy().tolist(), "y": TIMES.t + 0.5})
    source = sources.Table(frame, target="y", window=2, horizon=2, target_steps=steps)
    features, target = one_batch(Pipeline(source, [T.Standardize(target=True)]))
    count = len(features)
    np.testing.assert_allclose(features[:, 0], standardized(TIMES[: count + 1])[:count], atol=1e-6)
    np.testing.assert_allclose(target.reshape(count, -1)[:, :1], standardized(frame[["y"]][3:])[:count], atol=1e-6)


def test_microseconds_are_no_constant_and_a_long_constant_is_one():
    frame = pd.DataFrame({"t": 1_700_000_000 * 10**6 + np.arange(300_000) % 60, "c": 1e9 + 0.1})
    (features,) = one_batch(Pipeline(sources.Table(frame), [T.Standardize()]))
    ticks = np.arange(300_000) % 60
    np.testing.assert_allclose(features[:, 0], (ticks - ticks.mean()) / ticks.std(), atol=1e-4)
    assert not features[:, 1].any()


def test_a_large_constant_becomes_zero_and_other_columns_are_only_rounded():
    frame = TIMES.assign(c=1_700_000_001)
    train = Pipeline(sources.Table(frame), [T.Standardize(["c"])])
    for pipeline in train, Pipeline(train.source, train.transforms, fit_on=train):
        np.testing.assert_array_equal(one_batch(pipeline)[0], frame.assign(c=0).astype(np.float32))


def test_an_unknown_column_gets_a_suggestion():
    with pytest.raises(ConfigError, match=r"'B' is not a feature\. Did you mean 'b'"):
        Pipeline(sources.Table(FRAME, missing="keep"), [T.Standardize(["B"])])
