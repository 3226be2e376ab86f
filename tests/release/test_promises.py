"""What a release offered keeps working, and what users stored with it opens whole."""

import functools
import importlib
import json
from pathlib import Path

import numpy as np
import pytest

from gpufeed import Pipeline
from tests.release import recording

RELEASE = Path(__file__).parent.parent / "fixtures" / "release_0.1.0"
SIGNATURES, FLAGS, LOADERS = (
    json.loads((RELEASE / f"{name}.json").read_text()) for name in ("signatures", "flags", "loaders")
)


@pytest.fixture(scope="module")
def pipelines(tmp_path_factory):
    root = tmp_path_factory.mktemp("release")
    recording.write_data(root)
    return recording.pipelines(root)


def test_every_call_that_worked_binds_its_arguments_as_it_did():
    for path, before in SIGNATURES.items():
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


def test_every_command_keeps_its_flags_and_their_defaults():
    now = recording.flags()
    for command, flags in FLAGS.items():
        assert flags.items() <= now[command].items()


@pytest.mark.parametrize("name", LOADERS)
def test_a_stored_state_resumes_to_the_same_batch(pipelines, name):
    stored = LOADERS[name]
    loader = recording.loader_of(pipelines[name], stored["seed"])
    loader.load_state_dict(stored["state"])
    with np.load(RELEASE / "batches.npz") as batches:
        expected = [batches[key] for key in batches if key.rpartition(" ")[0] == name]
    for ours, released in zip(recording.arrays_in(next(iter(loader))), expected, strict=True):
        assert ours.shape == released.shape
        if ours.dtype.kind == "f" and ours.ndim > 2:
            assert np.abs(ours - released).mean((-3, -2, -1)).max() <= 1 / 255
        else:
            np.testing.assert_allclose(ours, released, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", ["files training", "arrays training", "boxes", "table"])
def test_what_was_fitted_still_applies(pipelines, name):
    own, fitted = pipelines[name], LOADERS[name]["fitted"]
    given = Pipeline(own.source, own.transforms, fit_on=fitted)
    assert given.classes == own.classes == fitted["classes"]
    for first, second in zip(*(recording.loader_of(pipeline, 0) for pipeline in (own, given)), strict=True):
        for ours, theirs in zip(*map(recording.arrays_in, (first, second)), strict=True):
            np.testing.assert_array_equal(ours, theirs)
