"""Programmatic dependent launch: from Hopper on, a kernel starts while the one before it finishes.

A decode step is hundreds of kernels of a few microseconds, so the gaps between them add up.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

_HOPPER = tl.constexpr(9)


def early_launch() -> dict[str, bool]:
    """The launch option for a kernel that begins with `wait_for_previous_kernel`."""
    return {"launch_pdl": cuda_capability_geq(_HOPPER.value)}


@triton.jit
def wait_for_previous_kernel() -> None:
    """It has to come before any access to memory, and before any return."""
    if cuda_capability_geq(_HOPPER):
        gdc_wait()
        gdc_launch_dependents()
