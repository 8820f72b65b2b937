"""Every kernel compiles for each generation of GPU, and fits in its shared memory."""

import json
import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest

from plimsoll_shard.kernels import cuda
from tests.cuda.gpus import GPUS, TARGETS
from tests.cuda.variants import compile_target
from tests.support.checkpoints import save_tiny
from tests.support.quantized import save_quantized
from tests.support.server import ROOT


@pytest.fixture(scope="session")
def compiler():
    """One process for all targets. This one cannot compile, because it interprets kernels."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with patch.dict(os.environ, TRITON_INTERPRET="0"):
            pool.submit(os.getpid).result()  # the first call starts the process
        yield pool


def launched_kernels():
    """By name: whatever is defined with triton.jit, and given a grid somewhere."""
    source = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    defined = re.findall(r"@triton\.jit.*\ndef (\w+)", source)
    return {name for name in defined if re.search(rf"\b{name}\[", source)}


@pytest.mark.parametrize(("gpu", "dtype"), TARGETS)
@pytest.mark.parametrize(
    "is_exhaustive",
    [pytest.param(False, id="new variants"), pytest.param(True, id="all", marks=pytest.mark.soak)],
)
def test_every_kernel_compiles_and_fits(compiler, gpu, dtype, is_exhaustive):
    kernels = compiler.submit(compile_target, gpu, dtype, is_exhaustive).result()
    assert {kernel["name"] for kernel in kernels} == launched_kernels()
    for kernel in kernels:
        assert kernel["machine_code"] > 0
        assert kernel["shared_memory"] <= GPUS[gpu].shared_memory, kernel
        assert not kernel["has_approximate_cosine"], kernel
        if kernel["name"] == "attend":
            assert not kernel["has_scalar_16_bit_loads"], kernel
            assert kernel["has_tensor_cores"] == (gpu != "T4" and dtype != "float32")


@pytest.mark.parametrize("family", ["llama", "mixtral", "gemma3_text"])
def test_a_step_reads_nothing_from_the_device_and_compiles_nothing_new(tmp_path, family):
    windows = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
    changes = windows if family == "gemma3_text" else {}
    source = save_tiny(tmp_path / "source", family, intermediate_size=96, **changes)
    folder = save_quantized(source, tmp_path / "gptq", reorders=True, group_size=24)
    command = [sys.executable, "-m", "tests.cuda.launches", folder]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    kernels = json.loads(run.stdout)
    assert kernels["warmup"] > 10
    assert kernels["sizes"] > 20
    assert kernels["later"] == []
