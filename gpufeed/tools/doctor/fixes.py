"""What to do about each finding."""

from __future__ import annotations

from gpufeed.base.units import duration
from gpufeed.tools.doctor.record import LoaderSite
from gpufeed.tools.doctor.wording import where

SYNC = (
    "Keep the values on the device, as in `total += loss.detach()`, and read or print them once an epoch, or every "
    "hundred steps."
)
DISCARDED = "Assign the result, as in `x = x.to(device)`. Or let batches arrive there: gpufeed.DataLoader(device=...)."
REBUILT = "Build the loader once, before the epochs. With shuffle=True, each pass is shuffled anew."
PERSIST = "Pass persistent_workers=True, so that the workers outlive a pass."
NESTED = "Evaluate after each epoch, or less often, or on fewer batches."
SMALL = (
    "Train this model on the CPU, as with gpufeed.DataLoader(device='cpu'). If it has to be a GPU, use far larger "
    "batches, or train several models at once."
)
MOVE_MODEL = "Call `model.to('cuda')` before the optimiser is made, and move each batch too."
CHECK_SETUP = "Run `gpufeed doctor` without a script, which says why."


def more_gpus(count: int) -> str:
    return (
        f"Wrap the model in DistributedDataParallel, give gpufeed.DataLoader shard='even', and start the script with "
        f"`torchrun --nproc-per-node {count}`. Mend any wait for data first, as more GPUs would only wait too."
    )


def for_wait(source: LoaderSite, cores: int, guarded: bool) -> str:
    """What the swap would do for this very dataset, or what else would help."""
    swap = source.swap
    call = f"Use `gpufeed run --device auto`, or gpufeed.DataLoader(..., device='auto') at {where(source.place)}"
    if swap is None:
        return f"{call}, and print its `explain()`. {_workers(source, cores, guarded)}"
    reasons = " ".join(swap.reasons)
    if swap.engine == "workers" and not swap.accelerated:
        opening = "This loader runs" if source.ours else "gpufeed.DataLoader would run"
        if swap.cacheable and "cache=True" not in reasons:
            reasons += " If each sample is the same in every epoch, gpufeed's cache=True reads it only once."
        return (
            f"{opening} this dataset on the workers engine, which is no faster than torch's. {reasons} "
            f"{_workers(source, cores, guarded)}"
        )
    if source.ours:
        more = "" if swap.engine == "resident" else " cache=True keeps decoded images, and smaller files decode faster."
        return f"It already runs on the {swap.engine} engine. {reasons + ' ' if reasons else ''}See `explain()`.{more}"
    text = f"{call}. It runs this dataset on the {swap.engine} engine"
    if swap.batch_seconds is not None:
        text += f", and made a batch in {duration(swap.batch_seconds)} just now, with no training beside it"
    dali = " On Linux, engine='auto' takes dali in its place, which decodes on the GPU." if swap.without_dali else ""
    return f"{text}.{dali}"


def _workers(source: LoaderSite, cores: int, guarded: bool) -> str:
    if source.workers >= cores:
        return f"Its workers already match the {cores} cores, so more would help only if they wait for a disk."
    guard = "" if guarded else ' On Windows and macOS they need an `if __name__ == "__main__":` guard.'
    return f"Try more workers: num_workers={min(cores, max(2 * source.workers, 8))}, persistent_workers=True.{guard}"
