"""Name what slows a script, and rank it. docs/troubleshooting.md sums these rules up, so change both together.

A finding is reported when:

- `data_wait`: waiting takes 10% of the time. On the CPU, 5% is enough if it is 2 ms a step.
- `host_sync`: a line reads a tensor in more than half of the steps. With a GPU's load known, only if 5% could be won.
- `discarded_to`: the result of `.to()` or `.cuda()` is dropped, in a loop or not.
- `loader_rebuilt`: a line builds a new loader for each pass, or starting workers again takes 5% of the time.
- `nested_loop`: passes that do not train, made in mid-epoch, take 10% of the time.
- `small_step`: parameters times batch size is under 10 million, and the quickest step's work takes under 2 ms. On a GPU
  that is less than half busy, or for a tiny model, 5 ms is enough. A script that has chosen the CPU is not told.
- `model_on_cpu`: the machine has a GPU, and a model that is not too small for it trains on the CPU.
- `unused_gpus`: training uses fewer GPUs than it can see.

These costs are estimates:

- `host_sync` with a GPU's load: the time that the line blocks, but no more than the GPU idles for other reasons than
  data.
- `host_sync` otherwise, and `discarded_to` without a GPU: 4% of the step's work for each call, 10% if the tensor has
  1,000 elements or more, and at most 30%.
- `small_step` and `model_on_cpu`: the loop's time without its waits.
- `unused_gpus`: that time, times the share of the GPUs that are unused.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gpufeed.base.units import counted, duration
from gpufeed.tools.doctor import fixes
from gpufeed.tools.doctor.profile import Profile
from gpufeed.tools.doctor.record import Call, LoaderSite, Loop, Place, Tally
from gpufeed.tools.doctor.wording import where

_WORTH_TELLING = 0.10
# A step's arithmetic takes far less on a GPU and its wait does not, so on the CPU a smaller share already matters.
_WORTH_TELLING_ON_CPU, _HEAVY_WAIT_SECONDS = 0.05, 2e-3
_RESTARTS_WORTH_TELLING, _GPU_SYNCS_WORTH_TELLING, _SYNCS_WORTH_TELLING = 0.05, 0.05, 0.01
_CALLS_PER_STEP = 0.5
# Rules of thumb for where no GPU can be read: the share of a step's work that one sync keeps from overlapping.
_SYNC_SHARE, _COPY_SHARE, _MOST_SYNC_SHARE, _COPY_ELEMENTS = 0.04, 0.10, 0.30, 1000
# Launching a step's kernels takes about this long, however little they have to do.
_SMALL_STEP_SECONDS, _OVERHEAD_SECONDS, _SMALL_WORK, _BUSY = 2e-3, 5e-3, 10_000_000, 0.5


@dataclass(frozen=True)
class Finding:
    kind: str
    place: Place
    #: The share of the watched time that is at stake, from 0 to 1.
    cost: float
    #: False where the cost is an estimate.
    measured: bool
    evidence: str
    fix: str
    calls_per_step: float | None = None


def findings(profile: Profile) -> list[Finding]:
    """The costliest first."""
    rules = (_data_wait, _host_syncs, _discarded, _rebuilt, _nested, _small_step, _model_on_cpu, _unused_gpus)
    found: dict[tuple[str, Place], Finding] = {}
    for finding in sorted((one for rule in rules for one in rule(profile)), key=lambda one: -one.cost):
        found.setdefault((finding.kind, finding.place), finding)
    return list(found.values())


def _data_wait(profile: Profile) -> Iterator[Finding]:
    for loop in profile.judged:
        steps = loop.later
        for source, waits in steps.waits.items():
            restarts = min(source.restart_seconds, waits.seconds) if _restarts(source, profile) else 0.0
            seconds = waits.seconds - restarts
            # One hiccup of the machine is no finding.
            steady = seconds - waits.largest if waits.count > 1 and waits.largest > restarts else seconds
            heavy = not profile.on_gpu and steady / steps.count >= _HEAVY_WAIT_SECONDS
            if profile.share(steady) < (_WORTH_TELLING_ON_CPU if heavy else _WORTH_TELLING):
                continue
            if profile.outer(loop) and steady / steps.count < _HEAVY_WAIT_SECONDS:
                continue  # the fault is that it runs so often
            evidence = (
                f"The loop waits {duration(waits.seconds / steps.count)} in each step of "
                f"{duration(steps.seconds / steps.count)} ({waits.seconds / steps.seconds:.0%}) for its loader over "
                f"{source.dataset}, built at {where(source.place)} with {counted(source.workers, 'worker')}."
            )
            fix = fixes.for_wait(source, profile.run.recording.cores, profile.run.guarded)
            yield Finding("data_wait", loop.place, profile.share(seconds), True, evidence, fix)


def _host_syncs(profile: Profile) -> Iterator[Finding]:
    for loop in profile.judged:
        steps = loop.later
        lines: dict[Place, dict[str, Tally]] = {}
        for call, tally in steps.calls.items():
            if call.kind == "host_sync" and call.on_gpu == profile.on_gpu:
                lines.setdefault(call.place, {})[call.name] = tally
        for place, calls in lines.items():
            total = Tally()
            for tally in calls.values():
                total.merge(tally)
            rate = total.count / steps.count
            if rate <= _CALLS_PER_STEP:
                continue
            seconds = _blocking_seconds(loop, rate, total.largest)
            evidence = f"{' and '.join(calls)}: {rate:.3g} call{'' if rate == 1 else 's'} per step. "
            if not profile.on_gpu:
                evidence += "If the tensor is on a GPU, each makes the host wait for all the work queued there."
            else:
                evidence += f"The host is blocked here for {duration(total.seconds / steps.count)} per step."
            if profile.on_gpu and (load := profile.utilisation(loop)) is not None:
                # Most of the blocked time is the GPU's own work. Only time in which it idles can be won back.
                seconds = min(total.seconds, (1 - load) * steps.seconds - steps.wait)
                if profile.share(seconds) < _GPU_SYNCS_WORTH_TELLING:
                    continue
            if loop is profile.main or profile.share(seconds) >= _SYNCS_WORTH_TELLING:
                yield Finding("host_sync", place, profile.share(seconds), False, evidence, fixes.SYNC, rate)


def _blocking_seconds(loop: Loop, rate: float, elements: float) -> float:
    share = min(rate * (_COPY_SHARE if elements >= _COPY_ELEMENTS else _SYNC_SHARE), _MOST_SYNC_SHARE)
    return share * (loop.later.seconds - loop.later.wait)


def _discarded(profile: Profile) -> Iterator[Finding]:
    for call, tally in profile.run.recording.discarded.items():
        seconds = sum(_wasted_copies(call, loop, bool(profile.run.recording.gpus_used)) for loop in profile.judged)
        evidence = (
            f"The result of {call.name} is dropped ({counted(tally.count, 'call')}). A tensor is not moved in place, "
            "so it stays as and where it was, and the copy is wasted."
        )
        measured = bool(profile.run.recording.gpus_used)
        yield Finding("discarded_to", call.place, profile.share(seconds), measured, evidence, fixes.DISCARDED)


def _wasted_copies(call: Call, loop: Loop, measured: bool) -> float:
    tally = loop.later.calls.get(call, Tally())
    return tally.seconds if measured else _blocking_seconds(loop, tally.count / loop.later.count, tally.largest)


def _is_rebuilt(source: LoaderSite) -> bool:
    return 1 < source.loaders == source.passes


def _restarts(source: LoaderSite, profile: Profile) -> bool:
    """Whether its workers, or the loader itself, start again at a cost worth telling."""
    threads = source.ours and (source.swap is None or source.swap.engine != "workers")
    workers = source.workers > 0 and not (threads or source.persistent) and source.passes > 1
    return _is_rebuilt(source) or (workers and profile.share(source.restart_seconds) >= _RESTARTS_WORTH_TELLING)


def _rebuilt(profile: Profile) -> Iterator[Finding]:
    for source in dict.fromkeys(loop.source for loop in profile.loops):
        seconds = source.build_seconds + source.restart_seconds
        each = duration(seconds / max(source.passes - 1, 1))
        if _is_rebuilt(source):
            evidence = f"This line built {source.loaders} loaders, and each served one pass. Starting one takes {each}."
            fix = fixes.REBUILT + (f" {fixes.PERSIST}" if source.workers else "")
        elif _restarts(source, profile):
            evidence = f"Its {counted(source.workers, 'worker')} started anew for each of {source.passes} passes, "
            evidence, fix = f"{evidence}which takes {each} each time.", fixes.PERSIST
        else:
            continue
        yield Finding("loader_rebuilt", source.place, profile.share(seconds), True, evidence, fix)


def _nested(profile: Profile) -> Iterator[Finding]:
    for loop in profile.judged:
        for inner, passes in loop.later.nested.items():
            if not loop.training or inner.training or profile.share(passes.seconds) < _WORTH_TELLING:
                continue
            calls = [place for place in inner.stack[1:] if place not in loop.stack[1:]]
            evidence = (
                f"This loop{f', called at {where(calls[-1])},' if calls else ''} made {counted(passes.count, 'pass')} "
                f"of up to {counted(int(passes.largest), 'batch')} within {counted(loop.later.count, 'step')} of the "
                f"training loop at {where(loop.place)}{', over the same loader' if inner.source is loop.source else ''}"
                f". Each takes {duration(passes.seconds / passes.count)}."
            )
            yield Finding("nested_loop", inner.place, profile.share(passes.seconds), True, evidence, fixes.NESTED)


def _small_work(profile: Profile) -> float | None:
    """The time of a step's work, if that is too small for a GPU."""
    loop = profile.main
    if loop is None or loop.training is None:
        return None
    work = loop.least_work
    limit = _OVERHEAD_SECONDS if profile.on_gpu or loop.is_tiny else _SMALL_STEP_SECONDS
    busy = (profile.utilisation(loop) or 0.0) >= _BUSY
    return work if work < limit and loop.training.parameters * loop.batch_size < _SMALL_WORK and not busy else None


