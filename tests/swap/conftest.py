import pytest

from tests.support.swapping import write_photos


@pytest.fixture(scope="session")
def photo_folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    write_photos(root)
    return root


@pytest.fixture(scope="session")
def photo_paths(photo_folder):
    return sorted(str(path) for path in photo_folder.glob("*/*"))
