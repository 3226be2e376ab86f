"""Read a function from its first statement to its return, along the branches that every sample takes."""

from __future__ import annotations

import ast
import types
from dataclasses import replace
from typing import Any

from gpufeed.swap.inspecting import NotRecognised, entry_point
from gpufeed.swap.pure.lists import Stacker, unpacked
from gpufeed.swap.syntax import arrays, images
from gpufeed.swap.syntax.comprehensions import Comprehension, comprehension
from gpufeed.swap.syntax.expressions import Expressions
from gpufeed.swap.syntax.frame import SharedScope
from gpufeed.swap.syntax.residue import Residue
from gpufeed.swap.syntax.source import syntax_of
from gpufeed.swap.syntax.symbols import Const, NoMatch, holds_pixels, inside, plain
from gpufeed.swap.translate import untranslated
from gpufeed.swap.translate.steps import Cast
from gpufeed.swap.values import Listed, Rows, TracedImage, Unknown

_DEEPEST = 6
_GOES_ON = object()


def read_call(reading: SharedScope, function: Any, given: list[Any], named: dict[str, Any]) -> tuple[Any, Residue]:
    """What the call returns, and what is left of the function without its images."""
    receiver = (function.__self__,) if isinstance(function, types.MethodType) else ()
    function = function.__func__ if receiver else function
    definition, code = syntax_of(function), function.__code__
    parameters, defaults = code.co_varnames[: code.co_argcount], function.__defaults__ or ()
    names = dict(zip(parameters[::-1], map(Const, defaults[::-1]), strict=False))
    given = [*map(Const, receiver), *given]
    names |= dict(zip(parameters, given, strict=False)) | named
    starred = {part.arg for part in (definition.args.vararg, definition.args.kwarg) if part}
    loose = code.co_kwonlyargcount or any(getattr(node, "id", None) in starred for node in ast.walk(definition))
    if loose or names.keys() != set(parameters) or len(given) > len(parameters) or reading.depth >= _DEEPEST:
        raise NotRecognised(
            f"`{function.__name__}` ({code.co_filename}:{code.co_firstlineno}) takes `*` arguments or recurses."
        )
    known = {name: value.value for name, value in names.items() if isinstance(value, Const)}
    reader = Statements(reading, Residue(function, definition, known, receiver=receiver), names)
    reading.depth += 1
    try:
        result = reader.value(definition.body) if isinstance(definition, ast.Lambda) else reader.run(definition.body)
    finally:
        reading.depth -= 1
    return Const(None) if result is _GOES_ON else result, reader.residue


def unwrap(transform: Any, pixels: TracedImage, depth: int = 0) -> TracedImage:
    """The image after an object of the user's own that only passes it on to a library's transforms."""
    if (method := entry_point(transform)) is None:
        raise untranslated(transform)
    reading = SharedScope(0, Stacker(), depth=depth)
    result, _ = read_call(reading, method, [pixels], {})
    if reading.doubts:
        raise reading.doubts[0]
    if not isinstance(result, TracedImage) or not reading.translated or reading.openings:
        raise untranslated(transform)
    return result


