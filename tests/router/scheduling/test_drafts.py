"""When the scheduler drafts tokens, and what that gains or costs in simulated time."""

from array import array
from itertools import count, pairwise

import pytest

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.engine.scheduling.flow import Caller
from plimsoll_router.engine.scheduling.scheduler import Scheduler
from plimsoll_router.engine.scheduling.sequence import Request, Sequence
from plimsoll_router.engine.scheduling.speculation.ngrams import Drafter
from plimsoll_router.messages import AddRequest, Prompt
from tests.support.capacities import full, pool_of, state
from tests.support.simulated_time import (
    CPU,
    DEVICES,
    GPU,
    Device,
    Run,
    edited,
    editing_requests,
    noise,
    speedup_from_drafts,
)
from tests.support.simulator import GRAMMAR
from tests.support.stepper import Stepper, prompt

on_each_device = pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)
HYBRID = pool_of(8192, 4096, [full(), state(8)])


@on_each_device
@pytest.mark.parametrize(("clients", "least"), [(1, 2.2), (4, 1.5), (12, 1.1)])
def test_drafts_pay_where_an_output_is_its_prompt_with_edits(device, clients, least):
    assert speedup_from_drafts(device, clients, editing_requests(2 * clients)) > least


@on_each_device
@pytest.mark.parametrize("draft_tokens", [1, 4, 32])
@pytest.mark.parametrize("run", [2, 4, 5, 6, 7, 9, 13, 20, 40])
def test_drafts_cost_little_however_soon_each_repetition_breaks_off(device, draft_tokens, run):
    passage = noise(400, seed=0)
    requests = [(passage, edited(passage, every=run))]
    assert speedup_from_drafts(device, 1, requests, draft_tokens) > 0.98


def test_a_sequence_with_nothing_to_repeat_keeps_two_steps_in_flight_beside_one_that_drafts():
    novel, copied = (noise(50, 0), noise(200, 1)), (noise(50, 2), 12 * noise(50, 2))
    assert speedup_from_drafts(CPU, 1, [novel]) == 1
    run = Run(Device(512, 7, 0), 2, [novel, copied], draft_tokens=8)
    times, drafter_times = run.token_times
    assert [b - a for a, b in pairwise(times)] == pytest.approx(199 * [7])
    assert drafter_times[-1] < times[-1]


@on_each_device
@pytest.mark.parametrize(("clients", "least"), [(1, 2), (4, 1.4)])
def test_drafts_pay_with_a_recurrent_state_too(device, clients, least):
    requests = editing_requests(2 * clients)
    plain, drafted = (Run(device, clients, requests, count, HYBRID) for count in (0, 4))
    stats = drafted.scheduler.stats()
    print(f"{plain.ms / drafted.ms:.2f} times the speed")
    assert plain.ms / drafted.ms > least
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert stats.recomputed_tokens == 0, "that counts the cost of preemption"


@pytest.mark.parametrize("draft_tokens", [4, 32])
def test_drafts_leave_a_snapshot_at_the_last_block_end_of_an_output(draft_tokens):
    passage = noise(50, seed=0)
    for length in range(100, 164):
        output = edited(4 * passage, every=23)[:length]
        requests = [(passage, output), ([*passage, *output, 5], [6])]
        run = Run(CPU, 1, requests, draft_tokens, HYBRID)
        stats = run.scheduler.stats()
        assert 0 < stats.accepted_tokens < stats.drafted_tokens
        assert run.results.sequences[1].cached_tokens == (50 + length - 1) // 32 * 32


@pytest.mark.parametrize(("states", "has_drafts"), [(3, False), (4, True)])
def test_a_draft_takes_a_second_state_only_if_every_sequence_could(states, has_drafts):
    pool, requests = pool_of(states, 4096, [state()]), editing_requests(2)
    scheduler = Scheduler(pool, 512, 2, draft_tokens=4)
    for id_, (tokens, _) in enumerate(requests):
        scheduler.add(AddRequest(id_, [Prompt(array("i", [*tokens, *8 * [1]]), 999)]))
    for _ in range(50):
        step = scheduler.plan()
        tokens = [1] * (len(step.sampled) + sum(step.plan.drafts))
        scheduler.complete(pb.StepResult(number=step.plan.number, token_ids=tokens))
    stats = scheduler.stats()
    assert (stats.running, stats.preemptions, stats.drafted_tokens > 0) == (2, 0, has_drafts)


