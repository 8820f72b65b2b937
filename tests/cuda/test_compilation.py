"""Every kernel compiles for each generation of GPU, and fits in its shared memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from plimsoll_shard.ops import cuda

pytestmark = pytest.mark.cuda

# Compute capability, processors, and the shared memory that one block may have.
GPUS = {
    "T4": (7, 5, 40, 64 * 1024),
    "A100": (8, 0, 108, 163 * 1024),
    "L4": (8, 9, 58, 99 * 1024),
    "H100": (9, 0, 132, 227 * 1024),
}
CASES = [
    (name, dtype)
    for name in GPUS
    for dtype in ("bfloat16", "float16", "float32")
    if (name, dtype) != ("T4", "bfloat16")
]


def launched_kernels():
    """By name: whatever is defined with triton.jit, and given a grid somewhere."""
    source = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    defined = re.findall(r"@triton\.jit.*\ndef (\w+)", source)
    return {name for name in defined if re.search(rf"\b{name}\[", source)}


@pytest.mark.parametrize(("gpu", "dtype"), CASES)
def test_every_kernel_compiles_and_fits(gpu, dtype):
    script = Path(__file__).with_name("compile_kernels.py")
    command = [sys.executable, script, dtype, *map(str, GPUS[gpu])]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    kernels = json.loads(run.stdout)
    assert {kernel["name"] for kernel in kernels} == launched_kernels()
    for kernel in kernels:
        assert kernel["machine_code"] > 0
        assert kernel["shared_memory"] <= GPUS[gpu][-1], kernel
        if kernel["name"] == "attend":
            assert kernel["has_tensor_cores"] == (gpu != "T4" and dtype != "float32")
