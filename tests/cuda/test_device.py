"""What GpuDevice makes of a card: its age and its memory."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.errors import StartError
from plimsoll_proto.host import MemoryLimit
from plimsoll_proto.process_memory import process_memory
from plimsoll_shard.config import Demand, GpuConfig
from plimsoll_shard.devices.device import open_device
from plimsoll_shard.memory import warmup
from plimsoll_shard.progress import progress
from plimsoll_shard.runner import Runner
from plimsoll_shard.shard import Shard
from plimsoll_shard.shortage import shortage_as_memory_error
from tests.support.checkpoints import save_tiny_llama
from tests.support.injected.fake_cuda import CONTEXT_BYTES, MIB, Card
from tests.support.local_shard import shard_config
from tests.support.vision import save_vision_model

ROOM = Card.total - Card.others


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    folder = save_tiny_llama(tmp_path_factory.mktemp("shallow"), num_hidden_layers=1)

    def make(dtype="float16", **gpu):
        config = shard_config(folder, dtype)
        return replace(config, demand=Demand(4, 4, 32, 32), gpu=GpuConfig(0, **gpu))

    return make


def warm_up(config):
    return Shard(config, open_device(config)).warm_up(pb.WarmupRequest())


@pytest.mark.parametrize(
    ("capability", "dtype", "complaint"),
    [
        (7.5, "bfloat16", r"Imaginary T4 \(compute capability 7.5\) has no bfloat16. Use --dtype"),
        (7.0, "float16", r"Imaginary T4 \(compute capability 7.0\) is too old .*--kernels ref"),
    ],
)
def test_a_card_that_cannot_do_it_is_named(torch_cuda, configure, capability, dtype, complaint):
    torch_cuda(capability=capability)
    with pytest.raises(StartError, match=complaint):
        open_device(configure(dtype))


@pytest.mark.parametrize(
    ("card", "gpu", "limit", "source", "context"),
    [
        ({}, {}, ROOM, "GPU 0, Imaginary T4", CONTEXT_BYTES),
        ({}, {"memory_limit": 30 * MIB}, 30 * MIB, "--memory-limit", CONTEXT_BYTES),
        ({}, {"memory_limit": 2**40}, ROOM, "GPU 0, Imaginary T4", CONTEXT_BYTES),
        (
            {},
            {"memory_fraction": 1 - 2**-11},
            ROOM - 8 * MIB,
            "--cuda-memory-fraction",
            CONTEXT_BYTES,
        ),
        # Others' memory cannot be told from our context, so it is on both sides of the account.
        ({"has_nvml": False}, {}, Card.total, "GPU 0, Imaginary T4", Card.others + CONTEXT_BYTES),
    ],
)
def test_the_limit_is_what_the_driver_has_left(
    torch_cuda, configure, card, gpu, limit, source, context
):
    torch_cuda(**card)
    memory = open_device(configure(**gpu)).memory
    assert (memory.limit.bytes, memory.limit.source, memory.used()) == (limit, source, context)


def test_memory_that_another_program_frees_is_not_taken_off_ours(torch_cuda, configure):
    driver = torch_cuda()
    device = open_device(configure())
    driver.non_torch += MIB
    pool = device.allocate(2 * MIB)
    before = device.memory.used()
    driver.card.others -= 20 * MIB
    assert device.memory.used() == before == CONTEXT_BYTES + MIB + len(pool)
    assert device.memory.limit.bytes == ROOM


def test_the_pool_gets_what_the_context_and_graphs_leave(torch_cuda, configure):
    driver = torch_cuda(graph_bytes=4 * MIB)
    config = configure()
    shard = Shard(config, open_device(config))
    terms = {term.name: term.bytes for term in shard.warm_up(pb.WarmupRequest()).capacity.memory}
    page = shard.runner.layout.page_bytes
    assert (terms["runtime"], terms["graphs"]) == (CONTEXT_BYTES, 4 * 4 * MIB + page)
    # The fake driver does not see the block tables and the token history, which are the scratch.
    assert 0 <= driver.free() - terms["margin"] - terms["scratch"] < page
    step = pb.StepPlan(spans=[0, 0, 1], token_ids=[5])
    assert shard.runner.run(step).device_headroom == driver.free()


@pytest.mark.parametrize(("graph_mib", "kept"), [(6, 3), (8, 2), (15, 1), (50, 0)])
def test_graphs_that_do_not_fit_are_dropped_from_the_largest(
    torch_cuda, configure, caplog, graph_mib, kept
):
    torch_cuda(graph_bytes=graph_mib * MIB)
    reply = warm_up(configure())
    graphs = next(term.bytes for term in reply.capacity.memory if term.name == "graphs")
    assert graphs // MIB == kept * graph_mib
    warnings = [
        "The graphs for steps with prompts do not fit. Trying only decode steps.",
        "The graph for batches of 4 does not fit. Trying those up to 2.",
        "The graph for batches of 2 does not fit. Trying those up to 1.",
        "The graph for batches of 1 does not fit. Trying none.",
    ]
    assert caplog.messages == warnings[: 4 - kept]


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 MiB."), MemoryError),
        (torch.AcceleratorError("CUDA error: out of memory"), MemoryError),
        (RuntimeError("CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"), MemoryError),
        (
            torch.distributed.DistBackendError("Last error:\nCuda failure 2 'out of memory'"),
            MemoryError,
        ),
        (torch.AcceleratorError("CUDA error: an illegal memory access"), torch.AcceleratorError),
        (RuntimeError("out of resource: shared memory, Required: 70000"), RuntimeError),
    ],
)
def test_only_a_real_lack_of_memory_is_called_one(error, kind):
    with pytest.raises(kind), shortage_as_memory_error():
        raise error


def test_the_step_timeout_follows_the_slowest_step_of_warmup(torch_cuda, configure, monkeypatch):
    def run(self, plan, masks=(), real=Runner.run):
        clock[0] += max(plan.spans[1::3])  # a second for each token of context
        return real(self, plan, masks)

    torch_cuda()
    clock = [0]
    monkeypatch.setattr(Runner, "run", run)
    monkeypatch.setattr(warmup, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(progress, "slowest_step_seconds", 0)
    context = warm_up(configure()).capacity.max_total_tokens
    assert context - 4 <= progress.slowest_step_seconds < context


def test_the_host_must_hold_what_the_shards_took_and_what_requests_may(torch_cuda, configure):
    torch_cuda()
    own = process_memory().anonymous
    config = replace(configure(), host_limit=MemoryLimit(own + 1024 * MIB, "the cgroup"))
    shard = Shard(config, open_device(config))
    libraries = b"x" * 512 * MIB
    reply = shard.warm_up(pb.WarmupRequest(request_bytes=len(libraries) + 128 * MIB))
    assert re.match(r"Not enough host memory.*runtime.*requests 640.* the cgroup", reply.failure)


def test_the_host_must_hold_the_pixels_of_the_plans_in_flight(torch_cuda, tmp_path, monkeypatch):
    def refuse(terms, _):
        raise StartError(str(terms["requests"]))

    config = shard_config(save_vision_model(tmp_path, "idefics3", num_hidden_layers=1), "float16")
    torch_cuda()
    monkeypatch.setattr(warmup, "require_host_memory", refuse)
    reply = warm_up(replace(config, demand=Demand(4, 4, 32, 32), gpu=GpuConfig(0)))
    # Two plans, serialized and parsed, each with a tile of 32 by 32 pixels.
    assert int(reply.failure) == 2 * 2 * 3 * 32 * 32
