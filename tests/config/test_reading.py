"""YAML as people type and save it."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from ruamel.yaml import YAML

import gpufeed
from gpufeed import transforms as T
from gpufeed.config.load import read
from gpufeed.config.nodes import Problems
from gpufeed.config.reading import MAX_BYTES, read_file
from tests.support.commands import write
from tests.support.opened import damaged

CLEAN = """\
version: 1
source:
  type: image_folder
  root: photos
transforms:
  - resize: {size: [16, 16]}
  - random_horizontal_flip: {p: 0.001}
loader: {batch_size: 4, shuffle: true, drop_last: false}
"""
BOMB = "version: 1\na0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]\n" for level in range(1, 12)
)


def described(folder, data):
    path = folder / "p.yaml"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    split = read(path, None, None).splits["train"]
    return split.source, split.transforms, split.loader, split.output


def refusal(folder, data):
    with pytest.raises(gpufeed.ConfigError) as caught:
        described(folder, data)
    return str(caught.value).replace(str(folder / "p.yaml"), "p.yaml")


def test_the_clean_file_gives_what_python_would(tmp_path):
    source, steps, loader, _ = described(tmp_path, CLEAN)
    assert source == gpufeed.sources.ImageFolder(tmp_path / "photos")
    assert steps == (T.Resize((16, 16)), T.RandomHorizontalFlip(0.001))
    assert loader == {"batch_size": 4, "shuffle": True, "drop_last": False}


FORMS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "accents": f"# café\n{CLEAN}".encode(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "trailing tabs": CLEAN.replace("\n", "\t\n\t\n\t# a comment\n"),
    "document marks": f"%YAML 1.2\n---\n{CLEAN}---\n",
    "no-break spaces": CLEAN.replace(": ", ":\xa0").replace("- ", "-\xa0"),
    "exponent": CLEAN.replace("0.001", "1e-3"),
    "yes and no": CLEAN.replace("true", "yes").replace("false", "No"),
    "python's words": CLEAN.replace("true", "True").replace("root: photos", "root: photos\n  exif: on"),
    "quoted numbers": CLEAN.replace("4,", "'4',").replace("version: 1", 'version: "1"'),
    "class names": CLEAN.replace("resize", "Resize")
    .replace("random_horizontal_flip", "RandomHorizontalFlip")
    .replace("image_folder", "ImageFolder"),
    "bare values": CLEAN.replace("{size: [16, 16]}", "[16, 16]").replace("{p: 0.001}", "0.001"),
    "backslashes": CLEAN.replace("photos", ".\\photos\\"),
    "quoted backslashes": CLEAN.replace("photos", '"new\\..\\temp\\..\\photos"'),
    "escaped backslashes": CLEAN.replace("photos", '".\\\\ph\\u006ftos"'),
    "merge key": CLEAN.replace("{batch_size: 4,", "{<<: {batch_size: 4, shuffle: false},"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_same_as_the_clean_file(tmp_path, form):
    assert described(tmp_path, FORMS[form]) == described(tmp_path, CLEAN)


def test_values_are_those_of_a_yaml_1_2_library(tmp_path):
    text = """
    numbers: [1, -2, +3, 0x1f, 0o17, 1.5, -.5, 1e3, 1.0E-2, 1.]
    words: [yes, no, on, true, FALSE, null, ~, '1', "a\\u00e9", 1:30, !!str 5]
    tab: "\\t"
    base: &base {a: 1, b: [2]}
    merged: {<<: *base, a: 3}
    empty:
    """
    path = write(tmp_path / "p.yaml", text)
    assert read_file(path, Problems()).plain() == YAML(typ="safe", pure=True).load(path)


@pytest.mark.parametrize("name", ["2024", "007", "1.10", "no", "true"])
def test_names_that_look_like_values_stay_names(tmp_path, name):
    write(tmp_path / name, f"x,{name}\n1,a\n2,b\n")
    path = write(tmp_path / "p.yaml", f"version: 1\nsource: {{type: table, path: {name}, target: {name}}}")
    assert gpufeed.load(path).dataset.classes == ["a", "b"]


def test_variables_and_home_expand_in_paths(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE", "PLACE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    for root in ("~/photos", "${PLACE}/photos"):
        text = f"version: 1\nsource: {{type: image_folder, root: {root}}}"
        assert described(tmp_path, text)[0].root == tmp_path / "home" / "photos"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("  root", "\troot", "p.yaml:4: the line is indented with a tab"),
        ("  root", "\xa0\xa0root", "p.yaml:4: the line is indented with a no-break space"),
        ("root: ", "root:\t", "p.yaml:4: YAML does not allow a tab"),
        ("  root: photos", "  root: photos\n  root: other", "p.yaml:5: duplicate key 'root', also on line 4"),
        ("[16, 16]}", "[16, 16}", "p.yaml:6: this is not valid YAML"),
        ("photos", "!!python/object/apply:os.getcwd []", "p.yaml:4: the tag"),
        ("photos", "*.tar", "p.yaml:4: the alias *.tar has no anchor"),
        ("photos", "&a [*a]", "p.yaml:4: the alias *a has no anchor"),
        ("photos", "${GPUFEED_UNSET}/photos", "p.yaml:4: image_folder: `root` uses ${GPUFEED_UNSET}"),
        ("photos", "[a, b]", "p.yaml:4: image_folder: `root` cannot be ['a', 'b']"),
        ("photos", "''", "p.yaml:4: image_folder: `root` cannot be ''"),
        ("photos", "photos\n  max_pixels: yes", "p.yaml:5: image_folder: `max_pixels` cannot be 'yes'"),
        ("photos", "photos\n  labels: [1]", "p.yaml:5: image_folder: unknown key 'labels'"),
        ("  root: photos\n", "", "p.yaml:2: image_folder needs `root`"),
        ("image_folder", "images_folder", "p.yaml:3: unknown source type 'images_folder'. Did you mean 'image_folder'"),
        ("loader:", "---\nloader:", "p.yaml:9: a second document"),
        ("loader:", "loaders:", "p.yaml:8: pipeline: unknown key 'loaders'. Did you mean 'loader'?"),
        ("loader:", "shuffle: true\nloader:", "p.yaml:8: pipeline: unknown key 'shuffle'. Put it under `loader`."),
        ("loader:", "splits: {val: {root: x}}\nloader:", "splits.val: unknown key 'root'. Put it under `source`."),
        ("resize: {size: [16, 16]}", "random_flip", "Did you mean 'random_horizontal_flip'?"),
        ("batch_size: 4", "batch_size: true", "p.yaml:8: loader: `batch_size` cannot be true"),
        ("batch_size: 4", "batch_size:4", "with a colon and a space"),
        ("[16, 16]", "(16, 16)", "square brackets"),
        ("0.001", "0,5", "fractions with a point"),
        (" {size: [16, 16]}", "\n    size: 16", "p.yaml:6: a step cannot be"),
        ("resize: {size: [16, 16]}", "ToTensor", "p.yaml:6: unknown transform 'ToTensor'. Remove it"),
        ("resize: {size: [16, 16]}", "on_batch: {function: os.getcwd}", "p.yaml:6: unknown transform 'on_batch'"),
        ("version: 1", "version: 2", "p.yaml:1: `version` is 2, but this gpufeed reads version 1. Upgrade"),
        ("version: 1", "```yaml\nversion: 1", "p.yaml:1: this line is Markdown's fence"),
        ("version: 1\n", "", "p.yaml:1: the file has no `version`"),
        (CLEAN, "", "p.yaml:1: the file is empty"),
        (CLEAN, "a,b\n1,2", "p.yaml:1: the file is not a pipeline"),
        (CLEAN, "version: 1\n\0", "p.yaml:2: YAML does not allow the character"),
    ],
)
def test_a_mistake_gets_its_line_and_its_cause(tmp_path, old, new, expected):
    assert expected in refusal(tmp_path, CLEAN.replace(old, new))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has drives")
@pytest.mark.parametrize("quote", ["", "'", '"'])
def test_a_drive_letter_is_named_as_the_cause(tmp_path, quote):
    message = refusal(tmp_path, CLEAN.replace("photos", f"{quote}C:\\Users\\new\\train{quote}"))
    assert "p.yaml:4: image_folder: `root` is C:\\Users\\new\\train, which only Windows can find" in message


def test_all_errors_come_together_in_the_order_of_their_lines(folder):
    text = """\
