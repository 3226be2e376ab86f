"""Every use of another library's private names. Each is imported late, and tests/base/test_private.py pins each."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Mapping
from typing import Any


def pinned(batch: Any) -> Any:
    """The batch as the stock loader pins it."""
    from torch.utils.data._utils.pin_memory import pin_memory

    return pin_memory(batch)


def collate_functions() -> Mapping[Any, Callable[..., Any]]:
    """What `default_collate` calls for each type."""
    from torch.utils.data._utils.collate import default_collate_fn_map

    return default_collate_fn_map


def end_workers(iterator: Any) -> None:
    """End the workers of a stock loader's iterator now, and not whenever a traceback lets go of it."""
    iterator._shutdown_workers()


def forget_iterator(loader: Any) -> None:
    """Drop the iterator that a stock loader keeps for its persistent workers."""
    loader._iterator = None


def has_cuda_context(index: int) -> bool:
    import torch

    return bool(torch._C._cuda_hasPrimaryContext(index))  # type: ignore[attr-defined]


def abandon_dali_pipeline(pipeline: Any) -> None:
    """Ending a pipeline joins threads that do not exist after fork, so a child must neither collect nor stop one."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(pipeline))
    pipeline._pipes.discard(weakref.ref(pipeline))  # DALI stops all of these at exit


def module_members(module: Any) -> dict[str, Any]:
    """The submodules and buffers of a `torch.nn.Module`, found without running its `__getattr__`."""
    own = getattr(module, "__dict__", {})
    return {**own.get("_buffers", {}), **own.get("_modules", {})}


def fills(transform: Any) -> Mapping[Any, Any]:
    """By the type of input, the fill that a torchvision transform really uses: v2 reads a copy of its attribute."""
    return vars(transform).get("_fill") or {"others": getattr(transform, "fill", None)}


def log_ratio(transform: Any) -> Any:
    """The copy of `ratio` from which a torchvision v2 transform draws, or None if it keeps none."""
    return vars(transform).get("_log_ratio")


def wake(iterator: Any) -> None:
    """Make the `next()` that waits for a stock loader's workers on another thread raise. The iterator is spoilt."""
    queue = iterator._data_queue
    queue.put(None)
    if hasattr(queue, "cancel_join_thread"):  # or the exit could wait for somebody to read this
        queue.cancel_join_thread()


def reported_length(loader: Any) -> int | None:
    """The length that an IterableDataset gave when `len(loader)` was last called."""
    return loader._IterableDataset_len_called


def learned_pairs(transform: Any) -> Any:
    """The pairs of operations from which torchvision's AutoAugment picks. v1 keeps them under a public name."""
    return vars(transform).get("_policies") or transform.policies


def has_shuffle_buffer(dataset: Any) -> bool:
    """Whether it is a Hugging Face stream with a shuffle buffer, whose content its `state_dict` leaves out."""
    steps = [getattr(dataset, "__dict__", {}).get("_ex_iterable")]
    for step in filter(None, steps):
        steps += [getattr(step, "ex_iterable", None), *getattr(step, "ex_iterables", ())]
    return any(type(step).__name__ == "BufferShuffledExamplesIterable" for step in steps)


def selected_rows(dataset: Any) -> Any:
    """The rows of its Arrow table that a Hugging Face Dataset shows, as an Arrow column. None if it shows them all."""
    return None if dataset._indices is None else dataset._indices.column(0)


def tensor_without_data(kind: type, ndim: int, dtype: Any) -> Any:
    """An instance of a Tensor subclass whose `__torch_dispatch__` is asked for everything, even its sizes."""
    import torch

    arguments: Any = {"dtype": dtype, "device": "cpu", "dispatch_sizes_strides_policy": "sizes"}
    return torch.Tensor._make_wrapper_subclass(kind, (1,) * ndim, **arguments)  # type: ignore[type-var]


def shared_bytes(count: int) -> Any:
    """A uint8 tensor that is born in shared memory, as the batches of torch's workers are."""
    import torch

    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(torch.UntypedStorage._new_shared(count))


#: What torch's modules and albumentations' transforms hold for their own bookkeeping. Leaving it out only saves time.
UNUSED_BY_TRANSFORMS = (
    *("_parameters", "_buffers", "_non_persistent_buffers_set", "_backward_pre_hooks", "_backward_hooks"),
    *("_is_full_backward_hook", "_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_state_dict_hooks"),
    *("_forward_pre_hooks_with_kwargs", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks"),
    *("_load_state_dict_post_hooks", "_key2func", "_available_keys"),
)


def version_of(tensor: Any) -> int:
    """How often torch has written to a tensor or to a view of it. It does not count for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def table_parts(table: Any) -> list[tuple[Any, str]]:
    """The objects and attributes in which a DataFrame or a Series of pandas keeps its values."""
    return [(table, "_mgr"), (table._mgr, "blocks"), *((block, "values") for block in table._mgr.blocks)]
