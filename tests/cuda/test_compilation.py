"""Every kernel compiles for each generation of GPU, and fits in its shared memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from plimsoll_shard.ops import cuda
from tests.support.checkpoints import save_tiny
from tests.support.quantized import save_quantized
from tests.support.server import ROOT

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


def run_script(name, *arguments):
    command = [sys.executable, "-m", f"tests.cuda.{name}", *map(str, arguments)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def launched_kernels():
    """By name: whatever is defined with triton.jit, and given a grid somewhere."""
    source = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    defined = re.findall(r"@triton\.jit.*\ndef (\w+)", source)
    return {name for name in defined if re.search(rf"\b{name}\[", source)}


@pytest.mark.parametrize(("gpu", "dtype"), CASES)
def test_every_kernel_compiles_and_fits(gpu, dtype):
    kernels = run_script("compile_kernels", dtype, *GPUS[gpu])
    assert {kernel["name"] for kernel in kernels} == launched_kernels()
    for kernel in kernels:
        assert kernel["machine_code"] > 0
        assert kernel["shared_memory"] <= GPUS[gpu][-1], kernel
        if kernel["name"] == "attend":
            assert kernel["has_tensor_cores"] == (gpu != "T4" and dtype != "float32")


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_step_reads_nothing_from_the_device_and_compiles_nothing_new(tmp_path, family):
    source = save_tiny(tmp_path / "source", family, intermediate_size=96)
    kernels = run_script(
        "launches", save_quantized(source, tmp_path / "gptq", reorders=True, group_size=24)
    )
    assert kernels["warmup"] > 10
    assert kernels["sizes"] > 20
    assert kernels["later"] == []
