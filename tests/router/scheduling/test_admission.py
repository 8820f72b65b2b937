"""Who starts when blocks are short, and what that costs in recomputed tokens."""

import random

import pytest

from plimsoll_router.engine.scheduling.admission import PATIENCE_STEPS
from tests.support.capacities import pool_of
from tests.support.simulated_time import CPU, Run, noise
from tests.support.stepper import Stepper, prompt

NO_END_TOKEN = {"end_tokens": frozenset()}


@pytest.mark.parametrize("params", [{}, NO_END_TOKEN], ids=["may end", "ignores its end token"])
def test_chats_with_no_token_limit_run_together(params):
    server = Stepper(pool_tokens=12_288)
    chats = [server.add(prompt(50, 12_288 - 50, **params)) for _ in range(7)]
    server.step()
    assert all(chat.output for chat in chats)


def test_an_output_that_outlives_all_others_keeps_nobody_out():
    server = Stepper(pool_tokens=12_288)
    server.add(prompt(5, 12_283))
    server.step(4000)
    chats = [server.add(prompt(50, 12_288 - 50)) for _ in range(15)]
    server.step(4)
    assert all(chat.output for chat in chats)


def test_outputs_that_are_sure_to_fill_the_pool_are_not_all_started():
    server = Stepper(pool_tokens=2048)
    for _ in range(16):
        server.add(prompt(10, 400, **NO_END_TOKEN))
    server.finish()
    assert server.stats.recomputed_tokens < 0.02 * 16 * 410


def test_exact_limits_recompute_little_though_prompts_are_slowed_and_drafts_hurry():
    recomputed = total = 0
    for seed in range(12):
        pick, requests = random.Random(seed), []
        for index in range(60):
            tokens = noise(pick.choice([3, 3, 3, 120]), index)
            requests.append((tokens, (60 * tokens)[: pick.choice([1, pick.randint(1, 90)])]))
        pool = pool_of(pick.randint(210, 400), max_total_tokens=210, block_tokens=1)
        device, draft_tokens = (CPU, 8) if seed % 2 else (CPU._replace(step_tokens=24), 0)
        run = Run(device, pick.randint(4, 8), requests, draft_tokens, pool)
        recomputed += run.scheduler.stats().recomputed_tokens
        total += sum(len(tokens) + len(output) for tokens, output in requests)
    assert recomputed < 0.02 * total


def test_a_request_that_arrives_during_a_draft_preempts_nobody_however_closely_it_fits():
    for tokens in range(33, 200, 8):
        server = Stepper(pool_tokens=256, batch_size=2, caches_prefixes=False, draft_tokens=8)
        server.add(prompt(0, 150, prefix=4 * [1], **NO_END_TOKEN))
        server.steps_until(lambda s=server: any(step.drafts for step in s.scheduler.in_flight))
        server.add(prompt(tokens, 3))
        server.finish()
        assert server.stats.preemptions == 0


def blocked_head():
    """A prompt that cannot fit until a stream has ended, which is 1,000 steps away."""
    server = Stepper(pool_tokens=32_768, batch_size=256)
    stream = server.add(prompt(4000, 1000))
    server.steps_until(lambda: stream.output)
    return server, stream, server.add(prompt(30_000, 1))


def test_a_head_that_does_not_fit_leaves_little_of_the_pool_idle():
    server, _, head = blocked_head()
    for _ in range(400):
        server.add(prompt(500, 100))
    server.step(100)
    used = []
    for _ in range(500):
        server.step()
        used.append(server.stats.used_pages / server.pages)
    assert (head.has_started, server.stats.queued > 1) == (False, True)
    assert min(used) > 0.6


@pytest.mark.parametrize("prefix", [0, 4000], ids=["apart", "sharing a prefix"])
@pytest.mark.parametrize("output", [100, 20_000])
def test_a_head_that_others_overtake_starts_as_soon_as_those_before_it_have_ended(output, prefix):
    server, stream, head = blocked_head()
    while not head.has_started:
        if server.steps % 20 == 0:
            server.add(prompt(500, output, prefix=prefix * [1]))
        server.step()
        assert server.steps < 1020
    assert stream.finish
    assert sum(each.has_started for each in server.results.sequences) > 5


def test_a_head_gives_those_that_have_just_overtaken_it_time_to_finish():
    server, stream, head = blocked_head()
    server.steps_until(lambda: len(stream.output) == 990)
    quick, slow = server.add(prompt(3000, 100)), server.add(prompt(3000, 20_000))
    server.steps_until(lambda: quick.finish)
    assert (stream.finish is not None, server.stats.preemptions) == (True, 0)
    assert server.steps_until(lambda: head.has_started) < PATIENCE_STEPS
    assert (slow.finish, server.stats.preemptions) == (None, 1)


def test_a_request_starts_on_cached_blocks_that_the_sequence_it_preempts_replaces():
    server = Stepper(batch_size=1)
    server.add(prompt(0, 1, prefix=32 * [1]))
    server.finish()
    # Its last step fills a block just like the cached one, which it publishes when preempted.
    victim = server.add(prompt(0, 32, prefix=[1]))
    server.steps_until(lambda: len(victim.output) == 31)
    urgent = server.add(prompt(5, 1, prefix=32 * [1]), priority=-1)
    server.finish()
    assert (urgent.cached_tokens, server.stats.preemptions) == (32, 1)
