"""Make a copy of a user's function whose names lead to proxies, if its bytecode cannot get around those."""

from __future__ import annotations

import dis
import functools
import itertools
import linecache
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gpufeed.swap.inspecting import NotRecognised
from gpufeed.swap.tracing.proxies import SPECIAL_METHODS, WRITES

#: Builtins that reach an object only through its operators, and so work on proxies as they are.
_PLAIN_BUILTINS = frozenset(
    [
        "abs",
        "all",
        "any",
        "chr",
        "divmod",
        "enumerate",
        "format",
        "frozenset",
        "len",
        "map",
        "max",
        "min",
        "ord",
        "range",
        "repr",
        "reversed",
        "round",
        "set",
        "slice",
        "sorted",
        "sum",
        "zip",
    ]
)
_CATCHES = "gpufeed does not follow `try`, which may hide anything."
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")


class Raised(NotRecognised):
    """The code has raised an exception, as it may well do among real objects too."""


class Code(NamedTuple):
    """What a function's bytecode shows. No proxy can answer `is`, so the trace has to know what that may ask."""

    tests_for_none: bool
    tests_identity: bool


@functools.lru_cache(512)
def inspected(code: types.CodeType, file: str) -> Code:
    """Read a function's bytecode, and refuse what no proxy would notice.

    Code from different files can be equal, so `file` is part of the key.
    """
    tests_for_none = tests_identity = False
    for inner in _with_inner(code):
        steps = [step for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
        for before, step, after in zip([steps[0], *steps], steps, [*steps[1:], steps[-1]], strict=False):
            if reason := _objection(step, after, code):
                raise _at(inner, step.offset, reason)
            constant = before.argval if before.opname in ("LOAD_CONST", "LOAD_SMALL_INT") else ...
            tests_for_none |= step.opname == "IS_OP" or step.opname.endswith("_NONE")
            tests_identity |= step.opname == "IS_OP" and constant is not None
            if step.opname == "IS_OP" and not isinstance(constant, bool | None | types.EllipsisType):
                raise _at(inner, step.offset, "It compares a number or a text with `is`. Use `==`.")
    return Code(tests_for_none, tests_identity)


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner(constant)


def _objection(step: dis.Instruction, after: dis.Instruction, function: types.CodeType) -> str | None:
    """Why an instruction cannot be traced, or None if it can."""
    name = step.opname
    if name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
        return WRITES
    if name in ("STORE_DEREF", "DELETE_DEREF") and step.argval in function.co_freevars:
        return WRITES
    # Python 3.10 marks the start of a `try`. Later ones mark its handler, as they do that of a `with`.
    if name == "SETUP_FINALLY" or (name == "PUSH_EXC_INFO" and after.opname != "WITH_EXCEPT_START"):
        return _CATCHES
    if name.startswith("MATCH_"):
        return "gpufeed does not follow `match`."
    special = name in _LOADS_ATTRIBUTE and step.argval.endswith("__") and step.argval not in SPECIAL_METHODS
    return "It reads a special attribute, which may lead anywhere." if special else None


class _Globals(dict[str, Any]):
    """The globals of a traced function. Each name is looked up once, when the code first needs it."""

    def __init__(self, look_up: Callable[[str], Any]) -> None:
        super().__init__(__builtins__={})
        self._look_up = look_up

    def __missing__(self, name: str) -> Any:
        value = self[name] = self._look_up(name)
        return value


def among_proxies(function: types.FunctionType, proxy_for: Callable[..., Any]) -> types.FunctionType:
    """A copy of the function, which reaches all that is outside it through `proxy_for(value, holder, name)`."""

    def look_up(name: str) -> Any:
        if name in function.__globals__:
            return proxy_for(function.__globals__[name], function.__globals__, name)
        builtins = function.__builtins__  # type: ignore[attr-defined]
        if name not in builtins:
            raise NotRecognised("The name is not defined.")
        return builtins[name] if name in _PLAIN_BUILTINS else proxy_for(builtins[name])

    cells = tuple(
        types.CellType(proxy_for(cell.cell_contents, cell, "cell_contents")) for cell in function.__closure__ or ()
    )
    defaults = tuple(map(proxy_for, function.__defaults__ or ()))
    copy = types.FunctionType(function.__code__, _Globals(look_up), None, defaults, cells)
    copy.__kwdefaults__ = {name: proxy_for(value) for name, value in (function.__kwdefaults__ or {}).items()}
    return copy


def placed(error: Exception) -> NotRecognised:
    """A refusal for `error` that names the traced code in which it was raised."""
    if isinstance(error, NotRecognised) and error.placed:
        return error
    refused = isinstance(error, NotRecognised)
    reason, kind = (str(error), NotRecognised) if refused else (f"It raises {type(error).__name__}: {error}.", Raised)
    entry, last = error.__traceback__, None
    while entry is not None:
        last, entry = entry if type(entry.tb_frame.f_globals) is _Globals else last, entry.tb_next
    return kind(reason) if last is None else _at(last.tb_frame.f_code, last.tb_lasti, reason, kind)


def _at(code: types.CodeType, offset: int, reason: str, kind: type[NotRecognised] = NotRecognised) -> NotRecognised:
    """A refusal that names and quotes the code at an offset."""
    starts = [line for start, line in dis.findlinestarts(code) if start <= offset and line]
    line = starts[-1] if starts else code.co_firstlineno
    text = linecache.getline(code.co_filename, line)
    if hasattr(code, "co_positions"):  # from Python 3.11 on
        first, last, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
        text = text.encode()[start:end].decode(errors="ignore") if first == last == line else text
    text = text.strip() if len(text.strip()) <= 70 else f"{text.strip()[:67]}..."
    refusal = kind(f"{code.co_filename}:{line}: {f'`{text}`. ' if text else ''}{reason}")
    refusal.placed = True
    return refusal
