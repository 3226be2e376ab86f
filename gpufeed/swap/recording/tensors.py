"""A tensor whose values are still to be made. torch asks it about every operation, on any thread."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch

from gpufeed.base import private
from gpufeed.base.nested import replaced
from gpufeed.swap.recording import methods, steps
from gpufeed.swap.recording.hooks import this_thread
from gpufeed.swap.recording.methods import NOT_RECORDABLE, frozen
from gpufeed.swap.recording.records import Record
from gpufeed.swap.recording.steps import Pixels, need

_RECORD, _MEMORY = "_gpufeed_record", "_gpufeed_memory"
_CPU = torch.device("cpu")
_DATA: Any = torch.Tensor.data


class _ComparesAsReal(type(torch.Tensor)):  # type: ignore[misc]
    """A metaclass that makes `type(tensor) == torch.Tensor` hold, for the look-ups in torch and torchvision."""

    real: type

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.real

    def __ne__(cls, other: object) -> bool:
        return not cls == other

    def __hash__(cls) -> int:
        return hash(cls.real)

    def __call__(cls, *given: Any, **named: Any) -> Any:
        return cls.real(*given, **named)


# multiprocessing pickles a tensor's class along with its storage.
copyreg.pickle(_ComparesAsReal, lambda kind: (operator.getitem, ((kind.real,), 0)))  # type: ignore[arg-type, return-value]


def _known(name: str, answer: Callable[[Pixels], Any]) -> property:
    """A property that is answered from the record, without making the tensor."""

    def get(tensor: Any) -> Any:
        record = record_of_tensor(tensor)
        return getattr(real_tensor(tensor), name) if record is None else answer(record.pixels)  # type: ignore[arg-type]

    return property(get)


class RecordedTensor(torch.Tensor, metaclass=_ComparesAsReal):
    """Behaves as a tensor, and records what it can. Once its values are made, it forwards to the real one."""

    real = torch.Tensor  # type: ignore[assignment]
    shape = _known("shape", lambda pixels: torch.Size(pixels.shape))
    ndim = _known("ndim", lambda pixels: len(pixels.shape))
    dtype = _known("dtype", lambda pixels: pixels.dtype)
    device = _known("device", lambda pixels: _CPU)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self).real

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Answer or record an operation, or else run it on the real tensors."""
        first, kwargs, name = args[0] if args else None, kwargs or {}, _name(function)
        if (record := record_of_tensor(first)) is not None:
            with contextlib.suppress(*NOT_RECORDABLE):
                if name in _QUESTIONS:
                    return _QUESTIONS[name](record.pixels, *args[1:], **kwargs)
                need(this_thread.recording is record.recording and record.may_go_on)
                return _recorded(first, record, name, function, args[1:], kwargs)
        result = function(*replaced(args, real_tensor), **replaced(kwargs, real_tensor))
        if not is_recorded_tensor(first):
            return result
        if name in ("resize_", "resize_as_", "set_"):  # compiled code takes the memory's address before its sizes
            _for_compiled_code(first)
        if name == "detach" and _RECORD in vars(first):  # nn.Parameter insists on the same class
            made = Record(vars(first)[_RECORD].recording, None, type(result), lambda _: result)
            return _standing_for(made, made.value().shape, result.dtype)
        return first if result is real_tensor(first) else result

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Run an operation of compiled code, which goes past `__torch_function__`, on the real tensors."""
        given = replaced(args, _for_compiled_code)
        result = function(*given, **replaced(kwargs or {}, _for_compiled_code))
        if args and is_recorded_tensor(args[0]) and result is given[0] is not real_tensor(args[0]):
            real_tensor(args[0]).copy_(result)
        return result

    def as_subclass(self, cls: Any) -> Any:
        cls, record = cls.real if isinstance(cls, _ComparesAsReal) else cls, record_of_tensor(self)
        ours = cls is torch.Tensor or (cls.__name__, cls.__module__.partition(".")[0]) == ("Image", "torchvision")
        if record is None or not (ours and record.may_go_on and this_thread.recording is record.recording):
            return real_tensor(self).as_subclass(cls)
        return tensor_for(record.then(record.pixels, cls, lambda real: real.as_subclass(cls), shares=True))


@functools.cache
def _class_for(real: type) -> Any:
    """The class of recorded tensors that passes for `real`, as torchvision tells an Image from a tensor by class."""
    members: dict[str, Any] = {"real": real, "__module__": real.__module__}
    if hasattr(real, "wrap"):
        members["wrap"] = real.wrap
    return _ComparesAsReal(
        real.__name__, (RecordedTensor,) if real is torch.Tensor else (RecordedTensor, real), members
    )


def tensor_for(record: Record) -> Any:
    """A new tensor that stands for `record`."""
    assert record.pixels is not None
    return _standing_for(record, record.pixels.shape, record.pixels.dtype)


def _standing_for(record: Record, shape: Any, dtype: torch.dtype) -> Any:
    memory = torch.empty(shape, dtype=dtype, device=_CPU)  # it costs nothing until it is written to
    tensor = private.watched_tensor(_class_for(record.form), memory)
    vars(tensor).update({_RECORD: record, _MEMORY: memory})
    record.handle = weakref.ref(tensor)
    return tensor


def is_recorded_tensor(thing: Any) -> bool:
    return isinstance(type(thing), _ComparesAsReal)


def record_of_tensor(thing: Any) -> Record | None:
    """Its record, while its values are still to be made."""
    record = vars(thing).get(_RECORD) if is_recorded_tensor(thing) else None
    return None if record is None or record.is_made else record


def has_own_attributes(tensor: Any) -> bool:
    """Whether the user's code has set an attribute on a recorded tensor."""
    return len(vars(tensor)) > 2


