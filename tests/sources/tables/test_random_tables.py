"""Random tables, written by pandas and pyarrow, give the values that pandas has for them."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpufeed import Pipeline
from gpufeed import transforms as T
from gpufeed.sources import Table
from tests.support.pixels import one_batch

MARKER = -999.9
NAMES = [["01", "02", "10"], ["007", "7", "A1"], ["low", "mid", "high"], ["é", "a b", "c/d"], [3, 20, 100]]
TAGS = ["sea", "sky", "sun"]


def random_table(rng, typed):
    """A frame as it is saved, its numbers as they are meant, and its categories' values in their right order."""
    count = int(rng.integers(30, 80))
    frame, numbers, orders = pd.DataFrame({"row": np.arange(count)}), {}, {}
    for name in "abc":
        dtype = rng.choice(["float32", "float64", "Int64"] if typed else ["float64", "Int64"])
        values = rng.choice([0, 1e3, 1.7e9] if dtype != "float32" else [0, 1e3]) + rng.normal(size=count) * 20
        column = pd.Series(values.round() if dtype == "Int64" else values).astype(dtype)
        gaps = rng.random(count) < rng.choice([0, 0.2])
        numbers[name] = column.astype(float).mask(gaps)
        marked = dtype != "Int64" and rng.random() < 0.5
        frame[name] = column.mask(gaps, column.dtype.type(MARKER)) if marked else column.mask(gaps)
    for name in "pq":
        names = NAMES[rng.integers(len(NAMES))]
        frame[name] = pd.Series([names[at % 3] for at in rng.permutation(count)], dtype=object)
        frame[name] = frame[name].mask(rng.random(count) < rng.choice([0, 0.1]))
        orders[name] = sorted(names)
    if typed and isinstance(orders["q"][0], str) and rng.random() < 0.5:
        orders["q"] = rng.permutation([*orders["q"], "unused"]).tolist()
        frame["q"] = pd.Categorical(frame.q, orders["q"], ordered=True)
    frame["tags"] = [[tag for tag in TAGS if rng.random() < 0.5] if rng.random() < 0.9 else None for _ in range(count)]
    return frame, pd.DataFrame(numbers), orders


def write_parquet(frame, path, rng):
    pq.write_table(pa.table(frame), path, row_group_size=int(rng.integers(3, 100)))


def write_partitions(frame, path, rng):
    frame = frame.assign(month=rng.integers(1, 13, len(frame)))
    pq.write_to_dataset(pa.table(frame), path, ["p", "month"][: rng.integers(1, 3)])


def write_json_lines(frame, path, rng):
    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    path.write_text("\n".join(map(json.dumps, rows)))


def write_csv_parts(frame, path, rng):
    path.mkdir()
    delimiter, decimal = [",.", ";,", "\t."][rng.integers(3)]
    for number, part in frame.groupby(rng.integers(3, size=len(frame))):
        part.to_csv(path / f"{number}.csv", sep=delimiter, decimal=decimal, index=False, na_rep="NA")


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("write", [None, write_parquet, write_partitions, write_json_lines, write_csv_parts])
def test_the_values_are_those_of_pandas(tmp_path, write, seed):
    rng = np.random.default_rng([seed, len(getattr(write, "__name__", ""))])
    frame, numbers, orders = random_table(rng, typed=write not in (write_json_lines, write_csv_parts))
    if write:
        write(frame, tmp_path / "t", rng)
    options = {"features": list("abcpq"), "categorical": dict.fromkeys("pq", "embedding"), "na_values": MARKER}
    source = Table(
        tmp_path / "t" if write else frame, target="tags", target_type="multi_label", missing="keep", **options
    )
    pipeline = Pipeline(source, [T.Standardize()], output={"fields": ["features", "categories", "target", "row"]})
    features, categories, target, rows = one_batch(pipeline)

    assert sorted(rows.tolist()) == frame.row.tolist()
    frame, numbers = frame.iloc[rows.numpy()], numbers.iloc[rows.numpy()]
    np.testing.assert_allclose(features, (numbers - numbers.mean()) / numbers.std(ddof=0), atol=1e-5)
    assert pipeline.fitted["categories"] == orders
    codes = [pd.Categorical(frame[name], order).codes + 1 for name, order in orders.items()]
    np.testing.assert_array_equal(categories.T, codes)
    hot = [[np.nan] * 3 if tags is None else [tag in tags for tag in TAGS] for tags in frame.tags]
    np.testing.assert_array_equal(target, hot)