version: 1
source: {type: image_folder, root: fotos, mode: grey}
transforms:
  - random_flip
  - random_apply:
      transforms:
        - resize: {size: -1, antialias: 7}
loader: {batch_size: 4, batch_size: 8, shufle: true}
output: {dtype: int4}
splits:
  train: {}
  val: {fraction: 2, transforms: [center_crop]}
"""
    lines = refusal(folder, text).splitlines()
    assert [int(line.split(":")[1]) for line in lines] == [2, 2, 4, 7, 7, 8, 8, 9, 12, 12]
    for hint in ("'photos'?", "'gray'?", "'shuffle'?", "center_crop needs `size`"):
        assert any(hint in line for line in lines)


def test_a_missing_file_gets_the_closest_name(tmp_path):
    write(tmp_path / "pipeline.yaml", CLEAN)
    with pytest.raises(gpufeed.ConfigError, match=r"pipline.yaml: there is no such.*Did you mean 'pipeline.yaml'"):
        gpufeed.load(tmp_path / "pipline.yaml")
    with pytest.raises(gpufeed.ConfigError, match="is a folder"):
        gpufeed.load(tmp_path)


NESTED_ALIASES = "a0: &a0 x\n" + "".join(f"a{level}: &a{level} [*a{level - 1}]\n" for level in range(1, 99))
STEP_ALIASES = "version: 1\ntransforms:\n  - &s0 blur\n" + "".join(
    f"  - &s{level} {{random_apply: [*s{level - 1}, *s{level - 1}]}}\n" for level in range(1, 9)
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (BOMB, "limit of 25,000 values"),
        (f"a: &a {'x' * 50_000}\nb: [{'*a, ' * 1000}]", "limit of 25,000 values"),
        ("[" * 100_000, "limit of 32 levels"),
        ("- " * 1000 + "x", "limit of 32 levels"),
        (NESTED_ALIASES, "limit of 32 levels"),
        (STEP_ALIASES, "limit of 200 steps"),
        ("#" * (MAX_BYTES + 1), "larger than 1 MiB"),
        ("".join(f"key{number}: 1\n" for number in range(500)), "stopped after 50 errors"),
    ],
    ids=["aliases", "long aliases", "brackets", "dashes", "nested aliases", "steps", "size", "errors"],
)
def test_a_file_past_a_limit_is_refused_in_little_memory(tmp_path, text, expected):
    described(tmp_path, CLEAN)
    tracemalloc.start()
    try:
        assert expected in refusal(tmp_path, text)
        assert tracemalloc.get_traced_memory()[1] < 10 * 2**20
    finally:
        tracemalloc.stop()


def test_an_alias_bomb_is_refused_before_torch_is_imported(tmp_path):
    code = (
        "import sys, gpufeed\ntry: gpufeed.load(sys.argv[1])\nexcept gpufeed.ConfigError: print('torch' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, write(tmp_path / "p.yaml", BOMB)], capture_output=True, text=True
    )
    assert done.stdout.strip() == "False", done.stderr


PIECES = [
    *"[]{}:,-?&*!|>'\"#%@`\\\t\n ~",
    *("null", "true", "no", "-1", "0", "1e999", ".nan", "9" * 40, "[]", "{}", "[[1]]", "{a: b}", "*normalize", "<<: "),
    *("${X}", '"\\U99999999"', "!!int ", "? ", "--- ", "%YAML 3.0\n", "\ufeff", "\x85", "resize", "transforms: "),
]


def mangled(text, count, seed):
    """Copies of `text` with a few words replaced by bits of YAML, or with lines moved."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        lines = [line.split(" ") for line in text.splitlines()]
        for _ in range(rng.integers(1, 3)):
            line = lines[rng.integers(len(lines))]
            at = rng.integers(len(line))
            if rng.random() < 0.2:
                lines.insert(rng.integers(len(lines)), list(line))
            else:
                line[at] = PIECES[rng.integers(len(PIECES))] + line[at][len(line[at].rstrip(",]}:")) :]
        yield "\n".join(map(" ".join, lines)).encode()


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_gives_a_batch_or_a_gpufeed_error(folder, request):
    text = (request.config.rootpath / "tests/fixtures/pipeline_v1.yaml").read_text()
    outcomes = set()
    for number, data in enumerate([*damaged(text.encode(), 150), *mangled(text, 250, 0)]):
        (folder / "p.yaml").write_bytes(data)
        try:
            with gpufeed.load(folder / "p.yaml", split=["train", "val"][number % 2], engine="torch") as loader:
                next(iter(loader), None)
            outcomes.add("batch")
        except gpufeed.GpufeedError:
            outcomes.add("error")
    assert outcomes == {"batch", "error"}