def real_tensor(thing: Any) -> Any:
    """The real tensor behind a recorded one, which is made if need be. Anything else stays as it is."""
    if not is_recorded_tensor(thing):
        return thing
    if _RECORD not in vars(thing):  # somebody has given an ordinary tensor the class of a recorded one
        return private.unwatched_tensor(thing, type(thing).real)
    return vars(thing)[_RECORD].value()


def make_tensor(tensor: Any) -> None:
    """Turn a recorded tensor into the real one. If somebody watches it, it goes on forwarding to that."""
    record, real = vars(tensor)[_RECORD], real_tensor(tensor)
    record.handle = None
    vars(real).update({name: value for name, value in vars(tensor).items() if name not in (_RECORD, _MEMORY)})
    if not real.requires_grad:
        same = real.as_subclass(type(real))
        vars(same).update(vars(real))
        private.exchange_tensors(tensor, same)


class _AssignsRealData:
    """Stands in for `Tensor.data`. torch's own takes over an assigned tensor's memory without asking that tensor."""

    def __get__(self, tensor: Any, kind: type | None = None) -> Any:
        return _DATA.__get__(tensor, kind)

    def __set__(self, tensor: Any, value: Any) -> None:
        _DATA.__set__(tensor, real_tensor(value))


REAL_DATA = torch.Tensor, "data", _AssignsRealData()


def _for_compiled_code(thing: Any) -> Any:
    """The real tensor, after filling the recorded tensor's own memory with its values.

    Code such as `to_dlpack` reads that memory directly, and asks for its sizes first.
    """
    if not is_recorded_tensor(thing) or _RECORD not in vars(thing):
        return real_tensor(thing)
    record, memory = vars(thing)[_RECORD], vars(thing)[_MEMORY]
    with record.recording.lock, torch.inference_mode(memory.is_inference()), torch.no_grad():
        alone, real = not record.is_made and record.is_alone_in_memory, record.value()
        if real.data_ptr() != memory.data_ptr():
            memory.resize_(real.shape).copy_(real)
            if alone:
                real.set_(memory)
    return real if real.is_contiguous() else memory


