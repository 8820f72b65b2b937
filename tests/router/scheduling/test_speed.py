"""What streams feel, in simulated time, and what the scheduler itself costs, in calls."""

import random
import sys
from array import array
from collections import deque
from itertools import pairwise
from typing import NamedTuple

import pytest

from plimsoll_launcher.bench.workloads import WORKLOADS
from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.scheduling import admission, drafts
from plimsoll_router.scheduling import scheduler as scheduling
from plimsoll_router.scheduling.scheduler import Scheduler
from plimsoll_router.scheduling.sequence import Call, Prompt, Work
from tests.support.simulated_shard import triples

VOCAB_SIZE = 2**20
POOL = pb.Capacity(block_tokens=32, blocks=8192, max_total_tokens=2**17)


class Device(NamedTuple):
    step_tokens: int
    ms_a_step: float
    ms_a_token: float
    ms_to_router_and_back: float = 0.7


CPU, GPU = Device(512, 7, 0.33), Device(2048, 6, 0.025)
DEVICES = pytest.mark.parametrize("device", [CPU, GPU], ids=["cpu", "gpu"])


class Run:
    """Clients that each send a prompt when their last has ended. Replies are fixed beforehand."""

    def __init__(self, device, clients, exchanges, draft_tokens=0, pool=POOL):
        batch_size = min(256, device.step_tokens)
        scheduler = Scheduler(pool, device.step_tokens, batch_size, True, draft_tokens)
        self.scheduler = scheduler
        self.arrivals, self._texts, unsent = {}, {}, iter(exchanges)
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
        if exchange := next(unsent, None):
            prompt, reply = exchange
            call = self.scheduler.add(Work([Prompt(array("i", prompt), len(reply))]))
            self._texts[call] = prompt + reply

    def _result(self, step):
        tokens, spans = [], triples(step.plan.spans)
        for sequence, index in zip(step.sampled, step.plan.sampling_spans, strict=True):
            end = sum(spans[index][1:])
            tokens += self._texts[sequence.call][end - len(step.drafts.get(sequence, ())) : end + 1]
        return pb.StepResult(number=step.plan.number, token_ids=tokens)


def noise(count, seed):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=count)


def run_workload(device, name):
    workload = WORKLOADS[name]
    exchanges = [(job.prompt, job.output_tokens * [1]) for job in workload.jobs(VOCAB_SIZE)]
    return Run(device, workload.clients, exchanges)


@DEVICES
@pytest.mark.parametrize("name", ["chat", "long", "prefix"])
def test_prompts_that_share_a_step_shorten_stalls_and_cost_little(monkeypatch, device, name):
    shared = run_workload(device, name)
    for module in admission, scheduling:
        monkeypatch.setattr(
            module, "prompt_budget", lambda size, decoding, wanting: size - decoding
        )
    greedy = run_workload(device, name)
    print(
        f"p99 {greedy.p99_gap:.0f} to {shared.p99_gap:.0f} ms, {greedy.ms / shared.ms:.3f} as fast"
    )
    assert shared.ms < 1.01 * greedy.ms
    assert shared.p99_gap <= (0.7 if (name, device) == ("chat", CPU) else 1.001) * greedy.p99_gap


@pytest.mark.parametrize("seed", range(12))
def test_exact_limits_park_nobody_though_prompts_are_slowed_and_drafts_hurry(seed):
    pick, exchanges = random.Random(seed), []
    for index in range(60):
        prompt = noise(pick.choice([3, 3, 3, 120]), index)
        exchanges.append((prompt, (60 * prompt)[: pick.choice([1, pick.randint(1, 90)])]))
    pool = pb.Capacity(block_tokens=1, blocks=pick.randint(210, 400), max_total_tokens=210)
    device, draft_tokens = (CPU, 8) if seed % 2 else (CPU._replace(step_tokens=24), 0)
    run = Run(device, pick.randint(4, 8), exchanges, draft_tokens, pool)
    assert run.scheduler.totals.parked == 0


def test_one_that_arrives_during_a_draft_parks_nobody_however_closely_it_fits():
    for blocks in range(40, 60):
        capacity = pb.Capacity(block_tokens=1, blocks=blocks, max_total_tokens=40)
        scheduler = Scheduler(capacity, 512, 2, caches_prefixes=False, draft_tokens=8)
        scheduler.add(Work([Prompt(array("i", 4 * [1]), 36)]))
        while not scheduler.totals.drafted_tokens:
            run_steps(scheduler, 1)
        assert scheduler.plan().drafts
        call = scheduler.add(Work([Prompt(array("i", range(2, 30)), 3)]))
        while call.unfinished:
            run_steps(scheduler, 1)
        assert scheduler.totals.parked == 0


