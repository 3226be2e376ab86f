"""What a release offered keeps working, and what users stored with it opens whole."""

import functools
import importlib
import json
from pathlib import Path

import numpy as np
import pytest

from gpufeed import Pipeline
from tests.release import recording

RELEASES = sorted((Path(__file__).parent.parent / "fixtures").glob("release_*"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text())


def stored_loaders(wanted):
    found = ((release, *item) for release in RELEASES for item in recorded(release, "loaders").items())
    cases = [pytest.param(*one, id=f"{one[0].name} {one[1]}") for one in found if wanted(one[1])]
    return pytest.mark.parametrize(("release", "name", "stored"), cases)


@pytest.fixture(scope="module")
def pipelines(tmp_path_factory):
    root = tmp_path_factory.mktemp("release")
    recording.write_data(root)
    return recording.pipelines(root)


@each_release
def test_every_call_that_worked_binds_its_arguments_as_it_did(release):
    for path, before in recorded(release, "signatures").items():
        module, names = path.split(":")
        thing = functools.reduce(getattr, names.split("."), importlib.import_module(module))
        if before is None:
            continue
        now = recording.parameters(thing)
        positional = [name for name, kind, _ in before if kind == "POSITIONAL_OR_KEYWORD"]
        assert [name for name, kind, _ in now if kind == "POSITIONAL_OR_KEYWORD"][: len(positional)] == positional, path
        defaults = {name: default for name, kind, default in now if not kind.startswith("VAR")}
        for name, kind, default in before:
            if not kind.startswith("VAR"):
                assert default in (defaults.pop(name), None), f"{path}: {name}"
        assert None not in defaults.values(), f"{path} has a new argument without a default"


@each_release
def test_every_command_keeps_its_flags_and_their_defaults(release):
    now = recording.flags()
    for command, flags in recorded(release, "flags").items():
        assert flags.items() <= now[command].items()


@pytest.mark.parametrize("release", [one for one in RELEASES if (one / "keys.json").exists()], ids=lambda one: one.name)
def test_every_key_of_a_pipeline_file_is_still_known(release):
    now = recording.yaml_keys()
    for place, keys in recorded(release, "keys").items():
        assert set(keys) <= set(now[place]), place


@stored_loaders(lambda name: True)
def test_a_stored_state_resumes_to_the_same_batch(pipelines, release, name, stored, monkeypatch):
    if name in ("files trivial", "files warps"):  # these releases warped files with the border that tensors have
        monkeypatch.setattr("gpufeed.primitives.Warp.has_hard_edge", lambda self, eight_bit: self.cubic == -1)
    loader = recording.loader_of(pipelines[name], stored["seed"])
    loader.load_state_dict(stored["state"])
    with np.load(release / "batches.npz") as batches:
        expected = [batches[key] for key in batches if key.rpartition(" ")[0] == name]
    for ours, released in zip(recording.arrays_in(next(iter(loader))), expected, strict=True):
        assert ours.shape == released.shape
        if ours.dtype.kind == "f" and ours.ndim > 2:
            assert np.abs(ours - released).mean((-3, -2, -1)).max() <= 1 / 255
        else:
            np.testing.assert_allclose(ours, released, rtol=1e-6, atol=1e-6)


@stored_loaders(lambda name: name in ("files training", "arrays training", "boxes", "table", "maps", "regression"))
def test_what_was_fitted_still_applies(pipelines, release, name, stored):
    own, fitted = pipelines[name], stored["fitted"]
    given = Pipeline(own.source, own.transforms, fit_on=fitted)
    assert given.classes == own.classes == fitted.get("classes", [])
    for first, second in zip(*(recording.loader_of(pipeline, 0) for pipeline in (own, given)), strict=True):
        for ours, theirs in zip(*map(recording.arrays_in, (first, second)), strict=True):
            np.testing.assert_array_equal(ours, theirs)
