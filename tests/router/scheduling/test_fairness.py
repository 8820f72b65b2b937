"""No request waits for another's cost. Everything is counted in steps."""

import sys
from itertools import permutations

import pytest

from plimsoll_router.engine.scheduling.batch import AGING_STEPS
from tests.support.simulator import GRAMMAR
from tests.support.stepper import Stepper, prompt

MOST_URGENT, LEAST_URGENT = -(2**63), 2**63 - 1


def many(count, *arguments, **params):
    return [prompt(*arguments, **params) for _ in range(count)]


# The server's options, and the requests, each a list of prompts.
NEIGHBOURS = {
    "400 prompts in every slot": ({}, [many(400, 5, 1000)]),
    "400 prompts in every block": ({"pool_tokens": 4096}, [many(400, 480, 1000)]),
    "400 prompts in every token": ({"step_tokens": 256, "batch_size": 256}, [many(400, 1, 1000)]),
    "400 prompts of one token": ({}, [many(400, 20, 1)]),
    "400 long prompts": ({}, [many(400, 3000, 1)]),
    "choices that share a prompt": ({"pool_tokens": 4096}, [[prompt(3500, 500, n=16)]]),
    "several large requests": ({}, [many(100, 5, 1000) for _ in range(5)]),
    "a very long prompt": ({}, [[prompt(100_000, 1)]]),
    "a very long prompt and a long one": ({}, [[prompt(100_000, 1)], [prompt(20_000, 1)]]),
    "a queue of long prompts": ({}, [[each] for each in many(100, 1500, 1)]),
    "a queue of prompts of about a step": ({}, [[each] for each in many(100, 600, 1)]),
    "a head that does not fit": ({"pool_tokens": 4096}, [[prompt(3300, 700)], [prompt(3000, 1)]]),
    "streams that will fill the pool": ({"pool_tokens": 4096}, [[e] for e in many(50, 280, 500)]),
    "a queue that does not fit": ({"pool_tokens": 4096}, [[each] for each in many(50, 900, 200)]),
}


@pytest.mark.parametrize("neighbour", NEIGHBOURS)
def test_a_short_chat_has_its_first_token_within_5_steps_beside_any_neighbour(neighbour):
    options, requests = NEIGHBOURS[neighbour]
    server = Stepper(**options)
    for prompts in requests:
        server.add(*prompts)
    for pause in 9, 1, 2:
        server.step(pause)
        chat = server.add(prompt(60, 8))
        assert server.steps_until(lambda chat=chat: chat.output) <= 5
        assert server.steps_until(lambda chat=chat: chat.finish) == 7


def test_requests_share_the_slots_equally_and_a_lone_one_has_them_all():
    server = Stepper(batch_size=12)
    requests = []
    for share in 12, 6, 4:
        requests.append(server.add(*many(100, 5, 1000)))
        server.step(5)
        assert [server.running(each) for each in requests] == [share] * len(requests)
    server.step(200)
    assert server.stats.preemptions == 6 + 4
    for other in requests[:2]:
        server.scheduler.abort(other.id)
    server.step(2)
    assert server.running(requests[2]) == 12


def test_requests_share_the_pool_without_thrashing():
    server = Stepper(pool_tokens=8192, batch_size=256)
    first = server.add(*many(60, 400, 100))
    server.step(30)
    second = server.add(*many(60, 400, 100))
    server.step(30)
    assert server.running(second) >= server.running(first) - 1 > 5
    given_up = server.stats.preempted * 430
    server.finish()
    assert server.stats.recomputed_tokens - given_up < 0.05 * 120 * 500


def test_requests_take_turns_at_a_single_slot():
    server = Stepper(batch_size=1)
    first, second = server.add(*many(3, 5, 4)), server.add(*many(3, 5, 4))
    server.finish()
    assert [each.request.id for each in server.finished] == 3 * [first.id, second.id]


def test_a_stream_of_chats_costs_a_large_request_only_the_blocks_that_they_use():
    server = Stepper(batch_size=8)
    server.add(*many(400, 3000, 2000))
    server.step(60)
    for _ in range(30):
        chat = server.add(prompt(60, 8))
        server.steps_until(lambda chat=chat: chat.finish)
        server.step(3)
    assert server.stats.preemptions == 30
    assert server.stats.recomputed_tokens <= 30 * 32


@pytest.mark.parametrize("priorities", list(permutations([MOST_URGENT, 0, LEAST_URGENT])))
@pytest.mark.parametrize(
    "options", [{"batch_size": 1}, {"pool_tokens": 1024}], ids=["slot", "pool"]
)
def test_the_lowest_priority_value_goes_first_and_equal_ones_go_in_order(options, priorities):
    server = Stepper(**options)
    sequences = [server.add(prompt(600, 9), priority=each) for each in 2 * priorities]
    server.finish()
    assert server.finished == sorted(sequences, key=lambda each: each.request.priority)


