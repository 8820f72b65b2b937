"""Lists and compiles the kernel variants that CudaKernels would launch, without a GPU.

A variant is a kernel with its argument types, constants and launch options, as Triton itself
derives them from a call. This needs a process in which Triton's interpreter is off.
"""

import json
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from plimsoll_shard.kernels import cuda
from plimsoll_shard.kernels.cuda.cublas import Cublas
from tests.cuda.gpus import GPUS, QUICK_TARGETS
from tests.cuda.real_shapes import launch_model
from tests.cuda.workload import launch_everything


class AbsentDriver:
    def __init__(self, capability, is_compiling=False):
        self._architecture, self._is_compiling = 10 * capability[0] + capability[1], is_compiling

    def get_current_target(self):
        return GPUTarget("cuda", self._architecture, 32)

    def get_current_device(self):
        """Triton keeps a target and kernels for each, and calls no hook for those that it has."""
        return self._architecture, self._is_compiling

    def get_current_stream(self, device):
        return 0


class Variant(NamedTuple):
    name: str
    key: str
    kernel: triton.JITFunction
    specialization: str


def launched_kernels():
    """By name: whatever is defined with triton.jit, and given a grid somewhere."""
    source = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    defined = re.findall(r"@triton\.jit.*\ndef (\w+)", source)
    return {name for name in defined if re.search(rf"\b{name}\[", source)}


@cache
def launched_variants(gpu, dtype, *model):
    """Those of every operation, or of one of the real models on so many shards."""
    torch.set_num_threads(1)  # the other cores are compiling
    variants = {}

    def note(fn, key, compile, **_):  # noqa: A002 - Triton's name for it
        variant = Variant(fn.name, key, fn.jit_function, compile["specialization_data"])
        variants[fn.name, key] = variant
        return True  # so Triton neither compiles nor launches it

    driver.set_active(AbsentDriver(GPUS[gpu].capability))
    # cuBLAS's kernels are not compiled here, and it would run each number of rows.
    with triton.knobs.runtime.scope(), patch.object(Cublas, "__call__", lambda *_: None):
        triton.knobs.runtime.jit_cache_hook = note
        (launch_model if model else launch_everything)(*model, GPUS[gpu], getattr(torch, dtype))
    return list(variants.values())


def coverage(gpu, dtype, variant):
    """What compiling this variant for this target shows to work."""
    if variant.name == "matmul":
        return _matmul_coverage(gpu, dtype, variant)
    key = variant.key.replace("'launch_pdl': True", "'launch_pdl': False")
    facts = {(variant.name, key), (variant.name, gpu, dtype)}
    if "tl.dot(" in variant.kernel.src and GPUS[gpu].uses_tensor_cores(getattr(torch, dtype)):
        # Triton chooses tensor core instructions and pipelining by the major version, and they
        # decide how much shared memory is needed. It is the same for float16 and bfloat16.
        facts.add((variant.name, variant.key.replace("bf16", "fp16"), GPUS[gpu].capability[0]))
    return facts


def _matmul_coverage(gpu, dtype, variant):
    """Formats times tiles are too many, so each format and each tile is compiled, not each pair."""
    data, names = json.loads(variant.specialization), variant.kernel.arg_names
    keys = (names[index] for (index,) in data["constant_keys"])
    constants = dict(zip(keys, data["constant_vals"], strict=True))
    tile = [constants[name] for name in ("tile_m", "tile_n", "tile_k", "stages", "bits")]
    layout = [constants[name] for name in ("bits", "is_integer", "scale_type", "run", "adjacent")]
    absent = {name for name, value in constants.items() if value is None}
    return {
        ("matmul", gpu, dtype),
        (*tile, "x_scales" in absent, GPUS[gpu].capability[0], dtype == "float32"),
        (*layout, constants["has_fp8"], dtype, frozenset(absent - {"counts", "sorted_rows"})),
        (frozenset(absent), GPUS[gpu].uses_tensor_cores(getattr(torch, dtype))),
    }


@cache
def covering_variants():
    """For each target, its variants that show something that no earlier one has."""
    covered, chosen = set(), {target: [] for target in QUICK_TARGETS}
    for target in QUICK_TARGETS:
        for variant in launched_variants(*target):
            facts = coverage(*target, variant)
            if not facts <= covered:
                covered |= facts
                chosen[target].append(variant)
    return chosen


def compile_target(gpu, dtype, is_exhaustive):
    variants = launched_variants(gpu, dtype) if is_exhaustive else covering_variants()[gpu, dtype]
    return _compile(gpu, variants)


def compile_model(gpu, dtype, name, shards):
    return _compile(gpu, launched_variants(gpu, dtype, name, shards))


def _compile(gpu, variants):
    """Return what each compiled kernel needs."""
    driver.set_active(AbsentDriver(GPUS[gpu].capability, is_compiling=True))
    kernels = [variant.kernel.preload(variant.specialization) for variant in variants]
    return [
        {
            "name": kernel.name,
            "shared_memory": kernel.metadata.shared,
            "machine_code": len(kernel.asm["cubin"]),
            "has_tensor_cores": "mma." in kernel.asm["ptx"] or "wgmma" in kernel.asm["ptx"],
            "has_scalar_16_bit_loads": "ld.global.b16" in kernel.asm["ptx"],
            "has_approximate_cosine": "cos.approx" in kernel.asm["ptx"],
        }
        for kernel in kernels
    ]
