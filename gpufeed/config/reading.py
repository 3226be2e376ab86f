"""YAML text to nodes, within limits. No tag is ever constructed, so reading runs no code.

Windows paths are often written in double quotes, where YAML would read a backslash and a t as a tab. So a quoted value
keeps its backslashes if it has any escape other than those for a backslash, a slash or a character's code (x, u and U).
A value that is one escape alone, such as a tab for `delimiter`, is read as YAML says.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from gpufeed.config.nodes import MAX_DEPTH, Node, Place, Problems
from gpufeed.errors import ConfigError, DataError, suggest
from gpufeed.io.text import decode_text

MAX_BYTES = 2**20
#: With every alias written out. A long text counts as one value for each `_VALUE_CHARACTERS`.
MAX_VALUES = 25_000
_VALUE_CHARACTERS = 100

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
# Leading zeros stay text, as `007` is a name more often than a number. A setting that needs a number still reads it.
_WHOLE = re.compile(r"[-+]?(0|[1-9][0-9]{0,29})|0x[0-9a-fA-F]{1,16}|0o[0-7]{1,20}")
_REAL = re.compile(r"[-+]?((\.[0-9]+|[0-9]+\.[0-9]*)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)")
_TAGS = {None, *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map"))}
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ufdd0\ufdd1\ufffe\uffff]")
# The parser looks far ahead at each open bracket, so it would take a second to reach the limit on these.
_DEEP_BRACKETS = re.compile(rf"(?:[\[{{] ?){{{MAX_DEPTH + 2}}}")
_TOO_DEEP = f"the nesting here is deeper than the limit of {MAX_DEPTH} levels. Flatten it."
_QUOTED = re.compile(r'(?<=: )( *)"([^"\n]{3,4096})"(?= *(?:[,}\]#]|$))', re.MULTILINE)
_MEANT_ESCAPES = re.compile(r"\\(\\|/|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})")
# The braces of ${NAME} would end a flow mapping, so two non-characters stand in for them while parsing.
_VARIABLE, _BRACES = re.compile(r"\$\{(\w+)\}"), str.maketrans("\ufdd0\ufdd1", "{}")


def read_file(path: str | os.PathLike[str], problems: Problems) -> Node:
    """The file's one document. What stops the reading is raised, and the rest is added to `problems`."""
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"A pipeline is loaded from a file's path, not from a {type(path).__name__}.")
    name = os.fspath(path)
    full = Path(os.path.abspath(os.path.expanduser(name)))
    return read_text(_decode(_bytes(full, name), name), Place(name, 1, full.parent), problems)


def read_value(text: str, place: Place) -> Node:
    """A value from the command line. Only lists, mappings and quoted text are YAML, so a path needs no care."""
    if text.startswith(("[", "{", '"', "'")):
        problems = Problems()
        with contextlib.suppress(ConfigError):  # it may be a pattern of files, and is otherwise refused as text
            node = read_text(text, place, problems)
            if not problems:
                return replace(node, text=text) if isinstance(node.value, list | dict) else node
    return _scalar(text, place)


def _bytes(path: Path, name: str) -> bytes:
    if os.path.isdir(path):
        raise ConfigError(f"{name} is a folder, not a pipeline file. To write one for it, run `gpufeed init {name}`.")
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        hint = ""
        with contextlib.suppress(OSError):
            hint = suggest(path.name, os.listdir(path.parent))
        fix = hint if hint.endswith("?") else "Check the path, or write one with `gpufeed init DATA`."
        raise ConfigError(f"{name}: there is no such pipeline file. {fix}") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"{name}: cannot be read ({getattr(error, 'strerror', error)}). Check the path.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(
            f"{name}: the file is larger than {MAX_BYTES // 2**20} MiB, the limit for a pipeline file. If it is data, "
            "write a pipeline for it with `gpufeed init`."
        )
    return data


def _decode(data: bytes, name: str) -> str:
    try:
        return decode_text(data, name, fix="Save the pipeline as UTF-8.")
    except DataError as error:
        raise ConfigError(str(error)) from None


def read_text(text: str, start: Place, problems: Problems) -> Node:
    """Like `read_file`, for text that stands at `start`."""
    builder = _Builder(start, problems)
    try:
        return builder.document(YAML(typ="safe", pure=True).parse(_prepared(text, builder)))
    except MarkedYAMLError as error:
        mark, context = error.problem_mark or error.context_mark, error.context_mark
        since = f" (in what starts on line {context.line + 1})" if context and context.line != mark.line else ""
        fix = "Check the indentation and the brackets, and quote any value with special characters."
        if "'\\t'" in str(error.problem):
            raise builder.stop(mark.line, "YAML does not allow a tab here. Use spaces.") from None
        raise builder.stop(mark.line, f"this is not valid YAML: {error.problem}{since}. {fix}") from None
    except ConfigError:
        raise
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:  # a wild escape, or %YAML 3.0
        raise builder.stop(builder.line, f"what follows is not valid YAML: {error}. Correct it.") from None