def test_a_request_that_arrives_during_a_draft_starts_once_the_second_state_is_free():
    server = Stepper(capacity=pool_of(3, 4096, [state()]), draft_tokens=4)
    server.add(prompt(0, 1000, prefix=8 * [1]))
    server.steps_until(lambda: server.stats.drafted_tokens)
    late = server.add(prompt(10, 5))
    assert server.steps_until(lambda: late.output) <= 3


def test_what_a_rejected_draft_leaves_to_recompute_shares_its_steps_with_a_prompt():
    server = Stepper(capacity=HYBRID, step_tokens=8, batch_size=2, draft_tokens=7)
    scheduler, first = server.scheduler, server.add(prompt(0, 100, prefix=12 * [1]))
    server.steps_until(lambda: server.stats.drafted_tokens)
    (step,) = scheduler.in_flight
    slot, start, length = step.plan.spans
    assert length == 8
    server.add(prompt(100, 1))
    server.results.complete(pb.StepResult(number=step.plan.number, token_ids=[*6 * [1], 2, 1]))
    steps = [scheduler.plan(), scheduler.plan()]
    assert [each.plan.spans[-3:] for each in steps] == [[slot, start, 6], [slot, start + 6, 2]]
    assert [len(each.token_ids) for each in steps] == [8, 8]
    assert [[each.id for each in step.sampled] for step in steps] == [[], [first.id]]
    assert steps[1].token_ids[-2:] == [1, 2]


def test_a_wide_batch_does_not_draft():
    requests = [(noise(20, seed), 3 * noise(20, seed)) for seed in range(17)]
    totals = [
        Run(GPU._replace(step_tokens=n), 17, requests, 4).scheduler.stats() for n in (512, 2048)
    ]
    assert [each.drafted_tokens > 0 for each in totals] == [False, True]


def test_no_draft_takes_the_pages_of_a_sequence_that_its_step_has_preempted():
    """The preempted sequence waits for a mask, so the queue looks empty."""
    server = Stepper(pool_tokens=1024, draft_tokens=4)
    server.add(prompt(800, 3, grammar=GRAMMAR))
    server.add(prompt(0, 400, prefix=8 * [1]))
    drafts = []  # of each step: whether it had any, and the preemptions so far
    # With one step in flight, the stream has its last token, and so can draft in any step.
    while step := server.scheduler.plan():
        drafts.append((bool(step.drafts), server.stats.preemptions))
        tokens = [1] * (len(step.sampled) + sum(step.plan.drafts))
        server.results.complete(pb.StepResult(number=step.plan.number, token_ids=tokens))
    assert (True, 0) in drafts
    assert [has_drafts for has_drafts, preemptions in drafts if preemptions][:2] == [False, True]


def test_any_part_of_a_long_prompt_is_found_by_searches_of_bounded_size(monkeypatch):
    read, sizes = Sequence.tokens, []
    monkeypatch.setattr(Sequence, "tokens", lambda s, a, b: sizes.append(b - a) or read(s, a, b))
    text = noise(100_000, seed=0)
    for start in 0, 4090, 50_000, 95_900, 99_900:
        request = Request(AddRequest(0, [Prompt(array("i", text), 99)]), Caller("", count(), 0), 0)
        sequence = request.create_sequence(ticket=(0, 0))
        drafter = Drafter()
        for token in text[start : start + 32]:
            sequence.output.append(token)
            sizes.clear()
            draft = drafter.draft(sequence, 3)
            assert 0 < sum(sizes) < 9000
        assert list(draft) == text[start + 32 : start + 35]
