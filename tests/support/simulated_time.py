"""The real scheduler on a device whose steps take a calculated time, so every figure repeats."""

import random
from array import array
from collections import deque
from itertools import pairwise
from statistics import mean
from typing import NamedTuple
from unittest.mock import patch

from plimsoll_launcher.bench.workloads import WORKLOADS
from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.engine.scheduling import scheduler as scheduling
from plimsoll_router.engine.scheduling.scheduler import Scheduler
from plimsoll_router.messages import Prompt
from tests.support.capacities import pool_of
from tests.support.step_outputs import Results

VOCAB_SIZE = 2**20
POOL = pool_of(8192, max_total_tokens=2**17)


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

    def __init__(self, device, clients, requests, draft_tokens=0, pool=POOL, policy=Scheduler):
        batch_size = min(256, device.step_tokens)
        scheduler = self.scheduler = policy(
            pool, device.step_tokens, batch_size, True, draft_tokens
        )
        self._results, unsent = Results(scheduler), iter(requests)
        # By sequence id: all its tokens, when it was sent, and when each output token arrived.
        self._texts, self._sent_at, self.token_times = [], [], []
        self.ms = idle_at = 0.0
        in_flight = deque()
        for _ in range(clients):
            self._send(unsent)
        while True:
            while step := scheduler.plan():
                idle_at = max(idle_at, self.ms + device.ms_to_router_and_back)
                idle_at += device.ms_a_step + device.ms_a_token * len(step.token_ids)
                in_flight.append((idle_at, self._result(step)))
            if not in_flight:
                break
            self.ms, result = in_flight.popleft()
            output = self._results.complete(result)
            for id_ in output.sequence_ids:
                self.token_times[id_].append(self.ms)
            for id_ in output.finished:
                sequence = self._results.sequences[id_]
                assert [*sequence.prompt.tokens, *sequence.output] == self._texts[id_]
                self._send(unsent)

    @property
    def p99_gap(self):
        gaps = sorted(b - a for times in self.token_times for a, b in pairwise(times))
        return gaps[len(gaps) * 99 // 100]

    @property
    def mean_time_to_first_token(self):
        return mean(t[0] - sent for t, sent in zip(self.token_times, self._sent_at, strict=True))

    def _send(self, unsent):
        if request := next(unsent, None):
            prompt, output = request
            self._results.add([Prompt(array("i", prompt), len(output))])
            self._texts.append(prompt + output)
            self._sent_at.append(self.ms)
            self.token_times.append([])

    def _result(self, step):
        tokens, spans = [], step.plan.spans[:]
        for sequence, index in zip(step.sampled, step.plan.sampling_spans[:], strict=True):
            end = spans[3 * index + 1] + spans[3 * index + 2]
            tokens += self._texts[sequence.id][end - len(step.drafts.get(sequence, ())) : end + 1]
        return pb.StepResult(number=step.plan.number, token_ids=tokens)


def noise(count, seed):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=count)


def edited(passage, every):
    return [VOCAB_SIZE + i if i % every == 0 else token for i, token in enumerate(passage, 1)]


def run_workload(device, name, policy=Scheduler):
    """One of the standard workloads of `plimsoll bench`."""
    workload = WORKLOADS[name]
    requests = [(job.prompt, job.output_tokens * [1]) for job in workload.jobs(VOCAB_SIZE)]
    return Run(device, workload.clients, requests, policy=policy)


def with_and_without_prefill_budget(device, name):
    """Two runs of a workload. In the second, prompts fill every step."""

    def whole_step(step_tokens, streams, prompts):
        return step_tokens - streams

    budgeted = run_workload(device, name)
    with patch.object(scheduling, "prefill_budget", whole_step):
        return budgeted, run_workload(device, name)


def speedup_from_drafts(device, clients, requests, draft_tokens=4):
    plain, drafted = (Run(device, clients, requests, count) for count in (0, draft_tokens))
    return plain.ms / drafted.ms


def editing_requests(count):
    """Each output repeats its prompt, with one token in 37 changed."""
    prompts = [noise(100, seed) for seed in range(count)]
    return [(prompt, edited(4 * prompt, every=37)) for prompt in prompts]
