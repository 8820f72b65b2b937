"""A caller's share does not grow with its number of requests. Everything is counted in steps."""

import random
from collections import Counter

import pytest

from plimsoll_router.engine.scheduling import admission, batch
from plimsoll_router.engine.scheduling.admission import PATIENCE_STEPS
from plimsoll_router.engine.scheduling.batch import AGING_STEPS
from plimsoll_router.messages import Wait
from tests.support.stepper import Stepper, prompt

MOST_URGENT = -(2**63)


def flood(server, count, *arguments, caller="flood", priority=0, **params):
    options = {"caller": caller, "priority": priority}
    return [server.add(prompt(*arguments, **params), **options) for _ in range(count)]


def running(server):
    return Counter(each.request.caller.name for each in server.scheduler.running)


# The server's options, and the length and the token limit of each of 500 requests.
FLOODS = {
    "every slot": ({}, 5, 1000),
    "every block": ({"pool_tokens": 4096}, 480, 1000),
    "every token": ({"step_tokens": 256, "batch_size": 256}, 1, 1000),
    "outputs of one token": ({}, 20, 1),
    "prompts of a step": ({}, 500, 1),
    "long prompts": ({}, 3000, 1),
    "two at a time": ({"pool_tokens": 4096}, 1800, 200),
}


@pytest.mark.parametrize("priority", [MOST_URGENT, 0, 1])
@pytest.mark.parametrize("length", [60, 180])
@pytest.mark.parametrize("kind", FLOODS)
def test_a_single_stream_has_its_first_token_within_5_steps_beside_500_requests(
    kind, length, priority
):
    options, *shape = FLOODS[kind]
    server = Stepper(**options)
    flood(server, 500, *shape, priority=priority)
    for pause in 9, 1, 2:
        server.step(pause)
        chat = server.add(prompt(length, 8), caller="stream")
        assert server.steps_until(lambda chat=chat: chat.output) <= 5
        assert server.steps_until(lambda chat=chat: chat.finish) == 7


def test_a_single_stream_does_not_wait_for_the_prefills_of_many_other_callers():
    server = Stepper(batch_size=64)
    for caller in range(30):
        flood(server, 10, 3000, 1, caller=str(caller))
    server.step(40)
    for _ in range(10):
        assert server.steps_to_first_token(prompt(60, 1), caller="stream") <= 5


def test_callers_share_the_slots_equally_and_an_idle_share_goes_to_the_others():
    server = Stepper(batch_size=12)
    flood(server, 500, 5, 1000, caller="a")
    server.step(5)
    assert running(server) == {"a": 12}
    few = flood(server, 20, 5, 1000, caller="b")
    server.step(5)
    assert running(server) == {"a": 6, "b": 6}
    flood(server, 2, 5, 1000, caller="c")
    server.step(2 * PATIENCE_STEPS)
    assert running(server) == {"a": 5, "b": 5, "c": 2}
    assert server.stats.preemptions == 6 + 2
    for each in few:
        server.scheduler.abort(each.request.id)
    server.step(2)
    assert running(server) == {"a": 10, "c": 2}


def test_a_callers_own_requests_take_turns_within_its_share():
    server = Stepper(batch_size=12)
    flood(server, 100, 5, 1000, caller="b")
    requests = []
    for share in 6, 3, 2:
        requests.append(server.add(prompt(5, 1000, n=16), caller="a"))
        server.step(5)
        assert [server.running(each) for each in requests] == [share] * len(requests)
        assert running(server) == {"a": 6, "b": 6}


def test_callers_take_turns_at_a_single_slot():
    server = Stepper(batch_size=1)
    flood(server, 6, 5, 4, caller="a")
    flood(server, 3, 5, 4, caller="b")
    server.finish()
    assert "".join(each.request.caller for each in server.finished) == "abababaaa"


