"""Check that an installed gpufeed benchmarked images with neither DALI nor albumentations present."""

import importlib.util
import json
import sys
from pathlib import Path

import gpufeed

assert "site-packages" in gpufeed.__file__, gpufeed.__file__
assert (Path(gpufeed.__file__).parent / "py.typed").exists()
assert importlib.util.find_spec("albumentations") is None
try:
    from nvidia.dali import Pipeline  # noqa: F401
except ImportError:
    pass
else:
    sys.exit("DALI is still installed")

workloads = json.loads(Path(sys.argv[1]).read_text())["workloads"]
assert len(workloads) == 3
for workload in workloads:
    ours = [result for result in workload["results"] if not result["baseline"]]
    assert ours and all(result["samples_per_s"] > 0 for result in ours), workload
    print(workload["name"], "ran on", [result["name"] for result in ours])
