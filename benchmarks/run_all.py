"""Run every benchmark, each in a process of its own, and print their tables as one Markdown page.

Options go on to the scripts: --seconds N, --device NAME, --data FOLDER, --scale SHARE.
They need `pip install -e ".[benchmarks]"`. Run a script alone with --help to see its cases.
"""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

SCRIPTS = (
    *("table_speed", "small_images", "jpeg_streaming", "jpeg_cached", "large_photos", "waiting", "host_time"),
    *("first_batch", "targets", "mosaic_and_pairs", "translations", "sound", "video"),
    *("own_classes", "todays_code", "never_slower", "workers_engine", "training_ceiling"),
    *("hub_parquet", "remote_files", "array_files", "disk_cache", "memory", "ten_times"),
)


def main(options: list[str]) -> int:
    if {"-h", "--help"} & {*options}:
        print(__doc__)
        return 0
    failed = []
    for name in SCRIPTS:
        print(f"\n## benchmarks/{name}.py\n", flush=True)
        if subprocess.run([sys.executable, str(Path(__file__).with_name(f"{name}.py")), *options]).returncode:
            failed.append(name)
    if failed:
        print(f"\nThese scripts failed: {', '.join(failed)}.", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
