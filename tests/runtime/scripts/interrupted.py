"""Iterate for ever, on the engine that the second argument names."""

import itertools
import sys

from tests.support.pipelines import loader_for

way = "torch" if sys.argv[2] == "workers" else sys.argv[2]
loader = loader_for(way, sys.argv[1], engine=sys.argv[2], num_workers=2, sampler=itertools.cycle(range(20)))
for number, _ in enumerate(loader):
    if number == 5:
        print("running", flush=True)
