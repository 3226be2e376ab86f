"""Rows without values, and decimal marks."""

import numpy as np
import pandas as pd
import pytest

from gpufeed import DataError
from gpufeed.sources import Table
from tests.support.opened import opened


@pytest.fixture
def read(tmp_path):
    def read(text, fitted=None, **options):
        (tmp_path / "t.csv").write_text(text)
        return opened(Table(tmp_path / "t.csv", **options), fitted)

    return read


def features(samples):
    return samples.columns["features"].data[samples.rows_of(np.arange(len(samples)))]


GAPS = {
    "commas": "t,w\n1,1\n2,2\n,\n4,4\n5,5\n",
    "quoted": 't,w\n1,1\n2,2\n"",""\n4,4\n5,5\n',
    "tabs": "t\tw\n1\t1\n2\t2\n\t\n4\t4\n5\t5\n",
    "beside blank lines": "t,w\n1,1\n\n2,2\n , \n4,4\n\n5,5\n\n",
    "irregular": 't,w\n1,"1\n"\n2,2\n,\n4,4\n5,5\n',
    "one column": "t\n1\n2\n\n4\n5\n",
}


@pytest.mark.parametrize("form", GAPS)
def test_a_row_of_missing_cells_is_a_row(read, form):
    assert features(read(GAPS[form], features="t", window=2, missing="drop"))[..., 0].tolist() == [[1, 2], [4, 5]]
    with pytest.warns(UserWarning, match="Blank rows are left out: 1"):
        assert features(read(GAPS[form], features="t", window=2))[..., 0].tolist() == [[1, 2], [4, 5]]
    for missing, value in ("keep", np.nan), ("mean", 3), (-1, -1):
        with pytest.warns(UserWarning, match="Rows without any value follow `missing`: 1"):
            np.testing.assert_array_equal(
                features(read(GAPS[form], features="t", missing=missing))[:, 0], [1, 2, value, 4, 5]
            )


@pytest.mark.filterwarnings("ignore:gpufeed")
def test_rows_that_pandas_wrote_come_back_in_their_places(read):
    frame = pd.DataFrame({"x": [None, 1.5, None, None, 2.5, None], "y": [None, 0.5, None, None, 0.25, None]})
    samples = read(frame.to_csv(index=False), target="y", missing="keep")
    np.testing.assert_array_equal(np.c_[features(samples), samples.columns["target"].data], frame)
    with pytest.raises(DataError, match="row 5, column 'x'"):
        read("x,y\n1,1\n,\n2,2\n?,3\n", missing="keep")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", ["t,w\n1,1\n2,2\n,\n,\n", "t\n1\n\n2\n\n"], ids=["a sheet's tail", "double spacing"])
def test_what_only_pads_a_file_is_no_row(read, text):
    assert features(read(text, features="t", window=2))[..., 0].tolist() == [[1, 2]]


@pytest.mark.parametrize("text", ["p;q\n250.000;80\n1.200;95\n", "p\tq\n250.000\t80\n12.500\t95\n"])
def test_points_that_may_group_thousands_are_refused(read, text):
    with pytest.raises(DataError, match=r"'250\.000' is ambiguous"):
        read(text)
    assert [features(read(text, decimal=mark))[0, 0] for mark in ",."] == [250_000, 250]


@pytest.mark.parametrize(
    ("train", "options", "val", "value"),
    [
        ("p;q\n950;2,5\n", {}, "p;q\n1.500;2\n", 1500),
        ("p;q\n950;2,5\n", {}, "p;q\n1,500;2\n", 1.5),
        ("p;q\n950;2\n", {"decimal": ","}, "p;q\n1.500.000;2\n", 1_500_000),
        ("p;q\n950;2.5\n", {}, "p;q\n1.500;2\n", 1.5),
        ("p;q\n950;2.5\n", {}, "p;q\n1,500;2\n", 1500),
        ("p;q\n950;2,5\n", {}, "p,q\n1.500,2.25\n", 1.5),
        ("p;q\n950;2.5\n", {}, "p;q\n1,500;2,25\n", 1.5),
    ],
)
def test_the_decimal_mark_is_the_training_datas_unless_the_file_shows_another(read, train, options, val, value):
    assert features(read(val, read(train, **options).fitted))[0, 0] == value


def test_points_that_only_the_semicolons_put_in_doubt_get_a_warning(read):
    with pytest.warns(UserWarning, match=r"row 2, column 'p': '1\.250' is ambiguous.*read as a fraction"):
        assert features(read("p;q\n1.250;80\n"))[0, 0] == 1.25


def test_a_file_with_commas_between_its_cells_does_not_inherit_decimal_commas(read):
    with pytest.raises(DataError, match="ambiguous"):
        read("p,q\n1.500,2\n", read("p;q\n950;2,5\n").fitted)


def test_a_first_row_with_a_question_mark_is_not_a_header(read):
    with pytest.raises(DataError, match="looks like data"):
        read("0.5,?,0\n1.5,1,3\n")


@pytest.mark.parametrize("target_type", [None, "multi_label"])
def test_a_target_without_any_value_gets_a_warning(read, target_type):
    with pytest.warns(UserWarning, match="'y' has no values"):
        read("x,y\n1,\n2,\n", target="y", target_type=target_type, missing="keep")
