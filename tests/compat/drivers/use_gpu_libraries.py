"""Calls Triton and NVML as far as a machine without a GPU allows."""

import json
import os

os.environ["TRITON_INTERPRET"] = "1"

import pynvml
import torch

from plimsoll_shard.devices.gpu.memory import free_memory
from plimsoll_shard.kernels.cuda import elementwise, kernels  # noqa: F401 (it has every kernel)

gates_and_ups, out = torch.linspace(-3, 3, 20).view(2, 10), torch.empty(2, 5)
elementwise.activate_projection("silu", gates_and_ups, out)
gates, ups = gates_and_ups.chunk(2, dim=1)
calls = "nvmlDeviceGetHandleByUUID", "nvmlDeviceGetMemoryInfo", "nvmlShutdown"
seen = {
    "kernel_error": (out - torch.nn.functional.silu(gates) * ups).abs().max().item(),
    "free_memory": free_memory("no-such-gpu"),
    "missing_from_nvml": [name for name in calls if not hasattr(pynvml, name)],
}
print(json.dumps(seen))
