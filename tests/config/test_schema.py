"""The JSON Schema, judged by jsonschema."""

from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

from gpufeed import sources, transforms
from tests.support.commands import run
from tests.support.pixels import TRANSFORM_NAMES

ROOT = Path(__file__).parents[2]
FOLDER = {"type": "image_folder", "root": "data"}


@pytest.fixture(scope="module")
def validator():
    schema = run("schema").json
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


@pytest.mark.parametrize("path", sorted((ROOT / "pipelines").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_examples_fit_it(validator, path):
    validator.validate(YAML(typ="safe").load(path))


def test_it_takes_the_short_forms_and_a_source_that_splits_complete(validator):
    steps = [{"Resize": 256}, "RandomHorizontalFlip", {"blur": None}, {"random_apply": [{"pad": [1, 2]}]}]
    splits = {"train": {"source": {"root": "data"}}}
    validator.validate({"version": 1, "source": {"type": "image_folder"}, "transforms": steps, "splits": splits})


@pytest.mark.parametrize(
    "wrong",
    [
        {"version": 2},
        {"source": {"type": "image_folder"}},
        {"source": {"root": "data"}},
        {"source": {**FOLDER, "labels": [1]}},
        {"source": {**FOLDER, "target": "y"}},
        {"transforms": ["resize"]},
        {"transforms": ["on_batch"]},
        {"transforms": [{"resize": {"sise": 1}}]},
        {"transforms": [{"normalize": 0.5}]},
        {"transforms": [{"random_apply": {"transforms": ["random_flip"]}}]},
        {"loader": {"batch_size": 0}},
        {"loader": {"sampler": "weighted"}},
        {"output": {"dtype": "int4"}},
        {"splits": {"val": {"fraction": 1}}},
        {"extra": 1},
    ],
    ids=str,
)
def test_it_refuses_what_load_refuses(validator, wrong):
    assert validator.is_valid({"version": 1, "source": FOLDER})
    assert not validator.is_valid({"version": 1, "source": FOLDER, **wrong})


def test_it_has_every_source_and_transform(validator):
    known = validator.schema["$defs"]
    assert set(known["source"]["properties"]["type"]["enum"]) == {
        getattr(sources, name).tag for name in sources.__all__
    }
    assert {getattr(transforms, name).tag for name in TRANSFORM_NAMES} - set(known) == {"on_batch"}
