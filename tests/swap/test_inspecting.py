"""What counts as a library's code."""

import runpy

import torchvision

from gpufeed.swap import inspecting


def test_torchvision_is_a_library_wherever_it_lies_and_its_neighbours_are_the_users(tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.__spec__, "submodule_search_locations", [str(tmp_path / "torchvision")])
    is_installed = runpy.run_path(inspecting.__file__)["is_installed"]
    assert is_installed(str(tmp_path / "torchvision" / "transforms" / "functional.py"))
    assert not is_installed(str(tmp_path / "torchvision_extras.py"))
