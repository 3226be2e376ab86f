"""Fill in the generated parts of the manual. Run it after you change a docstring or an example.

    python docs/generate.py

The parts are kept in the pages, so that those read as well in the repository as on the site. Each lies between one of
these comments and `<!-- end -->`:

    <!-- arguments sources.Table -->             the arguments of a public class or function, less the shared ones
    <!-- arguments sources.Table: decimal -->    only the named ones
    <!-- steps -->                               a section for each transform
    <!-- script examples/iris.py -->             a file, with its name in place of its docstring

mkdocs loads this file as a hook.
"""

from __future__ import annotations

import dataclasses
import inspect
import operator
import re
from pathlib import Path
from typing import Any

import gpufeed

ROOT = Path(__file__).resolve().parents[1]
#: Arguments that many sources have, by the section that describes them.
SHARED = {
    "sources.md#image-files": ("mode", "exif", "max_pixels", "draft"),
    "sources.md#text": ("encoding",),
    "tables.md#time-order": ("time",),
    "storage.md#credentials": ("storage_options",),
    "tables.md#how-a-csv-file-is-read": ("delimiter", "decimal", "header", "skip_rows", "na_values", "keep_default_na"),
}
_PART = re.compile(r"^(<!-- (arguments|steps|script) ?(.*?) -->\n).*?(?=^<!-- end -->)", re.MULTILINE | re.DOTALL)


def pages() -> list[Path]:
    return [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def described(public: Any) -> dict[str, str]:
    """What the `Args:` of its docstring say about each argument."""
    section = (inspect.getdoc(public) or "").partition("\nArgs:\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^    \**(\w+): (.*(?:\n {8}.*)*)", section, re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in entries}


def _default(public: Any, parameter: inspect.Parameter) -> str:
    if parameter.kind is parameter.VAR_KEYWORD:
        return ""
    if parameter.default is parameter.empty:
        return "required"
    factory = getattr(getattr(public, "__dataclass_fields__", {}).get(parameter.name), "default_factory", None)
    value = parameter.default if factory in (None, dataclasses.MISSING) else factory()
    return "`{}`".format(re.sub(r"(\.\d{3})\d+", r"\1", repr(value)).replace("'", '"'))


def _table(public: Any, names: list[str]) -> str:
    parameters, meanings = inspect.signature(public).parameters, described(public)
    stars = {name: "**" * (parameters[name].kind is inspect.Parameter.VAR_KEYWORD) for name in names}
    rows = [
        (f"`{stars[name]}{name}`", _default(public, parameters[name]), meanings[name].replace("|", r"\|"))
        for name in names
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in [("argument", "default", "meaning"), ("---",) * 3, *rows])


def arguments(request: str) -> str:
    path, _, only = request.partition(":")
    public = operator.attrgetter(path)(gpufeed)
    if only:
        return _table(public, only.split())
    names = list(described(public))
    shared = {place: group for place, group in SHARED.items() if path.startswith("sources.") and {*group} <= {*names}}
    table = _table(public, [name for name in names if not any(name in group for group in shared.values())])
    links = "; ".join(f"[{', '.join(f'`{name}`' for name in group)}]({place})" for place, group in shared.items())
    return f"{table}\n\nIt also takes {links}." if shared else table


def steps(request: str) -> str:
    sections = []
    for name in sorted(set(gpufeed.transforms.__all__) - {"Transform"}, key=str.lower):
        step = getattr(gpufeed.transforms, name)
        about = inspect.getdoc(step).partition("\nArgs:")[0].strip()
        in_yaml = "" if step is gpufeed.transforms.OnBatch else f"In YAML: `{step.tag}`. "
        sections.append(f"## {name}\n\n{in_yaml}{about}\n\n{_table(step, list(described(step)))}")
    return "\n\n".join(sections)


def script(path: str) -> str:
    code = re.sub(r'\A""".*?"""\n', "", (ROOT / path).read_text("utf-8"), flags=re.DOTALL)
    return f"```{'yaml' if path.endswith('.yaml') else 'python'}\n# {path}\n{code}```"


def filled(text: str) -> str:
    makers = {"arguments": arguments, "steps": steps, "script": script}
    return _PART.sub(lambda found: f"{found[1]}\n{makers[found[2]](found[3])}\n\n", text)


def on_files(files: Any, config: Any) -> Any:
    """The site has the repository's layout, so that one link works in both."""
    from mkdocs.structure.files import File, Files

    patterns = "docs/*.css", "docs/images/*", "examples/*.py", "benchmarks/*.py", "*/*.yaml"
    linked = [path for pattern in patterns for path in ROOT.glob(pattern)]
    paths = [path.relative_to(ROOT).as_posix() for path in [*pages(), *linked]]
    theme = [file for file in files if file.src_dir != config.docs_dir]
    return Files([*theme, *(File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths)])


def on_page_markdown(markdown: str, **context: Any) -> str:
    return filled(markdown)


if __name__ == "__main__":
    for page in pages():
        page.write_text(filled(page.read_text("utf-8")), "utf-8", newline="\n")
