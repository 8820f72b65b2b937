"""A GPU beneath the real GpuDevice: its tensors are the CPU's, and its kernels are interpreted.

Each call is held to the signature of the one in torch that it replaces. FAKE_CUDA holds JSON with
the fields of `Card`.
"""

import inspect
import json
import os
import sys
import time
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

from tests.support.interpreter import interpret_kernels

MIB = 2**20
CONTEXT_BYTES = 3 * MIB


@dataclass
class Card:
    name: str = "Imaginary T4"
    capability: float = 7.5
    count: int = 1
    total: int = 16 * 2**30
    # What other programs hold, which keeps the pool small.
    others: int = 16 * 2**30 - 40 * MIB
    # What the driver takes for each graph.
    graph_bytes: int = 1024
    has_nvml: bool = True
    place: str = "cpu"
    # Graphs that replay what they saw, and no longer read their inputs.
    has_stale_graphs: bool = False


class Driver:
    """The card's memory. Of torch's tensors, it knows only the pools."""

    def __init__(self, card):
        self.card, self.reserved, self.most_reserved = card, 0, 0
        self.non_torch, self.fraction = 0, 1.0
        # cuBLAS's, by stream. torch frees one whenever a graph of its stream is destroyed.
        self.workspaces = {}
        self.calls = Counter()  # of torch.cuda, by name

    def free(self):
        return self.card.total - self.card.others - self.reserved - self.non_torch

    def take(self, kind, size, owner):
        self._add(kind, size)
        weakref.finalize(owner, self._add, kind, -size)

    def _add(self, kind, size):
        setattr(self, kind, getattr(self, kind) + size)
        self.most_reserved = max(self.most_reserved, self.reserved)

    def reset_peak(self):
        self.most_reserved = self.reserved


def recorder():
    """A graph's tape: the operations of torch, and kernels and collectives as single calls."""
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
    from torch.utils._pytree import tree_leaves

    class Recorder(TorchDispatchMode):
        active = None

        def __init__(self):
            super().__init__()
            self.tape = []

        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            assert "item" not in operation.name(), "a graph cannot hold a read of the device"
            assert "scalar_dense" not in operation.name(), "a graph cannot hold a read"
            result = operation(*arguments, **options or {})
            if not operation.is_view or not shares_memory(result, arguments[0]):

                def again():
                    fresh = operation(*arguments, **options or {})
                    for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                        if old is not new:
                            old.copy_(new)

                self.tape.append(again)
            return result

        @classmethod
        def whole(cls, function):
            def recorded(*arguments, **options):
                active, cls.active = cls.active, None  # one such call may make another
                if active is not None:
                    active.tape.append(lambda: function(*arguments, **options))
                try:
                    with _disable_current_modes():
                        return function(*arguments, **options)
                finally:
                    cls.active = active

            return recorded

    def shares_memory(result, tensor):
        return tree_leaves(result)[0].untyped_storage()._cdata == tensor.untyped_storage()._cdata

    return Recorder


