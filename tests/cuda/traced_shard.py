"""A whole shard under a Tracer, from loading to serving. It needs Triton's interpreter off."""

import random
from array import array
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from itertools import repeat

import pytest
import torch
import triton
from triton.runtime import driver

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.engine.scheduling.scheduler import Scheduler
from plimsoll_router.engine.scheduling.speculation.draft_model import DraftModelProposer
from plimsoll_router.messages import Tile
from plimsoll_shard import shard as shard_module
from plimsoll_shard.config import Demand, GpuConfig
from plimsoll_shard.devices.device import open_device
from plimsoll_shard.distributed.group import Group
from plimsoll_shard.kernels.operation import Kernels
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.adapter_reader import with_adapters
from tests.cuda.small_gpus import CPU
from tests.cuda.tracing import Tracer
from tests.cuda.variants import AbsentDriver
from tests.support.injected import fake_cuda
from tests.support.injected.always_drafting import choose_longest
from tests.support.local_shard import request, shard_config
from tests.support.step_outputs import run_to_end

MAX_TOP_TOKENS, MAX_LISTED_TOKENS = 140, 40


class TracedShard:
    def __init__(self, config, tracer, gpu):
        self.config, self.tracer, self._gpu = config, tracer, gpu
        shard = shard_module.Shard(config, open_device(config))
        limits = {"max_top_tokens": MAX_TOP_TOKENS, "max_biased_tokens": MAX_LISTED_TOKENS}
        reply = shard.warm_up(pb.WarmupRequest(**limits, banned_tokens=[4]))
        assert reply.HasField("capacity"), reply
        self.runner, demand = shard.runner, config.demand
        self.scheduler = Scheduler(
            reply.capacity, demand.step_tokens, demand.batch_size, draft_tokens=demand.draft_tokens
        )

    def serve(self, requests):
        """Return each step's plan, and counts of what the runner did to start it."""
        steps, mask = [], b"\xff" * -(-self.config.spec.vocab_size // 8)

        def run_plan(plan):
            self.tracer.counts.clear()
            self._gpu.calls.clear()
            outcome = self.runner.start(plan, repeat(mask))
            counts, calls = Counter(self.tracer.counts), self._gpu.calls
            counts["graphs"] = calls["CUDAGraph.replay"]
            counts["synchronisations"] += calls["synchronize"] + calls["Event.synchronize"]
            steps.append((plan, counts))
            return outcome()

        run_to_end(self.scheduler, requests, run_plan)
        return steps


@contextmanager
def traced_shard(folder, demand, graph_sizes, draft=None, adapters=()):
    spec = with_adapters(read_spec(folder), {each.name: each for each in adapters})
    config = shard_config(folder, "bfloat16", spec=spec, draft=draft)
    config = replace(config, demand=demand, gpu=GpuConfig(0, graph_sizes), threads=1)
    # As they load, a tower must be finite, and the fallback must not differ from transformers.
    tracer = Tracer(scalar=bool(spec.vision))
    with pytest.MonkeyPatch.context() as patch, triton.knobs.runtime.scope():
        driver.set_active(AbsentDriver((9, 0)))
        triton.knobs.runtime.jit_cache_hook = tracer.note_triton
        card = fake_cuda.Card(capability=9.0, place="meta", has_stale_graphs=True)
        gpu = fake_cuda.install(card, patch.setattr)
        # These need real values. The probe's kernels do not count towards warmup's.
        patch.setattr(shard_module, "probe_kernels", lambda *_: None)
        patch.setattr(Group, "all_gather_int", lambda _, value: [value])
        patch.setattr(DraftModelProposer, "_choose", choose_longest)
        if spec.vision:
            _run_tower_on_host(patch, tracer)
        with tracer:
            yield TracedShard(config, tracer, gpu)


def _run_tower_on_host(patch, tracer):
    """It reads its own sizes back from the device, so it needs tensors that hold data."""
    from plimsoll_shard.vision import encoder, tower

    def create_loader(folder, spec, kernels, on_gpu, real=encoder.TowerLoader):
        return real(folder, spec, Kernels(kernels.dtype, CPU, kernels.max_rows), on_gpu)

    def encode(self, pixels, real=tower.Tower.__call__):
        pixels = torch.ones_like(pixels, device=CPU)
        with patch.context() as during:
            during.setattr(tracer, "device", CPU)
            output = real(self, pixels)
        return torch.empty_like(output, device="meta")

    patch.setattr(encoder, "TowerLoader", create_loader)
    patch.setattr(tower.Tower, "__call__", encode)


def serve_random_traffic(folder, draft=None, adapters=(), seed=0):
    """Return the variants that warmup ran, those that only serving did, and what was served."""
    demand = Demand(300, 70, 700, 700, max_pool_tokens=800, swap_bytes=2**20, draft_tokens=3)
    demand = replace(demand, draft_slots=20 if draft else 0)
    with traced_shard(folder, demand, (1, 4), draft, adapters) as shard:
        warmed, pick, steps = set(shard.tracer.variants), random.Random(seed), []
        for count in 1, 1, 1, 2, 3, 5, 7, 11, 23, 70:
            chance = pick.choice((0.1, 0.3, 0.9))
            shard.tracer.scalar = count != 7  # whether the tower's output is finite
            steps += shard.serve([_random_request(pick, shard, chance) for _ in range(count)])
        # These outgrow the pool together.
        steps += shard.serve([request([n] * 60, 8) for n in range(12)])
        later = shard.tracer.variants - warmed
        later |= _triton_variants_with_other_pools(shard) - warmed
    plans = [plan for plan, _ in steps]
    served = {field.name for plan in plans for field, _ in plan.ListFields()}
    return {
        "warmed": len(warmed),
        "kernels": {name for name, _ in warmed},
        "later": sorted(map(str, later)),
        "sizes": len({len(plan.token_ids) for plan in plans}),
        "served": served,
        "eager_steps": sum(not counts["graphs"] for x, counts in steps if _is_mixed(x)),
        "mixed_steps": sum(map(_is_mixed, plans)),
        "synchronisations": sum(counts["synchronisations"] for x, counts in steps if not x.tiles),
    }


def serve_one_prompt(folder, demand, length):
    """Return the variants that warmup did not run. The prompt is scored, or ends in an image."""
    with traced_shard(folder, demand, (1,)) as shard:
        warmed, vision = set(shard.tracer.variants), shard.config.spec.vision
        prompt = request([5] * length, 2, prompt_logprobs=not vision)
        shard.serve([_with_tile(prompt, shard, b"digest", 2, 3) if vision else prompt])
        return sorted(map(str, shard.tracer.variants - warmed))


def _is_mixed(plan):
    return max(plan.spans[2::3], default=1) > 1 and not plan.image_rows


def count_decode_steps(folder, samplings, adapters=()):
    """For each set of sampling parameters, what each decode step of three sequences takes.

    None of these steps begins a block, which would also write to a block table.
    """
    with traced_shard(folder, Demand(8, 4, 64, 64), (4,), adapters=adapters) as shard:
        counts = {}
        for name, sampling in samplings.items():
            one = request([5, 6], 8, **{"logprobs": pb.LOGPROBS_NONE} | sampling)
            one = one._replace(params=replace(one.params, adapter=len(adapters)))
            requests = [one._replace(tokens=array("i", [token, 6])) for token in (7, 8, 9)]
            if shard.config.spec.vision:
                requests[0] = _with_tile(one, shard, b"digest", 2, 2)
            counts[name] = [
                each
                for plan, each in shard.serve(requests)
                if plan.spans[2::3] == [1] * 3 and not plan.table_writes and not plan.image_rows
            ]
        return counts


def _triton_variants_with_other_pools(shard):
    """Warmup may end with another pool and a shorter context than those that it compiled with."""
    runner, variants = shard.runner, shard.tracer.variants
    variants.clear()
    for pages, context in (1, 1), (33, 100), (2**20, 512):
        pool = torch.empty(pages * runner.layout.page_bytes, dtype=torch.uint8, device="meta")
        runner.release_pool()
        runner.use_pool(pool, pool[:0], context)
        for length in 1, 2:
            runner.run(pb.StepPlan(spans=[0, 0, length], token_ids=[0] * length))
    return {(name, key) for name, key in variants if not name.startswith("aten.")}


def _random_request(pick, shard, chance):
    """It has each sampling parameter with this chance."""

    def size(most):
        return round(most ** pick.random())

    def tokens():
        return pick.sample(range(10, 200), size(MAX_LISTED_TOKENS))

    biased, config = tokens(), shard.config
    choices = [
        {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "typical_p": 0.9},
        {"repetition_penalty": 1.1},
        {"share_penalty": 0.1},
        {"presence_penalty": 0.1},
        {"frequency_penalty": 0.1},
        {"biased_tokens": biased, "biases": [1] * len(biased)},
        {"end_tokens": tokens(), "min_tokens": 2, "end_boost": 1.1, "end_boost_start": 3},
        {"allowed_tokens": tokens()},
        {"top_tokens": size(MAX_TOP_TOKENS)},
        {"logprob_tokens": tokens()},
        {"prompt_logprobs": True},
        # These requests have no grammar, by which the router would know not to draft.
        {"is_masked": not config.draft},
    ]
    options = {key: value for x in choices if pick.random() < chance for key, value in x.items()}
    options["logprobs"] = pick.choice(pb.Logprobs.values())
    one = request(pick.choices(range(9), k=size(400)), pick.randint(1, 9), **options)
    adapter = pick.randint(0, len(config.spec.adapters))
    one = one._replace(params=replace(one.params, adapter=adapter))
    if not (vision := config.spec.vision) or pick.random() < 0.5:
        return one
    height = size(vision.tile_tokens)
    return _with_tile(one, shard, pick.randbytes(16), height, size(vision.tile_tokens // height))


def _with_tile(prompt, shard, digest, height, width):
    """The prompt and then an image, of this size if the model has more than one."""
    vision = shard.config.spec.vision
    if vision.smallest_tile == vision.largest_tile:
        height, width = vision.largest_tile
    tile = Tile(digest, len(prompt.tokens), height, width)
    shard.scheduler.encoder.pixels[digest] = [bytes(tile.tokens * vision.token_bytes)]
    image = array("i", [vision.image_token_id] * tile.tokens)
    return prompt._replace(tokens=prompt.tokens + image, tiles=(tile,))