class Statements(Expressions):
    def follow(self, function: Any, given: list[Any], named: dict[str, Any]) -> tuple[Any, Residue]:
        return read_call(self.reading, function, given, named)

    def unwrap(self, transform: Any, pixels: TracedImage) -> TracedImage:
        return unwrap(transform, pixels, self.reading.depth)

    def value(self, node: Any) -> Any:
        if (loop := comprehension(node, self.look_up)) and (result := self._unrolled(loop)) is not None:
            return result
        return super().value(node)

    def _unrolled(self, loop: Comprehension) -> Any:
        """Its value, if all of it is understood and has no image. It is read apart, so the user's code keeps it."""
        reading = SharedScope(self.reading.length, self.reading.stacker, depth=self.reading.depth + 1)
        names = {name: self.reading.settled(value) for name, value in self.names.items()}
        inner = Statements(reading, replace(self.residue, edits={}, helpers={}), names)
        results = []
        try:
            for entry in loop.entries(inner.value):
                inner._assign(loop.target, entry)
                results.append(tuple(map(inner.value, loop.parts)))
            result = loop.collected(results)
        except (NotRecognised, TypeError):
            return None
        return None if reading.doubts or reading.openings or reading.translated or holds_pixels(result) else result

    def run(self, body: list[ast.stmt]) -> Any:
        """The value that is returned, if these statements return."""
        for number, node in enumerate(body):
            if (result := self._statement(node)) is not _GOES_ON:
                for unreached in body[number + 1 :]:
                    self.residue.keep_only(unreached, [])
                return result
        return _GOES_ON

    def _statement(self, node: ast.stmt) -> Any:
        if isinstance(node, ast.Return):
            return self.value(node.value)
        if isinstance(node, ast.If):
            return self._branch(node)
        if isinstance(node, ast.With) and len(node.items) == 1 and self._enter(node.items[0]):
            return self.run(node.body)
        if isinstance(node, ast.Raise):
            raise self.refusal(node, "It is reached for every sample.")
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            value = self.value(node.value)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self._assign(target, value)
        elif isinstance(node, ast.AugAssign) and self._scales_own_copy(node):
            self.residue.keep_only(node, [])
        elif isinstance(node, ast.Expr):
            self.value(node.value)
        elif isinstance(node, ast.Assert) and (self._was_read(node.test) or self.decide(node.test)):
            self.residue.keep_only(node, [])
        elif not isinstance(node, ast.Pass):
            self.skip(node, "gpufeed does not follow this statement.")
        return _GOES_ON

    def _branch(self, node: ast.If) -> Any:
        guards = self._was_read(node.test) is False and isinstance(node.body[-1], ast.Raise)
        truth = False if guards else self._converts_if_needed(node) or self.decide(node.test)
        if truth is None:
            self.skip(node, "It depends on the sample.")
            return _GOES_ON
        self.residue.keep_only(node, taken := node.body if truth else node.orelse)
        return self.run(taken)

    def _was_read(self, test: ast.expr) -> bool | None:
        """True for `image is not None` and False for `image is None`, the usual checks after `cv2.imread`."""
        match test:
            case ast.Compare(ast.Name(name), [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
                return isinstance(op, ast.IsNot) if isinstance(self.names.get(name), TracedImage) else None
        return None

    def _converts_if_needed(self, node: ast.If) -> bool:
        """`if image.mode != "RGB": image = image.convert("RGB")` is the same as always converting."""
        match node:
            case ast.If(
                ast.Compare(ast.Attribute(ast.Name(name), "mode"), [ast.NotEq()], [ast.Constant(mode)]), [only], []
            ):
                return ast.unparse(only) == f"{name} = {name}.convert({mode!r})" and isinstance(
                    self.names.get(name), TracedImage
                )
        return False

    def _scales_own_copy(self, node: ast.AugAssign) -> bool:
        """`image /= 255` is `image = image / 255`, if no other name, here or in a caller, can see those floats."""
        match node:
            case ast.AugAssign(ast.Name(name), ast.Div(), ast.Constant(255)) if self.reading.depth == 1:
                image = self.names.get(name)
                if not isinstance(image, TracedImage) or image.steps[-1:] != (Cast("none"),):
                    return False
                holders = (part for part in inside(self.names) if isinstance(part, TracedImage))
                if sum(step is image.steps[-1] for part in holders for step in part.steps) == 1:
                    self.names[name] = images.divided(image, 255)
                    return True
        return False

    def _enter(self, item: ast.withitem) -> bool:
        """Only for a file or an image, which cannot swallow an exception."""
        context = item.context_expr
        if not isinstance(context, ast.Call) or ast.unparse(context.func).rpartition(".")[2] != "open":
            return False
        value = self.value(context)
        if item.optional_vars is not None:
            self._assign(item.optional_vars, value)
        return True

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            if target.id in self.captured:
                self.unknown(target, value, "A lambda or a generator above may read it.")
            self.names[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List) and not any(isinstance(one, ast.Starred) for one in target.elts):
            parts = self.attempt(target, value, lambda: _unpacked(value, len(target.elts)))
            for number, one in enumerate(target.elts):
                self._assign(one, parts if isinstance(parts, Unknown) else parts[number])
        elif isinstance(target, ast.Subscript) and type(owner := self.value(target.value)) is dict:
            key = self.value(target.slice)
            self.attempt(target, (owner, key, value), lambda: owner.update({plain(key): value}))
        else:
            reason = "It changes something that outlives the sample. Do that in `__init__`."
            if holds_pixels(value):
                raise self.refusal(target, reason)
            self.unknown(target, value, reason)
            self.skip(target, reason)


def _unpacked(value: Any, count: int) -> Any:
    if isinstance(value, Listed):
        return unpacked(value, count)
    if isinstance(value, Rows) and value.ndim and value.data.shape[1] == count:
        return [arrays.part(value, number) for number in range(count)]
    if isinstance(value, Const) and type(value.value) in (tuple, list):
        value = tuple(map(Const, value.value))
    if type(value) not in (tuple, list) or len(value) != count:
        raise NoMatch
    return tuple(value)
