"""Every kernel compiles for each generation of GPU, and fits in its shared memory."""

import pytest

from tests.cuda.gpus import BLACKWELL, GPUS, QUICK_TARGETS, TARGETS
from tests.cuda.real_shapes import MODELS
from tests.cuda.variants import compile_model, compile_target, launched_kernels


def check(kernels, gpu, has_tensor_cores):
    for kernel in kernels:
        assert kernel["machine_code"] > 0
        assert kernel["shared_memory"] <= GPUS[gpu].shared_memory, kernel
        assert not kernel["has_approximate_cosine"], kernel
        if kernel["name"] == "attend":
            assert not kernel["has_scalar_16_bit_loads"], kernel
        if kernel["name"] in ("attend", "ut_transform"):
            assert kernel["has_tensor_cores"] == has_tensor_cores


@pytest.mark.parametrize(
    ("gpu", "dtype", "is_exhaustive"),
    [
        *((gpu, dtype, False) for gpu, dtype in QUICK_TARGETS),
        *(pytest.param(*each, True, marks=pytest.mark.soak) for each in TARGETS),
    ],
)
def test_every_kernel_compiles_and_fits(compiler, gpu, dtype, is_exhaustive):
    kernels = compiler.submit(compile_target, gpu, dtype, is_exhaustive).result()
    has_tensor_cores = gpu != "T4" and dtype != "float32"
    unused = set() if has_tensor_cores else {"ut_transform"}
    if not (has_tensor_cores and GPUS[gpu].has_fp8):
        unused.add("_quantize_rows")
    assert {kernel["name"] for kernel in kernels} == launched_kernels() - unused
    check(kernels, gpu, has_tensor_cores)


# The L4 has the least shared memory of its kind, and the others have tensor cores of their own.
SHARDS = {"L4": 8, "H100": 4, "B200": 8, "RTX PRO 6000": 4}
ON_SHARDS = [(gpu, model, shards) for gpu, shards in SHARDS.items() for model in MODELS]
QUICK = [(gpu, "Qwen3-30B-A3B", SHARDS[gpu]) for gpu in BLACKWELL]


@pytest.mark.parametrize(
    ("gpu", "model", "shards"),
    [x if x in QUICK else pytest.param(*x, marks=pytest.mark.soak) for x in ON_SHARDS],
)
def test_a_real_models_kernels_compile_and_fit_on_shards(compiler, gpu, model, shards):
    kernels = compiler.submit(compile_model, gpu, "bfloat16", model, shards).result()
    assert "attend" in {kernel["name"] for kernel in kernels}
    check(kernels, gpu, has_tensor_cores=True)