def _name(function: Any) -> str:
    """The name of a method, a function or a property of torch's own, or "" for any other."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return getattr(function.__self__, "__name__", "")
    return (
        name if function in (getattr(torch.Tensor, name, None), vars(torch).get(name)) else _ALIASES.get(function, "")
    )


def _to(pixels: Pixels, *given: Any, dtype: Any = None, device: Any = "cpu") -> Pixels:
    """Record `Tensor.to` with a dtype, or with the CPU as its device."""
    for value in (*given, dtype, device):
        if isinstance(value, torch.dtype):
            pixels = steps.cast(pixels, value)
        else:
            need(value is None or (isinstance(value, str | torch.device) and str(value) == "cpu"))
    return pixels


def _type(pixels: Pixels, dtype: Any) -> Pixels:
    need(isinstance(dtype, torch.dtype))
    return steps.cast(pixels, dtype)


def _requires_grad(pixels: Pixels, wanted: Any) -> Pixels:
    need(wanted is False)
    return pixels


def _arithmetic(sign: str, pixels: Pixels, operand: Any, reflected: bool = False) -> Pixels:
    """Record an arithmetic operation, with the dtype that torch would give its result."""
    if isinstance(operand, torch.Tensor):
        need(type(operand) is torch.Tensor and operand.is_cpu and not operand.requires_grad)
        need(operand.dtype == torch.float32 and pixels.dtype != torch.float16 and pixels.dtype != torch.bfloat16)
        dtype = torch.promote_types(pixels.dtype, operand.dtype)
    else:
        need(type(operand) in (int, float) or isinstance(operand, float))
        need(pixels.dtype.is_floating_point or sign == "/" or isinstance(operand, float))
        dtype = pixels.dtype if pixels.dtype.is_floating_point else torch.get_default_dtype()
    return methods.arithmetic(pixels, sign, operand, dtype, reflected)


_QUESTIONS: dict[str, Callable[..., Any]] = {
    "size": lambda pixels, dim=None: torch.Size(pixels.shape) if dim is None else pixels.shape[dim],
    "dim": lambda pixels: len(pixels.shape),
    "__len__": lambda pixels: pixels.shape[0],
    "numel": lambda pixels: pixels.channels * pixels.height * pixels.width,
    "is_floating_point": lambda pixels: pixels.dtype.is_floating_point,
    "requires_grad": lambda pixels: False,
    "is_cpu": lambda pixels: True,
    "is_cuda": lambda pixels: False,
}
_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}
_CASTS |= {"long": torch.int64, "int": torch.int32, "byte": torch.uint8}
#: These give the tensor itself if nothing changes.
_CONVERSIONS: dict[str, Callable[..., Pixels]] = {
    **{name: functools.partial(steps.cast, dtype=dtype) for name, dtype in _CASTS.items()},
    "to": _to,
    "type": _type,
    "cpu": methods.same,
    "requires_grad_": _requires_grad,
}
_VIEWS: dict[str, Callable[..., Pixels]] = {
    **dict.fromkeys(("contiguous", "detach"), methods.same),
    **dict.fromkeys(("transpose", "swapaxes"), methods.swap_axes),
    **dict.fromkeys(("movedim", "moveaxis"), methods.move_axis),
    **dict.fromkeys(("view", "reshape"), methods.reshape),
    "flatten": methods.flatten,
    "permute": methods.permute,
    "unsqueeze": methods.add_axis,
    "squeeze": methods.squeeze,
    "__getitem__": methods.index,
}
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "true_divide": "/"}
_COPIES: dict[str, Callable[..., Pixels]] = {
    **{name: functools.partial(_arithmetic, sign) for name, sign in _SIGNS.items()},
    "__rsub__": functools.partial(_arithmetic, "-", reflected=True),
    "clone": methods.same,
    "flip": methods.mirror,
}
_IN_PLACE: dict[str, Callable[..., Pixels]] = {
    **{f"{name}_": _COPIES[name] for name in _SIGNS},
    "__setitem__": methods.assign,
}
_ALIASES = {torch.Tensor.__itruediv__: "div_"}


def _recorded(tensor: Any, record: Record, name: str, function: Any, given: Any, named: Any) -> Any:
    """Record a call on a tensor whose values are still to be made, or raise one of the NOT_RECORDABLE errors."""
    describe = _CONVERSIONS.get(name) or _VIEWS.get(name) or _COPIES.get(name) or _IN_PLACE[name]
    before: Any = record.pixels
    need(name in _CONVERSIONS or not before.is_flattened)
    pixels, given, named = describe(before, *given, **named), frozen(given), frozen(named)
    if name in _IN_PLACE:
        need(record.form is torch.Tensor and pixels.dtype == before.dtype and record.is_alone_in_memory)

        def on_a_copy(real: torch.Tensor) -> torch.Tensor:
            function(copied := real.clone(), *given, **named)
            return copied

        after = vars(tensor)[_RECORD] = record.then(pixels, torch.Tensor, on_a_copy)
        record.handle, after.handle = None, record.handle
        return None if name == "__setitem__" else tensor
    form, unchanged = record.form, name in _CONVERSIONS and pixels.dtype == before.dtype
    if form is not torch.Tensor:  # torchvision decides by the method and by a setting whether the class stays
        example: Any = torch.zeros([1] * len(before.axes), dtype=before.dtype, device=_CPU).as_subclass(form)
        form = type(function(example, *given, **named) if name in (*_CONVERSIONS, "clone", "detach") else example + 0)
    if unchanged and form is record.form:
        return tensor
    shares = unchanged or name in _VIEWS
    return tensor_for(record.then(pixels, form, lambda real: function(real, *given, **named), shares))
