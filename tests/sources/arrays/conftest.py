import pytest


@pytest.fixture
def row_by_row(monkeypatch):
    monkeypatch.setattr("gpufeed.sources.arrays.stacked.SMALL_BYTES", 0)


@pytest.fixture(params=["whole", "row by row"])
def either_way(request):
    if request.param == "row by row":
        request.getfixturevalue("row_by_row")
