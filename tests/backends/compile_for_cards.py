"""Compile Triton kernels for cards that are not here, and print what each needs of a thread, as JSON.

Its arguments are compute capabilities. TRITON_INTERPRET must not be set.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gpufeed.backends.triton import kernels, launching
from gpufeed.backends.triton.fields import LAYOUT

TABLES = {
    "passes": "*i32",
    "operations": "*i32",
    "constants": "*fp32",
    "fills": "*fp64",
    "first": "i32",
    "end": "i32",
    "each": "i32",
}
#: Each dtype that is read, and each that is written, at least once.
PAIRS = [(tl.uint8, tl.float32), (tl.float32, tl.bfloat16), (tl.int32, tl.int64)]
FURTHER_PAIRS = [
    *((tl.uint8, writes) for writes in (tl.uint8, tl.float16, tl.int64)),
    *((wide, wide) for wide in (tl.int64, tl.float64)),
]


def usage(kernel, capability, **constants):
    constants |= {"size": launching.SIZES[kernel.__name__], "layout": LAYOUT}
    signature = {name: TABLES.get(name, "constexpr") for name in kernel.arg_names}
    target = GPUTarget("cuda", capability, 32)
    compiled = triton.compile(ASTSource(kernel, signature, constants), target, launching.OPTIONS)
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    return {"SHARED": compiled.metadata.shared} | {
        name: int(count) for name, count in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)
    }


if __name__ == "__main__":
    found = {}
    for capability in map(int, sys.argv[1:]):
        for reads, writes in PAIRS + FURTHER_PAIRS * (capability == 90):
            name = f"{capability} run_passes {reads} {writes}"
            found[name] = usage(kernels.run_passes, capability, reads=reads, writes=writes, drawn=False)
        for reads in (tl.uint8, tl.float32):
            found[f"{capability} measure {reads}"] = usage(kernels.measure, capability, reads=reads)
    print(json.dumps(found))
