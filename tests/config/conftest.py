import pytest

from tests.support.pipelines import write_folder


@pytest.fixture
def folder(tmp_path):
    """A folder whose `photos` holds 22 images of three classes."""
    write_folder(tmp_path / "photos")
    return tmp_path
