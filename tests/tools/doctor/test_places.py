"""Which files are the user's own."""

from gpufeed.tools.doctor.watch.places import Places
from tests.support.commands import write


def install(folder):
    """A package, as `pip install --target` leaves it."""
    write(folder / "library-1.0.dist-info/METADATA", "Name: library\n")
    return str(write(folder / "library/__init__.py", ""))


def test_packages_that_are_installed_outside_the_environment_are_not_the_users(tmp_path, monkeypatch):
    library, helper = install(tmp_path / "deps [gpu]"), str(write(tmp_path / "shared/helper.py", ""))
    for folder in "deps [gpu]", "shared":
        monkeypatch.syspath_prepend(tmp_path / folder)
    places = Places(str(tmp_path / "project/train.py"))
    assert places.is_users(helper) and not places.is_users(library)


def test_packages_beside_the_script_do_not_hide_its_modules(tmp_path, monkeypatch):
    install(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert Places(str(tmp_path / "train.py")).is_users(str(write(tmp_path / "model.py", "")))
