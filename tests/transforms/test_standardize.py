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
    frame = frame.astype(np.float32).astype(float)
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


def test_an_unknown_column_gets_a_suggestion():
    with pytest.raises(ConfigError, match=r"'B' is not a feature\. Did you mean 'b'"):
        Pipeline(sources.Table(FRAME, missing="keep"), [T.Standardize(["B"])])