@pytest.mark.parametrize(
    "options", [{"batch_size": 3}, {"pool_tokens": 2048}], ids=["slot", "pool"]
)
def test_an_urgent_request_preempts_the_least_urgent(options):
    server = Stepper(**options)
    others = [server.add(prompt(520, 100), priority=each) for each in (1, 2, 0)]
    server.step(10)
    assert server.steps_to_first_token(prompt(500, 50), priority=-1) <= 4
    assert [server.running(each) for each in others] == [1, 0, 1]


def test_an_urgent_prompt_does_not_wait_for_a_less_urgent_prefill():
    server = Stepper()
    server.add(prompt(20_000, 1))
    server.step()
    assert server.steps_to_first_token(prompt(60 * 256, 1), priority=-1) <= 2 + 60


@pytest.mark.parametrize(
    "options", [{"batch_size": 2}, {"pool_tokens": 1024}, {"step_tokens": 16}], ids=str
)
def test_nobody_starves_behind_an_endless_stream_of_urgent_requests(options):
    server = Stepper(**options)
    server.add(prompt(100, 10), priority=MOST_URGENT)
    patient = [server.add(prompt(900, 40), priority=LEAST_URGENT) for _ in range(2)]
    while not patient[1].finish:
        while server.stats.queued < 6:
            server.add(prompt(100, 10), priority=MOST_URGENT)
        server.step()
        assert server.steps < 2 * (AGING_STEPS + 200)
        assert not patient[0].output or server.steps > AGING_STEPS
    assert server.finished.index(patient[0]) < server.finished.index(patient[1])


def test_a_backlog_of_old_requests_takes_only_one_slot_from_the_urgent_ones():
    server = Stepper(batch_size=4)
    old = [server.add(prompt(5, 9000), priority=1) for _ in range(20)]
    for _ in range(4):
        server.add(prompt(5, 9000))
    server.step(3 * AGING_STEPS)
    assert sum(map(server.running, old)) == 1


def with_slow_grammars(server, requests, sequences_each):
    """Their second masks are not ready until the test says so."""
    for _ in range(requests):
        server.add(prompt(5, 3, grammar=GRAMMAR, n=sequences_each))
    server.steps_until(lambda: server.steps and not server.scheduler.in_flight)
    assert server.stats.running == 16
    return server.scheduler.running[:]


@pytest.mark.parametrize(("requests", "sequences_each"), [(1, 64), (16, 1), (64, 1)])
@pytest.mark.parametrize("params", [{}, {"grammar": GRAMMAR}], ids=["plain", "with a grammar"])
def test_sequences_that_wait_for_masks_keep_nobody_out(requests, sequences_each, params):
    server = Stepper()
    with_slow_grammars(server, requests, sequences_each)
    assert server.steps_to_first_token(prompt(60, 1, **params)) <= 5


def test_sequences_that_wait_for_masks_give_way_while_others_keep_the_steps_going():
    server = Stepper()
    stream = server.add(prompt(5, 1000))
    for _ in range(15):
        server.add(prompt(5, 3, grammar=GRAMMAR))
    server.step(5)
    assert server.steps_to_first_token(prompt(60, 1)) <= 5
    assert len(stream.output) == server.steps


def test_a_stream_takes_the_blocks_of_an_older_sequence_that_waits_for_a_mask():
    server = Stepper(pool_tokens=1024)
    server.add(prompt(800, 3, grammar=GRAMMAR))
    stream = server.add(prompt(5, 900))
    assert server.steps_until(lambda: stream.finish) <= 902


def test_a_prompt_that_waits_for_its_first_mask_keeps_nobody_out():
    server = Stepper(batch_size=1)
    server.add(prompt(5000, 3, grammar=GRAMMAR))
    server.step()
    server.scheduler.running[0].masks_ready = 0
    assert server.steps_to_first_token(prompt(60, 1)) <= 5


def test_sequences_with_slow_grammars_do_not_preempt_each_other_at_every_token():
    server = Stepper(batch_size=4)
    for _ in range(8):
        server.add(prompt(5, 50, grammar=GRAMMAR))
    sequences = set()
    while len(server.finished) < 8:
        while server.scheduler.plan() or server.scheduler.in_flight:
            sequences.update(server.scheduler.running)
            server.step()
        for each in sequences:
            each.masks_ready = len(each.output) + 1
    assert server.stats.preemptions <= 8


def test_a_sequence_that_was_preempted_while_it_waited_for_a_mask_resumes_once_it_has_it():
    server = Stepper()
    stalled = with_slow_grammars(server, requests=16, sequences_each=1)
    server.steps_to_first_token(prompt(60, 1))
    assert (server.stats.preempted, server.scheduler.plan()) == (1, None)
    for each in stalled:
        each.masks_ready = sys.maxsize
    assert server.finish() == 2