def edited(passage, every):
    return [VOCAB_SIZE + i if i % every == 0 else token for i, token in enumerate(passage, 1)]


def gain(device, clients, exchanges, draft_tokens=4):
    plain, drafted = (Run(device, clients, exchanges, count) for count in (0, draft_tokens))
    print(f"{plain.ms / drafted.ms:.3f} times as fast: {drafted.scheduler.totals}")
    return plain.ms / drafted.ms


@DEVICES
@pytest.mark.parametrize(("clients", "least"), [(1, 2.2), (4, 1.5), (12, 1.1)])
def test_drafts_pay_where_a_reply_is_its_prompt_with_edits(device, clients, least):
    prompts = [noise(100, seed) for seed in range(2 * clients)]
    exchanges = [(prompt, edited(4 * prompt, every=37)) for prompt in prompts]
    assert gain(device, clients, exchanges) > least


@DEVICES
@pytest.mark.parametrize("draft_tokens", [1, 4, 32])
@pytest.mark.parametrize("run", [2, 4, 5, 6, 7, 9, 13, 20, 40])
def test_drafts_cost_little_however_soon_each_repetition_breaks_off(device, draft_tokens, run):
    prompt = noise(400, seed=0)
    assert gain(device, 1, [(prompt, edited(prompt, every=run))], draft_tokens) > 0.98


def test_a_sequence_with_nothing_to_repeat_keeps_two_steps_in_flight_beside_one_that_drafts():
    novel, copied = (noise(50, 0), noise(200, 1)), (noise(50, 2), 12 * noise(50, 2))
    assert gain(CPU, 1, [novel]) == 1
    run = Run(Device(512, 7, 0), 2, [novel, copied], draft_tokens=8)
    times, drafter_times = run.arrivals.values()
    assert [b - a for a, b in pairwise(times)] == pytest.approx(199 * [7])
    assert drafter_times[-1] < times[-1]


def test_a_wide_batch_does_not_draft():
    exchanges = [(noise(20, seed), 3 * noise(20, seed)) for seed in range(17)]
    totals = [
        Run(GPU._replace(step_tokens=n), 17, exchanges, 4).scheduler.totals for n in (512, 2048)
    ]
    assert [each.drafted_tokens > 0 for each in totals] == [False, True]


def test_any_part_of_a_long_prompt_is_found_by_searches_of_bounded_size():
    prompt = noise(100_000, seed=0)
    for start in 0, 4090, 50_000, 95_900, 99_900:
        sequence = Call(Work([Prompt(array("i", prompt), 99)]), arrival=0).next_sequence()
        read, drafter, sizes = sequence.tokens, drafts.Drafter(), []
        sequence.tokens = lambda a, b, read=read, sizes=sizes: sizes.append(b - a) or read(a, b)
        for token in prompt[start : start + 32]:
            sequence.output.append(token)
            sizes.clear()
            draft = drafter.draft(sequence, 3)
            assert sum(sizes) < 9000
        assert list(draft) == prompt[start + 32 : start + 35]


def count_calls(function):
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(event.endswith("call")))
    try:
        function()
    finally:
        sys.setprofile(None)
    return sum(calls)


def run_steps(scheduler, count):
    for _ in range(count):
        while scheduler.plan():
            pass
        step = scheduler.in_flight[0]
        tokens = [1] * (len(step.sampled) + sum(step.plan.drafts))
        scheduler.complete(pb.StepResult(number=step.plan.number, token_ids=tokens))


@pytest.mark.parametrize("blocks", [20, pytest.param(2000, marks=pytest.mark.soak)])
def test_a_step_takes_as_many_calls_with_100_000_waiting_as_with_100(blocks):
    """They wait for blocks in the small pool, and for slots in the large one."""

    def calls_with(waiting):
        capacity = pb.Capacity(block_tokens=4, blocks=blocks, max_total_tokens=64)
        scheduler = Scheduler(capacity, step_tokens=64, batch_size=8)
        work = Work([Prompt(array("i", range(3)), 9)], choices=2)
        for _ in range(waiting):
            scheduler.add(work)
        calls = count_calls(lambda: run_steps(scheduler, 40))
        assert 20 < 2 * waiting - scheduler.queued < 100
        print(f"{calls} calls with {waiting} waiting")
        return calls

    assert calls_with(100_000) == calls_with(100)