def install(card, patch=setattr):
    import pynvml
    import torch
    from triton.runtime.interpreter import GridExecutor

    from plimsoll_shard.devices.gpu.device import GpuDevice
    from plimsoll_shard.distributed.group import Group
    from plimsoll_shard.distributed.process_group import TorchTransport

    driver, tape_type = Driver(card), recorder()

    def replace(name, fake):
        real = inspect.signature(getattr(torch.cuda, name))

        def checked(*arguments, **options):
            real.bind(*arguments, **options)
            driver.calls[name] += 1
            return fake(*arguments, **options)

        if inspect.isclass(getattr(torch.cuda, name)):  # libraries use these in annotations
            patch(
                torch.cuda, name, type(name, (), {"__new__": lambda _, *x, **y: checked(*x, **y)})
            )
        else:
            patch(torch.cuda, name, checked)

    class Stream:
        device = card.place

    class Event:
        def __init__(self, enable_timing=False, blocking=False):
            self.is_timed, self.time = enable_timing, None

        def record(self, stream):
            self.time = time.perf_counter()

        def synchronize(self):
            driver.calls["Event.synchronize"] += 1

        def elapsed_time(self, end):
            assert self.is_timed
            assert end.is_timed
            return 1000 * (end.time - self.time)

    class Graph:
        def replay(self):
            driver.calls["CUDAGraph.replay"] += 1
            if driver.workspaces.get(self.stream) is not self.workspace:
                raise torch.AcceleratorError("CUDA error: an illegal memory access")
            for call in [] if card.has_stale_graphs else self.tape:
                call()

    @contextmanager
    def capture(graph, pool, stream, capture_error_mode):
        graph.stream, graph.workspace = stream, driver.workspaces.setdefault(stream, object())
        weakref.finalize(graph, driver.workspaces.pop, stream, None)
        with tape_type() as tape_type.active:
            try:
                yield
            finally:
                graph.tape, tape_type.active = tape_type.active.tape, None
        if driver.free() < card.graph_bytes:
            raise torch.AcceleratorError("CUDA error: out of memory")
        driver.take("non_torch", card.graph_bytes, graph)

    def set_device(_):
        driver.non_torch = driver.non_torch or CONTEXT_BYTES

    def allocate(device, size, real=GpuDevice.allocate):
        tensor = real(device, size)
        if size > min(driver.free(), driver.fraction * card.total - driver.reserved):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate. Try a setting.")
        driver.take("reserved", size, tensor.untyped_storage())
        return tensor

    def nvml_init():
        if not card.has_nvml:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)

    properties = SimpleNamespace(
        name=card.name,
        major=int(card.capability),
        minor=round(card.capability % 1 * 10),
        multi_processor_count=1,
        shared_memory_per_block_optin=64 * 1024,
        uuid="0",
    )
    for name, fake in {
        "get_device_properties": lambda _: properties,
        "set_device": set_device,
        "Stream": Stream,
        "set_stream": lambda _: None,
        "current_stream": Stream,
        "Event": Event,
        "CUDAGraph": Graph,
        "graph": capture,
        "graph_pool_handle": object,
        "synchronize": lambda _=None: None,
        "empty_cache": lambda: None,
        "mem_get_info": lambda _: (driver.free(), card.total),
        "memory_reserved": lambda _: driver.reserved,
        "max_memory_reserved": lambda _: driver.most_reserved,
        "reset_peak_memory_stats": lambda _: driver.reset_peak(),
        "set_per_process_memory_fraction": lambda value, _: setattr(driver, "fraction", value),
        "cudart": lambda: SimpleNamespace(cudaHostRegister=lambda address, size, flags: 0),
        "check_error": lambda _: None,
        "utilization": lambda _: 0,
    }.items():
        replace(name, fake)
    empty = torch.empty
    patch(torch, "empty", lambda *sizes, pin_memory=False, **options: empty(*sizes, **options))
    patch(torch.Tensor, "pin_memory", torch.Tensor.clone)
    patch(GpuDevice, "allocate", allocate)
    patch(GridExecutor, "__call__", tape_type.whole(GridExecutor.__call__))
    patch(Group, "all_reduce", tape_type.whole(Group.all_reduce))
    for name in "all_reduce", "broadcast", "gather":
        patch(TorchTransport, name, tape_type.whole(getattr(TorchTransport, name)))
    patch(pynvml, "nvmlInit", nvml_init)
    patch(pynvml, "nvmlShutdown", lambda: None)
    patch(pynvml, "nvmlDeviceGetHandleByUUID", str)
    patch(pynvml, "nvmlDeviceGetMemoryInfo", lambda _: SimpleNamespace(free=driver.free()))
    return driver


def card_of_the_environment():
    return Card(**json.loads(os.environ["FAKE_CUDA"]))


def patch_shard():
    interpret_kernels()
    install(card_of_the_environment())


def patch_launcher():
    from plimsoll_launcher.cuda_driver import Gpu
    from plimsoll_launcher.nodes import placement

    card = card_of_the_environment()
    placement.visible_gpus = lambda: [Gpu(card.name, card.total, card.capability)] * card.count
    placement._cuda_version_of_torch = lambda: 13


if "plimsoll_launcher.gpu_check.worker" in sys.orig_argv:
    patch_shard()
if "plimsoll_launcher.gpu_check.server" in sys.orig_argv:
    patch_launcher()