def _small_step(profile: Profile) -> Iterator[Finding]:
    loop, work = profile.main, _small_work(profile)
    if loop is None or loop.training is None or work is None:
        return
    if not profile.on_gpu and (profile.run.recording.gpus or loop.source.cpu_chosen):
        return  # it keeps to the CPU, which is the fix
    inner = (other.later for other in loop.later.nested if other.later.count)
    heavy_waits = sum(steps.wait for steps in inner if steps.wait / steps.count >= _HEAVY_WAIT_SECONDS)
    cost = profile.share(profile.seconds_of(loop) - loop.later.wait - heavy_waits)
    size = f", {counted(loop.training.parameters, 'parameter')}" if loop.training.parameters else ""
    evidence = (
        f"A step's work takes as little as {duration(work)} on the {'GPU' if profile.on_gpu else 'CPU'} (batches of "
        f"{loop.batch_size:,}{size}). Launching it on a GPU takes about as long, so the GPU idles whatever the loader."
    )
    yield Finding("small_step", loop.place, cost, False, evidence, fixes.SMALL)


def _model_on_cpu(profile: Profile) -> Iterator[Finding]:
    loop, usable = profile.main, profile.run.recording.gpus
    gpus = usable or profile.run.driver_gpus
    if loop is None or loop.training is None or profile.on_gpu or not gpus or _small_work(profile) is not None:
        return
    work = loop.later.seconds - loop.later.wait
    evidence = (
        f"The model trains on the CPU, for {duration(work / loop.later.count)} in each step, though the machine has "
        f"{counted(gpus, 'GPU')}{'' if usable else ', which torch cannot use'}."
    )
    fix = fixes.MOVE_MODEL if usable else fixes.CHECK_SETUP
    yield Finding("model_on_cpu", loop.training.place, profile.share(work), False, evidence, fix)


def _unused_gpus(profile: Profile) -> Iterator[Finding]:
    loop, recording = profile.main, profile.run.recording
    used = max(len(recording.gpus_used), recording.ranks)
    if loop is None or loop.training is None or not profile.on_gpu or used >= recording.gpus:
        return
    if _small_work(profile) is None:
        cost = profile.share(loop.later.seconds - loop.later.wait) * (1 - used / recording.gpus)
        evidence = f"The script uses {used} of the {recording.gpus} GPUs that it can see."
        yield Finding("unused_gpus", loop.place, cost, False, evidence, fixes.more_gpus(recording.gpus))
