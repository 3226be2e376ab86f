"""The backends on a card, against the torch backend on the CPU. It is worth running under compute-sanitizer."""

import random
from dataclasses import replace

import pytest
import torch

from gpufeed.backends.choice import BACKENDS
from gpufeed.base.workspace import Workspace
from gpufeed.primitives import Erase, Noise
from gpufeed.primitives.base import flattened, leaf
from tests.support.pixels import levels, run
from tests.support.programs import guarded, random_case


def test_triton_passes_its_trial():
    assert BACKENDS["triton"].problem(torch.device("cuda", 0)) is None


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_random_programs_give_the_cpus_result(backend):
    card = Workspace(torch.device("cuda", 0))
    for seed in range(300):
        images, steps, note = random_case(seed)
        on_host = guarded(images, torch.nan if images[0].is_floating_point() else 255, seed % 2, random.Random(seed))
        on_card = replace(on_host, buffers=tuple(buffer.cuda() for buffer in on_host.buffers))
        noisy = any(isinstance(step, Noise | Erase) for step in map(leaf, flattened(steps)))
        expected = run(steps, on_host, "torch", Workspace(torch.device("cpu", 0)) if noisy else None)  # a GPU's noise
        for ours, theirs in zip(run(steps, on_card, backend, card).tensors(), expected.tensors(), strict=True):
            within = min(max(0.5, 3 / ours.numel()), 2) if ours.is_floating_point() else 0
            assert levels(ours.cpu(), theirs) <= within, f"{seed}: {note}"
