"""The real scheduler on a device whose steps take a calculated time, so every figure repeats."""

import random
from array import array
from collections import deque
from copy import copy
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

    def ms(self, tokens):
        return self.ms_a_step + self.ms_a_token * tokens


class DraftModel(NamedTuple):
    acceptance: float
    share: float = 0.08  # of the target model's time for the same forward pass
    context: int = 2048
    hopeless: range = range(0)  # the sequences for which every drafted token is wrong


CPU, GPU = Device(512, 7, 0.33), Device(2048, 6, 0.025)
DEVICES = {"cpu": CPU, "gpu": GPU}


class Run:
    """Each client sends its next request when its last has ended.

    A request is a prompt and the output that the model will give for it.
    """

    def __init__(
        self,
        device,
        clients,
        requests,
        draft_tokens=0,
        pool=POOL,
        policy=Scheduler,
        draft_model=None,
    ):
        batch_size = min(256, device.step_tokens)
        self._device, self._draft_model, self._random = device, draft_model, random.Random(0)
        if draft_model:
            pool = copy(pool)
            pool.draft_cache.CopyFrom(
                pb.DraftCache(slots=8, context=draft_model.context, can_rewind=True)
            )
        scheduler = self.scheduler = policy(
            pool, device.step_tokens, batch_size, True, draft_tokens
        )
        self.results, unsent = Results(scheduler), iter(requests)
        # By sequence id: all its tokens, when it was sent, and when each output token arrived.
        self._texts, self._sent_at, self.token_times = [], [], []
        self.ms = idle_at = 0.0
        in_flight = deque()
        for _ in range(clients):
            self._send(unsent)
        while True:
            while step := scheduler.plan():
                idle_at = max(idle_at, self.ms + device.ms_to_router_and_back)
                result = self._result(step)
                idle_at += 1000 * result.seconds
                in_flight.append((self.ms, idle_at, result))
            if not in_flight:
                break
            sent_at, ended_at, result = in_flight.popleft()
            output = self.results.complete(result, (ended_at - max(sent_at, self.ms)) / 1000)
            self.ms = ended_at
            for id_ in output.sequence_ids:
                self.token_times[id_].append(self.ms)
            for id_ in output.finished:
                sequence = self.results.sequences[id_]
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
            self.results.add([Prompt(array("i", prompt), len(output))])
            self._texts.append(prompt + output)
            self._sent_at.append(self.ms)
            self.token_times.append([])

    def _result(self, step):
        tokens, right_drafts, spans = [], [], step.plan.spans[:]
        for sequence, index in zip(step.sampled, step.plan.sampling_spans[:], strict=True):
            end = spans[3 * index + 1] + spans[3 * index + 2]
            own = self._texts[sequence.id][end - len(step.drafts.get(sequence, ())) : end + 1]
            tokens += own
            right_drafts += [(sequence.id, token) for token in own[:-1]]
        seconds = self._device.ms(len(step.token_ids)) / 1000
        result = pb.StepResult(number=step.plan.number, token_ids=tokens, seconds=seconds)
        if self._draft_model:
            self._run_draft_model(step, right_drafts, result)
        return result

    def _run_draft_model(self, step, right_drafts, result):
        model, plan = self._draft_model, step.plan

        def seconds(tokens):
            return model.share * self._device.ms(tokens) / 1000 if tokens else 0

        for id_, token in right_drafts:
            is_right = id_ not in model.hopeless and self._random.random() < model.acceptance
            result.drafted_tokens.append(token + (not is_right))
        result.draft_prefill_seconds = seconds(len(plan.draft_prefills.token_ids))
        result.seconds += result.draft_prefill_seconds + seconds(len(plan.draft_starts.token_ids))
        for drafted in range(1, max(plan.drafts, default=0)):
            result.seconds += seconds(sum(count > drafted for count in plan.drafts))


def noise(count, seed):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=count)


def edited(passage, every):
    return [VOCAB_SIZE + i if i % every == 0 else token for i, token in enumerate(passage, 1)]


def run_workload(device, name, policy=Scheduler):
    """One of the standard workloads of `plimsoll bench`."""
    return Run(device, WORKLOADS[name].clients, workload_requests(name), policy=policy)


def workload_requests(name):
    return [(job.prompt, job.output_tokens * [1]) for job in WORKLOADS[name].jobs(VOCAB_SIZE)]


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


def speedup_from_draft_model(device, clients, requests, model, pool=POOL):
    plain = Run(device, clients, requests, pool=pool)
    return plain.ms / Run(device, clients, requests, 8, pool, draft_model=model).ms


def novel_requests(count):
    return [(noise(60, seed), noise(200, count + seed)) for seed in range(count)]


def editing_requests(count):
    """Each output repeats its prompt, with one token in 37 changed."""
    prompts = [noise(100, seed) for seed in range(count)]
    return [(prompt, edited(4 * prompt, every=37)) for prompt in prompts]
