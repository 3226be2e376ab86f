"""Make torch's DataLoader build ours.

The class stays where it is, so every spelling, every earlier import and every `isinstance` keeps working. Its
`__init__` turns the new object into one of a class that also derives from ours.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal

from gpufeed.tools.run.environment import Options, variables
from gpufeed.tools.run.report import Report
from gpufeed.tools.scripts import after_import

if TYPE_CHECKING:
    from gpufeed.base.devices import DeviceLike

_PASSES_ALL_ON = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS

#: The last one is in force.
_options: list[Options] = []
_report = Report()


def patch(
    *, device: DeviceLike | None = None, cache: bool | Literal["disk"] = False
) -> contextlib.AbstractContextManager[Any]:
    """From now on, torch's DataLoader and its subclasses are gpufeed's, here and in Python processes started from here.

    It takes effect at once. Used in a `with`, it ends with the block. A swapped loader's class derives from the one
    that you named and from `gpufeed.DataLoader`, so it has `explain()`. It has no `state_dict`, so that a Lightning
    checkpoint also resumes without gpufeed.

    Args:
        device: Where batches arrive, for each loader that does not say. None leaves them where torch would.
        cache: True or "disk", for each loader of a map-style dataset that does not say.
    """
    before = _options[-1] if _options else Options()
    named = before.device if device is None else device if isinstance(device, int) else str(device)
    return start(Options(named, cache or before.cache, before.reports))


def start(options: Options) -> contextlib.ExitStack:
    """Closing the result ends the swap."""
    _hook()
    undo = contextlib.ExitStack()
    for name, value in variables(options._replace(expects_loaders=False)).items():
        undo.callback(os.environ.update, {name: os.environ[name]} if name in os.environ else {})
        undo.callback(os.environ.pop, name, None)
        os.environ[name] = value
    _options.append(options)
    undo.callback(_options.pop)
    if options.expects_loaders:
        _report.print_at_exit()
    return undo


@functools.cache
def _hook() -> None:
    after_import("torch.utils.data.dataloader", _hook_torch)
    after_import("gpufeed.loader", _hook_ours)


def _hook_torch() -> None:
    stock = sys.modules["torch.utils.data.dataloader"].DataLoader
    original = stock.__init__

    @functools.wraps(original)
    def init(loader: Any, *args: Any, **keywords: Any) -> None:
        # Our own inner loaders and baselines must stay stock.
        if not _options or _caller(sys._getframe(1)).startswith("gpufeed."):
            return original(loader, *args, **keywords)
        from gpufeed.tools.run.swapped import Swapped, can_swap, swapped_class

        named: type = type(loader)
        if not can_swap(named):
            return original(loader, *args, **keywords)
        object.__setattr__(loader, "__class__", swapped_class(named))
        Swapped.__init__(loader, *args, **keywords)

    stock.__init__ = init


def _hook_ours() -> None:
    from torch.utils import data

    from gpufeed.runtime.resources import LoaderResources

    ours = sys.modules["gpufeed.loader"].DataLoader
    build, prepare = ours.__init__, LoaderResources._prepare

    @functools.wraps(build)
    def init(loader: Any, dataset: Any, *args: Any, **keywords: Any) -> None:
        if not _options or data.get_worker_info() or _caller(sys._getframe(1)).startswith("gpufeed.tools."):
            return build(loader, dataset, *args, **keywords)
        options = _options[-1]
        cache = not isinstance(dataset, data.IterableDataset) and options.cache
        build(loader, dataset, *args, **{"device": options.device, "cache": cache, **keywords})
        if options.reports:
            _report.note_built(loader, sys._getframe(1))

    # The report takes the plan of each real pass. `explain()` would read samples that the script did not ask for.
    def prepare_and_note(resources: LoaderResources, loader: Any, *args: Any) -> Any:
        prepared = prepare(resources, loader, *args)
        _report.note_pass(loader, prepared[0])
        return prepared

    ours.__init__, LoaderResources._prepare = init, prepare_and_note  # type: ignore[assignment, method-assign]


def _caller(frame: FrameType) -> str:
    """The module that builds a loader. Lightning, the doctor and this module put wrappers in between."""
    while frame.f_back and frame.f_code.co_flags & _PASSES_ALL_ON == _PASSES_ALL_ON:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))