@pytest.mark.parametrize("lengths", [(3000, 3000), (100, 5000), (5000, 100)], ids=str)
def test_callers_get_equal_numbers_of_prefill_tokens(lengths):
    server = Stepper()
    flood(server, 3_000_000 // lengths[0] // 20, lengths[0], 1, caller="a")
    flood(server, 60_000 // lengths[1], lengths[1], 1, caller="b")
    server.step(200)
    tokens = Counter()
    for each in server.finished:
        tokens[each.request.caller] += len(each.prompt.tokens)
    assert abs(tokens["a"] - tokens["b"]) <= max(lengths) + 512
    assert tokens.total() > 0.9 * 200 * 512


def test_callers_share_the_decodes_when_not_all_fit_in_a_step():
    server = Stepper(step_tokens=64, batch_size=64)
    flood(server, 55, 1, 1000)
    server.step(5)
    streams = flood(server, 8, 1, 1000, caller="streams")
    server.step(5)
    server.add(prompt(10_000, 1), caller="flood")
    before = [len(each.output) for each in streams]
    server.step(50)
    assert [len(each.output) - 50 for each in streams] == before


def test_callers_share_the_pool_without_thrashing():
    server = Stepper(pool_tokens=8192, batch_size=256)
    flood(server, 200, 400, 100, caller="a")
    server.step(30)
    flood(server, 40, 400, 100, caller="b")
    server.step(30)
    assert running(server)["b"] >= running(server)["a"] - 1 > 5
    given_up = server.stats.preempted * 430
    server.finish()
    assert server.stats.recomputed_tokens - given_up < 0.05 * 240 * 500


def test_ever_more_urgent_requests_preempt_only_their_own_callers():
    server = Stepper(batch_size=8)
    streams = flood(server, 4, 5, 1000, caller="b")
    server.step(3)
    before = len(streams[0].output)
    for priority in range(0, -50, -1):
        server.add(prompt(5, 1000), caller="a", priority=priority)
        server.step()
    assert server.stats.preemptions == 50 - 4
    assert [len(each.output) for each in streams] == [before + 50] * 4


def test_a_positive_priority_yields_to_other_callers_and_takes_what_they_leave():
    server = Stepper(batch_size=8)
    flood(server, 50, 5, 1000, caller="batch", priority=1)
    server.step(3)
    for count, left in (6, 2), (2, 0):
        flood(server, count, 5, 1000, caller="chats")
        server.step(3)
        assert running(server)["batch"] == left


def test_callers_with_different_positive_priorities_share_equally():
    server = Stepper(batch_size=8)
    flood(server, 50, 5, 1000, caller="a", priority=1)
    flood(server, 50, 5, 1000, caller="b", priority=1000)
    server.step(5)
    assert running(server) == {"a": 4, "b": 4}


def test_a_low_priority_prompt_that_has_started_gets_few_tokens_but_finishes():
    server = Stepper()
    patient = server.add(prompt(4096, 1), caller="batch", priority=1)
    server.step()
    flood(server, 500, 500, 1)
    steps = server.steps_until(lambda: patient.finish)
    assert 4 * 8 < steps < 17 * 8


@pytest.mark.parametrize(
    ("options", "shape"),
    [({"batch_size": 2}, (5, 2000)), ({"pool_tokens": 4096}, (1500, 500))],
    ids=["slots", "blocks"],
)
def test_a_promoted_request_takes_its_own_callers_share_and_no_other(options, shape):
    server = Stepper(**options)
    patient = flood(server, 3, *shape, priority=1)
    flood(server, 200, *shape)
    server.steps_until(lambda: patient[0].output)
    for _ in range(3):
        chat = server.add(prompt(60, 20), caller="stream")
        assert server.steps_until(lambda chat=chat: chat.output) <= 5
        assert server.steps_until(lambda chat=chat: chat.finish) == 19


def test_one_callers_backlog_does_not_delay_the_aging_of_anothers_request():
    server = Stepper(batch_size=4)
    flood(server, 40, 5, 100, caller="backlog", priority=1)
    patient = server.add(prompt(5, 1), caller="patient", priority=1)
    flood(server, 100, 5, 1000)
    assert AGING_STEPS <= server.steps_until(lambda: patient.finish) <= AGING_STEPS + 10


def test_the_prefix_cache_is_never_shared_between_callers():
    server, same = Stepper(), prompt(200, 1)
    hits = []
    for caller, priority in ("a", 0), ("b", 0), ("a", 1), ("b", 0):
        sequence = server.add(same, caller=caller, priority=priority)
        server.finish()
        hits.append(sequence.cached_tokens)
    assert hits == [0, 0, 192, 192]


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 3000), marks=pytest.mark.soak)], ids=str
)
def test_nobody_starves_beside_endless_traffic(seeds, monkeypatch):
    monkeypatch.setattr(admission, "PATIENCE_STEPS", 8)
    monkeypatch.setattr(batch, "AGING_STEPS", 16)
    assert [seed for seed in seeds if starves(seed)] == []


def starves(seed):
    """Every caller keeps short requests coming, and one of them also wants most of the pool."""
    pick = random.Random(seed)
    server = Stepper(pool_tokens=1024, step_tokens=pick.choice([16, 512]), batch_size=4)
    callers = "abc"[: pick.randint(1, 3)]
    shapes = {
        each: (pick.randint(1, 6), pick.choice([MOST_URGENT, 0, 0, 1]), pick.choice([1, 10, 40]))
        for each in callers
    }
    live, patient = {each: [] for each in callers}, None
    while not (patient and patient.finish) and server.steps < 4000:
        for caller, (clients, priority, limit) in shapes.items():
            live[caller] = [each for each in live[caller] if each.finish is None]
            missing = clients - len(live[caller])
            live[caller] += flood(server, missing, 60, limit, caller=caller, priority=priority)
        if server.steps == 20:
            patient = server.add(prompt(980, 30), caller="a", priority=pick.choice([0, 0, 1]))
        server.step()
    return not patient.finish


def test_a_crowd_of_new_callers_does_not_stop_an_older_prefill():
    server = Stepper()
    long = server.add(prompt(10_000, 1), caller="old")
    while not long.finish:
        server.add(prompt(512, 1), caller=str(server.steps))
        server.step()
        assert server.steps < 300


@pytest.mark.parametrize(
    ("options", "length", "reason"),
    [
        ({"batch_size": 2}, 5, Wait.SLOT),
        ({"pool_tokens": 1024}, 400, Wait.BLOCKS),
        ({}, 5000, Wait.PREFILL),
    ],
)
def test_the_scheduler_says_what_the_queue_waits_for(options, length, reason):
    server = Stepper(**options)
    flood(server, 10, length, 100)
    server.step(10)
    assert server.scheduler.bottleneck is reason
