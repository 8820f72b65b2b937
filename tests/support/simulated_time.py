"""The real scheduler on a device whose steps take a calculated time, so every figure repeats."""

import random
from array import array
from collections import deque
from itertools import pairwise
from typing import NamedTuple
from unittest.mock import patch

from plimsoll_launcher.bench.workloads import WORKLOADS
from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.engine.scheduling import admission
from plimsoll_router.engine.scheduling import scheduler as scheduling
from plimsoll_router.engine.scheduling.scheduler import Scheduler
from plimsoll_router.engine.scheduling.sequence import Prompt, Work

VOCAB_SIZE = 2**20
POOL = pb.Capacity(block_tokens=32, blocks=8192, max_total_tokens=2**17)
END_TOKEN, LONGEST_OUTPUT = 0, 2048


class Device(NamedTuple):
    step_tokens: int
    ms_a_step: float
    ms_a_token: float
    ms_to_router_and_back: float = 0.7


CPU, GPU = Device(512, 7, 0.33), Device(2048, 6, 0.025)
DEVICES = {"cpu": CPU, "gpu": GPU}


class Run:
    """Each client sends its next request when its last has ended.

    A request is a prompt and the output that the model will give for it.
    """

    def __init__(self, device, clients, requests, draft_tokens=0, pool=POOL):
        batch_size = min(256, device.step_tokens)
        scheduler = Scheduler(pool, device.step_tokens, batch_size, True, draft_tokens)
        self.scheduler = scheduler
        self.arrivals, self._texts, unsent = {}, {}, iter(requests)
        now = idle_at = 0.0
        in_flight = deque()
        for _ in range(clients):
            self._send(unsent)
        while True:
            while step := scheduler.plan():
                idle_at = max(idle_at, now + device.ms_to_router_and_back)
                idle_at += device.ms_a_step + device.ms_a_token * len(step.token_ids)
                in_flight.append((idle_at, self._result(step)))
            if not in_flight:
                break
            now, result = in_flight.popleft()
            for sequence in scheduler.complete(result):
                times = self.arrivals.setdefault(sequence.call, [])
                times += [now] * (len(sequence.output) - len(times))
                if sequence.finish:
                    assert [*sequence.prompt, *sequence.output] == self._texts[sequence.call]
                    self._send(unsent)
        self.ms = now

    @property
    def p99_gap(self):
        gaps = sorted(b - a for times in self.arrivals.values() for a, b in pairwise(times))
        return gaps[len(gaps) * 99 // 100]

    def _send(self, unsent):
        if request := next(unsent, None):
            prompt, output = request
            call = self.scheduler.add(Work([Prompt(array("i", prompt), len(output))]))
            self._texts[call] = prompt + output

    def _result(self, step):
        tokens, spans = [], step.plan.spans[:]
        for sequence, index in zip(step.sampled, step.plan.sampling_spans[:], strict=True):
            end = spans[3 * index + 1] + spans[3 * index + 2]
            tokens += self._texts[sequence.call][end - len(step.drafts.get(sequence, ())) : end + 1]
        return pb.StepResult(number=step.plan.number, token_ids=tokens)


def run_steps(scheduler, count):
    """With a model that always samples token 1."""
    for _ in range(count):
        while scheduler.plan():
            pass
        step = scheduler.in_flight[0]
        tokens = [1] * (len(step.sampled) + sum(step.plan.drafts))
        scheduler.complete(pb.StepResult(number=step.plan.number, token_ids=tokens))


def noise(count, seed):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=count)


def edited(passage, every):
    return [VOCAB_SIZE + i if i % every == 0 else token for i, token in enumerate(passage, 1)]


def with_and_without_prompt_budget(device, workload_name):
    """Two runs of a workload of `plimsoll bench`. In the second, prompts fill every step."""
    workload = WORKLOADS[workload_name]
    requests = [(job.prompt, job.output_tokens * [1]) for job in workload.jobs(VOCAB_SIZE)]

    def whole_step(step_tokens, decoding, wanting):
        return step_tokens - decoding

    budgeted = Run(device, workload.clients, requests)
    with (
        patch.object(admission, "prompt_budget", whole_step),
        patch.object(scheduling, "prompt_budget", whole_step),
    ):
        return budgeted, Run(device, workload.clients, requests)


def speedup_from_drafts(device, clients, requests, draft_tokens=4):
    plain, drafted = (Run(device, clients, requests, count) for count in (0, draft_tokens))
    return plain.ms / drafted.ms


def editing_requests(count):
    """Each output repeats its prompt, with one token in 37 changed."""
    prompts = [noise(100, seed) for seed in range(count)]
    return [(prompt, edited(4 * prompt, every=37)) for prompt in prompts]


class Backlog(NamedTuple):
    tokens_a_second: float
    recomputed_share: float


def serve_backlog(seed, has_exact_limits, reserves_in_full=False, later_growth=1):
    """1,500 requests wait for a small pool. A step takes 10 ms, and 0.05 ms for each token.

    The outputs of the second half are `later_growth` times as long.
    """
    capacity = pb.Capacity(block_tokens=32, blocks=16_384 // 32, max_total_tokens=4096)
    scheduler = Scheduler(capacity, step_tokens=512, batch_size=256)
    if reserves_in_full:
        assert hasattr(scheduler.admission, "_projected_peak")
        scheduler.admission._projected_peak = lambda *_: float("inf")
    pick, outputs, useful = random.Random(seed), {}, 0
    for index in range(1500):
        length = max(1, min(1024, round(pick.lognormvariate(5.2, 0.8))))
        growth = later_growth if index >= 750 else 1
        output = max(1, min(LONGEST_OUTPUT, round(growth * pick.lognormvariate(5.2, 0.9))))
        prompt = Prompt(
            array("i", [index] * length), output if has_exact_limits else LONGEST_OUTPUT
        )
        outputs[scheduler.add(Work([prompt], end_tokens=frozenset([END_TOKEN])))] = output
        useful += length + output

    seconds, in_flight = 0.0, deque()
    while True:
        while step := scheduler.plan():
            seconds += 0.010 + 0.00005 * len(step.token_ids)
            tokens = [int(sequence.produced < outputs[sequence.call]) for sequence in step.sampled]
            in_flight.append(pb.StepResult(number=step.plan.number, token_ids=tokens))
        if not in_flight:
            break
        scheduler.complete(in_flight.popleft())
    assert scheduler.totals.generated_tokens == sum(outputs.values())
    return Backlog(sum(outputs.values()) / seconds, scheduler.totals.recomputed_tokens / useful)
