"""The GPUs that kernels are interpreted for."""

import torch

from plimsoll_shard.kernels.cuda.kernels import CudaKernels
from plimsoll_shard.kernels.cuda.tiles import Gpu

CPU = torch.device("cpu")
# With few SMs, so that some steps are split into KV chunks and some are not.
T4, L4, H100 = Gpu((7, 5), 2, 65_536), Gpu((8, 9), 3, 101_376), Gpu((9, 0), 4, 232_448)
SETUPS = {"T4 float32": (T4, torch.float32), "L4": (L4, torch.half), "H100": (H100, torch.half)}


def create_kernels(gpu, dtype=torch.half):
    return CudaKernels(dtype, CPU, 600, gpu)