def _prepared(text: str, builder: _Builder) -> str:
    lines = [line.rstrip(" \t\xa0") for line in re.split("\r\n?|\n", text)]
    faults = []
    for number, line in enumerate(lines):
        content = line.lstrip(" \t\xa0")
        indent = line[: len(line) - len(content)]
        if content.startswith("#"):
            lines[number] = ""
        elif found := _CONTROL.search(line):
            raise builder.stop(number, f"YAML does not allow the character {found.group()!r}. Save the file as UTF-8.")
        elif content.startswith("```"):
            faults.append((number, "this line is Markdown's fence round the YAML, not a part of it. Remove it."))
        elif _DEEP_BRACKETS.search(line):
            faults.append((number, _TOO_DEEP))
        elif indent.strip(" "):
            kind = "a tab" if "\t" in indent else "a no-break space"
            faults.append((number, f"the line is indented with {kind}, which YAML does not allow. Use plain spaces."))
    for number, message in faults:
        builder.problems.add(builder.place(number), message)
    if faults:
        raise builder.problems.error()
    text = re.sub("(?<=[-:,])\xa0", " ", "\n".join(lines))  # as pasted from a web page
    return _VARIABLE.sub("$\ufdd0\\1\ufdd1", _QUOTED.sub(_keep_backslashes, text))


def _keep_backslashes(match: re.Match[str]) -> str:
    """In double quotes, YAML would read a tab into a Windows path such as data\\train."""
    gap, content = match.groups()
    if "\\" in _MEANT_ESCAPES.sub("", content):
        content = content.replace("\\", "\\\\")
    return f'{gap}"{content}"'


def _scalar(text: str, place: Place) -> Node:
    """YAML 1.2's core schema. `yes` and `no` stay text until a setting that needs a flag reads them."""
    if text.lower() in _WORDS:
        return Node(_WORDS[text.lower()], place, text)
    if _WHOLE.fullmatch(text):
        return Node(int(text, 0), place, text)
    if len(text) < _VALUE_CHARACTERS and _REAL.fullmatch(text):
        return Node(float(text), place, text)
    return Node(text, place)


class _Builder:
    """Builds nodes from the parser's events, so that a limit is met before the rest of the file is even parsed."""

    def __init__(self, start: Place, problems: Problems) -> None:
        self.problems, self.line = problems, 0
        self._start = start
        self._values = self._deepest = 0
        #: Each anchor's node, with the values and the levels that it holds.
        self._anchors: dict[str, tuple[Node, int, int]] = {}

    def place(self, line: int) -> Place:
        return replace(self._start, line=line + 1) if self._start.line else self._start

    def stop(self, line: int, message: str) -> ConfigError:
        self.problems.add(self.place(line), message)
        return self.problems.error()

    def document(self, stream: Iterator[Any]) -> Node:
        root = Node(None, self._start)
        for event in stream:
            if isinstance(event, events.NodeEvent):
                node = self._node(event, stream, 0)
                if root.value is not None and node.value is not None:
                    raise self.stop(event.start_mark.line, "a second document starts here. Remove the `---` above it.")
                root = root if node.value is None else node
        return root

    def _node(self, event: Any, stream: Iterator[Any], depth: int) -> Node:
        self.line = event.start_mark.line
        place, before, deepest = self.place(self.line), self._values, self._deepest
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                fix = "Define it first, outside itself, or put the value in quotes."
                raise self.stop(self.line, f"the alias *{event.anchor} has no anchor above it. {fix}")
            node, values, levels = self._anchors[event.anchor]
            self._count(values, depth + levels)
            return node
        if event.tag not in _TAGS:
            raise self.stop(self.line, f"the tag {event.tag!r} is not allowed: a pipeline is plain data. Remove it.")
        self._deepest = 0
        self._count(1 + len(getattr(event, "value", "")) // _VALUE_CHARACTERS, depth)
        if isinstance(event, events.ScalarEvent):
            text = event.value.translate(_BRACES)
            quoted = event.style if event.tag is None else event.tag.endswith("str")
            node = Node(text, place) if quoted else _scalar(text, place)
        elif isinstance(event, events.SequenceStartEvent):
            node = Node(list(self._children(stream, depth)), place)
        else:
            node = Node(self._mapping(self._children(stream, depth)), place)
        if event.anchor:
            self._anchors[event.anchor] = node, self._values - before, self._deepest - depth
        self._deepest = max(self._deepest, deepest)
        return node

    def _children(self, stream: Iterator[Any], depth: int) -> Iterator[Node]:
        while not isinstance(event := next(stream), events.CollectionEndEvent):
            yield self._node(event, stream, depth + 1)

    def _mapping(self, children: Iterator[Node]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        for key, node in zip(children, children, strict=True):
            name = key.value if key.text is None else key.text
            if not isinstance(name, str):
                self.problems.add(
                    key.place, f"a key cannot be {key.brief()}. If it is part of a value, quote the value."
                )
            elif name in own:
                first = own[name].place.line
                self.problems.add(key.place, f"duplicate key {name!r}, also on line {first}. Keep one of the two.")
            else:
                own[name] = replace(node, place=key.place)
        inherited: dict[str, Node] = {}
        if merge := own.pop("<<", None):
            for other in reversed(merge.value) if isinstance(merge.value, list) else [merge]:
                if not isinstance(other.value, dict):
                    self.problems.add(merge.place, f"`<<` cannot merge {other.brief()}. Give the alias of a mapping.")
                inherited |= other.entries
        return inherited | own

    def _count(self, values: int, depth: int) -> None:
        self._values, self._deepest = self._values + values, max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise self.stop(self.line, _TOO_DEEP)
        if self._values > MAX_VALUES:
            raise self.stop(
                self.line,
                f"with its aliases expanded, the file holds more than the limit of {MAX_VALUES:,} values. Use fewer.",
            )
