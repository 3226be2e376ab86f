import pytest
import torch


@pytest.fixture(autouse=True)
def device():
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return "cuda"


def pytest_collection_modifyitems(items):
    """What only a real GPU can show runs first, so that a time limit cuts the long contract suite and not that."""
    places = [at for at, item in enumerate(items) if item.path.parent.name == "cuda"]
    ours = sorted((items[at] for at in places), key=lambda item: item.path.name != "test_streams.py")
    for at, item in zip(places, ours, strict=True):
        items[at] = item
