"""`gpufeed explain`."""

from __future__ import annotations

from gpufeed.config.load import read
from gpufeed.tools.cli import common


def explain(
    pipeline: common.PipelinePath = common.DEFAULT_PIPELINE,
    split: common.Split = None,
    settings: common.Set = None,
    as_json: common.Json = False,
    debug: common.Debug = False,
) -> None:
    """Show the plan: the engine, where each step runs, the shapes and the memory."""
    with common.quiet():
        document = read(pipeline, split, common.overrides(settings))
        from gpufeed.config.arguments import make_loader

        description, dataset = document.splits[document.chosen], document.pipeline(document.chosen)
        with make_loader(description, dataset, {}) as loader, description.locating("loader"):
            plan, batches = loader.explain(), len(loader)
    if not as_json:
        common.say(plan)
        return
    sections: dict[str, list[str]] = {}
    lines: list[str] = []
    for heading, line in plan.lines:
        lines = sections.setdefault(heading, []) if heading else lines
        lines.append(line)
    common.say_json(
        {
            "split": document.chosen,
            "engine": plan.engine,
            "backend": plan.backend,
            "accelerated": list(plan.accelerated),
            "device": None if plan.device is None else str(plan.device),
            "samples": len(dataset),
            "batches": batches,
            "reasons": list(plan.reasons),
            "plan": sections,
        }
    )
