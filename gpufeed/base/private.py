"""Every use of another library's private names. Each is imported late, and tests/base/test_private.py pins each."""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any


def pinned(batch: Any) -> Any:
    """The batch as the stock loader pins it."""
    from torch.utils.data._utils.pin_memory import pin_memory

    return pin_memory(batch)


def collated(samples: Any, functions: dict[Any, Callable[..., Any]]) -> Any:
    """As `default_collate`, with other functions for each type."""
    from torch.utils.data._utils.collate import collate

    return collate(samples, collate_fn_map=functions)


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


def watched_tensor(kind: type, memory: Any) -> Any:
    """A tensor of a subclass, over this memory, whose `__torch_dispatch__` is asked for everything, even its sizes."""
    import torch

    return torch.Tensor._make_subclass(kind, memory, dispatch_sizes_strides_policy="sizes")  # type: ignore[call-arg, type-var]


def unwatched_tensor(tensor: Any, kind: type) -> Any:
    """A tensor of another class over the memory of one that has a `__torch_dispatch__`."""
    import torch

    with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():  # type: ignore[attr-defined]
        return torch.Tensor.as_subclass(tensor, kind)  # type: ignore[type-var]


def exchange_tensors(first: Any, second: Any) -> None:
    """Let each object become the other, unless compiled code holds one. `swap_tensors` would trust `__class__`."""
    import torch

    with torch._C.DisableTorchFunctionSubclass():
        if first._use_count() == second._use_count() == 1:
            kinds, set_class = (type(second), type(first)), vars(object)["__class__"].__set__
            set_class(first, kinds[0]), set_class(second, kinds[1])
            first.__dict__, second.__dict__ = second.__dict__, first.__dict__
            torch._C._swap_tensor_impl(first, second)


def v2_kernels(functional: Any) -> dict[type, Any]:
    """The table in which a function of torchvision's v2 finds its kernel for each class of input."""
    from torchvision.transforms.v2.functional._utils import _KERNEL_REGISTRY

    return _KERNEL_REGISTRY[functional]


def torchcodecs_jpeg_decoder() -> tuple[dict[str, Any], str] | None:
    """The namespace and the name of the operator that TorchCodec gives a JPEG's bytes and a mode, once imported."""
    names = getattr(sys.modules.get("torchcodec.decoders._image_decoders"), "__dict__", {})
    return (names, "_decode_jpeg") if "_decode_jpeg" in names else None


def pillows_core_name() -> str:
    """The attribute in which a Pillow image holds its pixels."""
    from PIL import Image

    return "_im" if isinstance(vars(Image.Image).get("im"), property) else "im"


def describe_image(image: Any, mode: str, size: tuple[int, int]) -> None:
    image._mode, image._size = mode, size


def give_text(image: Any, text: dict[str, Any] | None) -> None:
    """A PNG knows its `text` only once it has been decoded."""
    if text is not None:
        image._text = text


def mark_as_loaded(image: Any) -> None:
    """Leave an opened file as Pillow does once it has decoded it."""
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        image.fp.close()
    image.tile, image.fp, image.readonly = [], None, 0


def shared_bytes(count: int) -> Any:
    """A uint8 tensor that is born in shared memory, as the batches of torch's workers are."""
    import torch

    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(torch.UntypedStorage._new_shared(count))


def version_of(tensor: Any) -> int:
    """How often torch has written to a tensor or to a view of it. It does not count for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def table_parts(table: Any) -> list[tuple[Any, str]]:
    """The objects and attributes in which a DataFrame or a Series of pandas keeps its values."""
    return [(table, "_mgr"), (table._mgr, "blocks"), *((block, "values") for block in table._mgr.blocks)]
