"""A shard and a scheduler in the test's own process, for matrices too wide to start servers for."""

from array import array
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.host import MemoryLimit
from plimsoll_router.engine.scheduling.scheduler import Scheduler
from plimsoll_router.messages import Prompt, SamplingParams
from plimsoll_shard.config import Demand, DraftConfig, ShardConfig
from plimsoll_shard.devices.device import open_device
from plimsoll_shard.memory.worst_steps import WorstSteps
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.models.skipping import SkippedTime
from plimsoll_shard.shard import Shard
from tests.support.oracle import Oracle, spare_rows
from tests.support.step_outputs import run_to_end


def shard_config(
    folder,
    dtype="float32",
    kernels="auto",
    step_tokens=48,
    context=512,
    spec=None,
    draft=None,
    **limits,
):
    """`limits` are fields of Demand. `draft` is the folder of a draft model."""
    demand = Demand(step_tokens, min(step_tokens, 80), context, context, 4 * context)
    if draft:
        demand = replace(demand, draft_tokens=4, draft_slots=min(4, demand.batch_size))
    return ShardConfig(
        rank=0,
        shard_count=1,
        socket=Path(),
        rendezvous="",
        folder=Path(folder),
        spec=spec or read_spec(Path(folder)),
        dtype=dtype,
        kernels=kernels,
        threads=2,
        demand=replace(demand, **limits),
        draft=draft and DraftConfig(Path(draft), read_spec(Path(draft))),
        host_limit=MemoryLimit(2**40, "the test"),
    )


class LocalShard:
    def __init__(self, folder, gpu=None, **options):
        config = replace(shard_config(folder, **options), gpu=gpu)
        self.config, demand = config, config.demand
        self.device = open_device(config)
        self._shard = Shard(config, self.device)
        spare = spare_rows(folder, config.spec.vocab_size)
        reply = self._shard.warm_up(pb.WarmupRequest(banned_tokens=spare))
        assert reply.HasField("capacity"), reply
        self.runner, self.capacity = self._shard.runner, reply.capacity
        self.scheduler = Scheduler(
            reply.capacity, demand.step_tokens, demand.batch_size, draft_tokens=demand.draft_tokens
        )

    def run(self, requests):
        return run_to_end(self.scheduler, requests, self.runner.run)

    def run_worst_steps(self, is_short=False):
        """Warmup's dummy batches, in full or as a CPU's warmup shortens them."""
        capacity, runner = self.capacity, self.runner
        size = {"pages": capacity.pages, "context": capacity.max_total_tokens}
        steps = WorstSteps(self.config, pb.WarmupRequest(), capacity.cache_groups, **size)
        with runner.skip_repeats(SkippedTime(steps.shorten_chunk())) if is_short else nullcontext():
            return [runner.run(plan, masks.masks) for plan, masks in steps]


def request(tokens, max_new_tokens, n=1, seed=0, prompt_logprobs=False, stop_at=(), **sampling):
    """A request of one prompt, as `LocalShard.run` and `run_on_ranks` take it."""
    options = pb.Sampling(**{"logprobs": pb.LOGPROBS_RAW} | sampling)
    params = SamplingParams(
        n,
        options,
        seed,
        frozenset(stop_at),
        prompt_logprobs=prompt_logprobs,
        prompt_top_tokens=options.top_tokens,
    )
    return Prompt(array("i", tokens), max_new_tokens, params)


def logprob_error(model, tokens, dtype, kernels):
    """Plimsoll's and transformers' mean error in `dtype`, against transformers in float32."""
    exact = torch.tensor(Oracle(model).logprobs_of(tokens))
    theirs = torch.tensor(Oracle(model, getattr(torch, dtype)).logprobs_of(tokens))
    shard = LocalShard(model, dtype=dtype, kernels=kernels)
    (sequence,) = shard.run([request(tokens, 1, prompt_logprobs=True)])
    ours = torch.tensor(sequence.prompt_logprobs.logprobs)
    return float((ours - exact).abs().mean()), float((theirs - exact).abs().mean())
