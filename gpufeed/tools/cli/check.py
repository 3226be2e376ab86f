"""`gpufeed check`."""

from __future__ import annotations

import typer

from gpufeed.config.load import read
from gpufeed.tools.cli import common


def check(
    pipeline: common.PipelinePath = common.DEFAULT_PIPELINE,
    split: common.Split = None,
    settings: common.Set = None,
    as_json: common.Json = False,
    debug: common.Debug = False,
) -> None:
    """Read every sample, and report what is wrong.

    All splits are read unless --split names one. The exit status is 1 if a training run would fail.

    One run finds all bad files, rows and boxes, unless a split cannot be opened. The text lists 20 findings of each
    kind, and --json has them all. A split that is held out of the training data does not repeat its findings.

    `on_error` covers only the faults that show once a sample is read. A bad box or size in the annotations themselves
    is an error in any case.
    """
    with common.quiet():
        document = read(pipeline, split, common.overrides(settings), every=split is None)
        from gpufeed.tools.check.run import check_splits

        report = check_splits(document, list(document.splits) if split is None else [document.chosen])
    if as_json:
        common.say_json(report.as_json())
    else:
        common.say("\n".join(report.lines()))
    if not report.ok:
        raise typer.Exit(common.FAILED)
