"""Work out what an expression gives for every sample at once, by trying the patterns on its operands."""

from __future__ import annotations

import ast
import contextlib
import types
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from gpufeed.errors import GpufeedError
from gpufeed.swap.inspecting import NotRecognised, entry_point, is_installed, on_class
from gpufeed.swap.pure import huggingface
from gpufeed.swap.pure.lists import field_of, looked_up
from gpufeed.swap.syntax import arrays, constants, frames, images
from gpufeed.swap.syntax.calls import pattern_name
from gpufeed.swap.syntax.frame import Frame
from gpufeed.swap.syntax.residue import Residue
from gpufeed.swap.syntax.symbols import Const, Index, NoMatch, holds_pixels, is_simple, plain
from gpufeed.swap.translate import forms, library_of, require_as_shipped, translate_by_keyword, without_effect
from gpufeed.swap.values import Listed, Rows, TracedImage, Unknown

#: What a pattern raises where the user's own call would fail, or has other arguments than the pattern knows.
_MISFITS = (TypeError, ValueError, LookupError, RuntimeError, ArithmeticError, AttributeError, GpufeedError)
_VARIES = "It depends on the sample."


class Expressions(Frame):
    def follow(self, function: Any, given: list[Any], named: dict[str, Any]) -> tuple[Any, Residue]:
        """Read a call of another function."""
        raise NotImplementedError

    def unwrap(self, transform: Any, pixels: TracedImage) -> TracedImage:
        raise NotImplementedError

    def value(self, node: Any) -> Any:
        if node is None:
            return Const(None)
        method = getattr(self, f"_{type(node).__name__.lower()}", None)
        starred = any(isinstance(part, ast.Starred) for part in ast.iter_child_nodes(node))
        if method is None or starred:
            return self.skip(node, "It is not an operation that gpufeed knows.")
        return self.reading.settled(method(node))

    def attempt(self, node: ast.AST, operands: Any, pattern: Callable[[], Any], kept: Any = None) -> Any:
        """What `pattern` gives. If that is an image, only the operand `kept` stays in the user's code."""
        try:
            result = pattern()
        except NotRecognised as reason:
            return self.unknown(node, operands, reason)
        except _MISFITS:
            return self.unknown(node, operands, "Its arguments are not those that gpufeed knows for it.")
        if kept is not None and isinstance(result, TracedImage):
            self.residue.keep_only(node, kept)
        return result

    def _constant(self, node: ast.Constant) -> Any:
        return Const(node.value)

    def _name(self, node: ast.Name) -> Any:
        return self.attempt(node, (), lambda: self.look_up(node.id))

    def _tuple(self, node: ast.Tuple) -> Any:
        return tuple(map(self.value, node.elts))

    def _list(self, node: ast.List) -> Any:
        return list(map(self.value, node.elts))

    def _slice(self, node: ast.Slice) -> Any:
        parts = tuple(map(self.value, (node.lower, node.upper, node.step)))

        def pattern() -> slice:
            if not all(isinstance(part, Const | Index | Rows | Listed) for part in parts):
                raise NoMatch(_VARIES)
            return slice(*map(self._index, parts))

        return self.attempt(node, parts, pattern)

    def _index(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self._index, value))
        return arrays.as_index(value, self.reading.length)

    def _dict(self, node: ast.Dict) -> Any:
        if None in node.keys:
            return self.skip(node, "It merges dicts.")
        keys, values = tuple(map(self.value, node.keys)), tuple(map(self.value, node.values))
        return self.attempt(node, (keys, values), lambda: dict(zip(plain(keys), values, strict=True)))

    def _attribute(self, node: ast.Attribute) -> Any:
        return self._member(node, self.value(node.value))

    def _member(self, node: ast.Attribute, owner: Any) -> Any:
        def pattern() -> Any:
            if isinstance(owner, frames.TableRows):
                return frames.member(owner, node.attr)
            if isinstance(owner, Const) and frames.is_table(owner.value):
                return frames.member(owner.value, node.attr)
            if isinstance(owner, Const):
                return Const(constants.member(owner.value, node.attr))
            if isinstance(owner, Listed):
                return field_of(owner, node.attr)
            if isinstance(owner, Rows) and node.attr == "T" and owner.form != "python":
                return owner.permuted(range(owner.ndim)[::-1])
            raise NoMatch

        return self.attempt(node, owner, pattern)

    def _subscript(self, node: ast.Subscript) -> Any:
        owner, key = self.value(node.value), self.value(node.slice)
        if isinstance(owner, Const) and isinstance(owner.value, torch.utils.data.Dataset):
            method = on_class(owner.value, "__getitem__")
            return self._followed(node, types.MethodType(method, owner.value), [key], {}, [node.slice], [])

        def pattern() -> Any:
            if isinstance(owner, TracedImage):
                return images.part(owner, plain(key))
            if isinstance(owner, Rows | Listed):
                return arrays.part(owner, plain(key))
            if type(owner) in (tuple, list, dict):
                return owner[plain(key)]
            if isinstance(owner, frames.TableRows):
                return frames.part(owner, plain(key))
            if isinstance(owner, frames.ByPosition):
                return frames.at(owner.table, self._index(key))
            if not isinstance(owner, Const):
                raise NoMatch
            return self._stored_part(owner.value, key)

        return self.attempt(node, (owner, key), pattern, node.value if isinstance(owner, TracedImage) else None)

    def _stored_part(self, stored: Any, key: Any) -> Any:
        entries, stacker = huggingface.as_dict(stored), self.reading.stacker
        if frames.is_table(stored):
            return frames.columns(stored, plain(key))
        if huggingface.is_dataset(stored) and isinstance(index := self._index(key), Index):
            return {
                name: arrays.indexed(column, index, stacker) for name, column in huggingface.columns_of(stored).items()
            }
        if isinstance(key, Const) and type(entries) in (tuple, list, dict) and is_simple(key.value):
            return Const(entries[key.value])
        if type(stored) is dict and isinstance(key, Listed):
            return looked_up(stored, key)
        return arrays.indexed(stored, self._index(key), stacker)

    def _binop(self, node: ast.BinOp) -> Any:
        left, right = self.value(node.left), self.value(node.right)

        def pattern() -> Any:
            if isinstance(node.op, ast.Div) and isinstance(left, TracedImage | Rows | Listed):
                with contextlib.suppress(NotRecognised):
                    return images.divided(self._pixels(left), plain(right))
                raise NoMatch
            if isinstance(node.op, ast.Add) and type(left) is tuple and type(right) is tuple:
                return left + right
            sides = self._index((left, right))
            if not all(isinstance(side, Const | Index) for side in sides):
                raise NoMatch
            return constants.arithmetic(node.op, *sides)

        return self.attempt(node, (left, right), pattern, node.left)

    def _unaryop(self, node: ast.UnaryOp) -> Any:
        operand = self.value(node.operand)
        if isinstance(node.op, ast.USub):
            return self.attempt(node, operand, lambda: constants.arithmetic(ast.Sub(), Const(0), operand))
        truth = constants.truth(operand) if isinstance(node.op, ast.Not) else None
        return self.unknown(node, operand, _VARIES) if truth is None else Const(not truth)

    def _compare(self, node: ast.Compare) -> Any:
        sides = tuple(map(self.value, (node.left, *node.comparators)))
        pairs = list(zip(node.ops, sides, sides[1:], strict=False))
        length = self.reading.length
        return self.attempt(node, sides, lambda: Const(all(constants.comparison(*pair, length) for pair in pairs)))

    def _boolop(self, node: ast.BoolOp) -> Any:
        for part in node.values:
            if (truth := constants.truth(value := self.value(part))) is None:
                self.unknown(node, value, _VARIES)
                return self.skip(node, _VARIES)
            if truth == isinstance(node.op, ast.Or):
                break
        return value

    def _ifexp(self, node: ast.IfExp) -> Any:
        if (truth := self.decide(node.test)) is None:
            return self.skip(node, _VARIES)
        self.residue.keep_only(node, taken := node.body if truth else node.orelse)
        return self.value(taken)

    def decide(self, test: ast.expr) -> bool | None:
        """The outcome of a test, if it is the same for every sample."""
        if (truth := constants.truth(value := self.value(test))) is None:
            self.unknown(test, value, _VARIES)
        return truth

    def _call(self, node: ast.Call) -> Any:
        if any(word.arg is None for word in node.keywords):
            return self.skip(node, "It passes arguments with `**`.")
        nodes, name = list(node.args), None
        if isinstance(node.func, ast.Attribute):
            owner = self.value(node.func.value)
            method = isinstance(owner, TracedImage | Rows | Listed | frames.TableRows)
            callee = owner if method else self._member(node.func, owner)
            name, nodes = (f".{node.func.attr}", [node.func.value, *nodes]) if method else (None, nodes)
        else:
            callee = self.value(node.func)
        given = [*([callee] if name else []), *map(self.value, node.args)]
        named = {str(word.arg): self.value(word.value) for word in node.keywords}
        operands = (callee, tuple(given), tuple(named.values()))
        function = callee.value if isinstance(callee, Const) else None
        name = name or pattern_name(function)
        if name and given and not (function is int and isinstance(given[0], Index)):
            return self._pattern(node, name, nodes[0], given, named, operands)
        if library_of(function):
            return self._transform(node, function, given, named)
        if function is dict and not given:
            return named
        if function is super:
            return self.attempt(node, operands, lambda: self._parent(given))
        if own := self._own_code(function):
            return self._followed(node, own, given, named, node.args, node.keywords)
        return self.attempt(node, operands, lambda: constants.builtin(None if named else function, given))

    def _own_code(self, callee: Any) -> Any:
        """The function or method that the call runs, if it is the user's or a dataset's."""
        if not isinstance(callee, types.FunctionType | types.MethodType):
            callee = entry_point(callee)
        function = getattr(callee, "__func__", callee)
        if not isinstance(function, types.FunctionType):
            return None
        neighbour = function.__globals__ is self.residue.function.__globals__
        return (
            callee
            if neighbour or function.__name__ == "__getitem__" or not is_installed(function.__code__.co_filename)
            else None
        )

    def _parent(self, given: list[Any]) -> Const:
        own = self.residue.function.__code__.co_varnames[0]
        return Const(super(*plain(given or [self.look_up("__class__"), self.look_up(own)])))

    def _pixels(self, value: Any) -> TracedImage:
        value = self.reading.stacker.rows(value) if isinstance(value, Listed) else value
        return replace(forms.as_pixels(value), picks=value.picks)

    def _pattern(
        self, node: ast.Call, name: str, first: ast.expr, given: list[Any], named: dict[str, Any], operands: Any
    ) -> Any:
        def pattern() -> Any:
            if name in images.OPENERS and not holds_pixels(operands):
                site = self.reading.openings
                table, subject = images.OPENERS, images.OpenerCall(site, "pillow", self.reading.channels(site), False)
            elif name == ".to_numpy" and isinstance(given[0], frames.TableRows):
                table, subject = {name: frames.values}, given[0]  # type: ignore[dict-item,assignment]
            elif name in arrays.PATTERNS and not isinstance(given[0], TracedImage):
                table, subject = arrays.PATTERNS, arrays.as_rows(given[0], self.reading.stacker, self.reading.length)  # type: ignore[assignment]
            elif name in images.PATTERNS:
                table, subject = images.PATTERNS, self._pixels(given[0])  # type: ignore[assignment]
            else:
                raise NoMatch
            return table[name](subject, *plain(given[1:]), **{key: plain(part) for key, part in named.items()})

        result = self.attempt(node, operands, pattern, first)
        if name in images.OPENERS:
            if isinstance(result, Unknown):
                raise self.reading.doubts[-1]
            self.reading.openings += 1
            self.residue.leave_unopened(node, first)
        return result

    def _transform(self, node: ast.Call, transform: Any, given: list[Any], named: dict[str, Any]) -> Any:
        try:
            if list(named) == ["image"] and not given and library_of(transform) == "albumentations":
                result: Any = {"image": translate_by_keyword(transform, self._pixels(named["image"]))}
                self.residue.keep_as_entry(node, "image", node.keywords[0].value)
            elif len(given) == 1 and not named:
                result = without_effect(transform, self._pixels(given[0]), self.unwrap)
                self.residue.keep_only(node, node.args[0])
            else:
                raise NotRecognised(
                    "The transform gets more than one image. Use Pipeline(dataset, transforms) for masks."
                )
        except NotRecognised as reason:
            raise self.refusal(node, reason) from None
        self.reading.translated += 1
        return result

    def _followed(
        self,
        node: ast.AST,
        function: Any,
        given: list[Any],
        named: dict[str, Any],
        nodes: list[ast.expr],
        words: list[ast.keyword],
    ) -> Any:
        """A call of the user's own function, or of another dataset."""
        operands, reading = (tuple(given), tuple(named.values())), self.reading
        doubts, openings, with_images = len(reading.doubts), reading.openings, holds_pixels(operands)
        try:
            for receiver in [function.__self__] if isinstance(function, types.MethodType) else ():
                require_as_shipped(receiver)
            result, residue = self.follow(function, given, named)
        except NotRecognised as reason:
            if with_images or reading.openings > openings:
                raise self.refusal(node, reason) from None
            del reading.doubts[doubts:]
            return self.unknown(node, operands, reason)
        self.residue.call_instead(node, residue, nodes, words)
        return Unknown() if len(reading.doubts) > doubts and isinstance(result, Const) else result
