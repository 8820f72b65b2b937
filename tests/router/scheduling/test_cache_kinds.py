"""What windows and states gain in one pool, and which prefixes they can reuse."""

import gc
import random
import tracemalloc
from array import array
from statistics import mean

import pytest

from plimsoll_proto import MAX_HISTORY_TOKENS, MAX_TABLE_WRITES, TABLE_WRITE_BYTES
from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.cache_groups import most_table_writes, pages_for_sequence, sequences_that_fit
from plimsoll_proto.sizes import GIB, MIB
from plimsoll_router.memory import ROUTER_BYTES_PER_PAGE
from plimsoll_shard.spec.cache import kv_cache, lay_out_pages
from tests.support.capacities import full, pool_of, state, window
from tests.support.real_caches import REAL_MODELS, caches_by_rank
from tests.support.simulated_time import noise
from tests.support.stepper import Stepper, busy_server, prompt

MIXES = {
    "window": [window(128)],
    "full and window": [full(), window(128, 5)],
    "two windows": [window(100, 2), window(256)],
    "state": [state(4)],
    "full and state": [full(), state(24)],
    "all three": [full(), window(128, 2), state(8)],
}
with_each_mix = pytest.mark.parametrize("groups", MIXES.values(), ids=MIXES)


def pool_of_bytes(size, by_rank, context):
    layout = lay_out_pages(by_rank)[0]
    return pool_of(size // layout.page_bytes, context, layout.groups)


def serve(server, tokens, max_new_tokens=1, **params):
    sequence = server.add(prompt(0, max_new_tokens, prefix=tokens, **params))
    server.steps_until(lambda: sequence.finish and not server.scheduler.in_flight)
    return sequence


def test_windows_let_the_same_pool_run_four_times_as_many_long_sequences():
    def running_at_once(window_tokens):
        caches = [*5 * [kv_cache(4, 128, 2, window_tokens)], kv_cache(4, 128, 2)]
        capacity = pool_of_bytes(384 * MIB, [caches], 4096)
        server = Stepper(capacity=capacity, batch_size=64)
        # Each output lasts until all of these could have been prefilled.
        first, *_ = sequences = [server.add(prompt(3584, 512)) for _ in range(64)]
        server.steps_until(lambda: first.finish)
        count = sum(len(each.output) > 0 for each in sequences)
        server.finish()
        assert server.stats.preemptions == 0
        assert abs(count - sequences_that_fit(capacity, 4096, 512)) <= 2
        return count

    with_windows, without = running_at_once(128), running_at_once(0)
    print(f"{with_windows} sequences with windows, {without} without")
    assert without == 8
    assert with_windows >= 4 * without


@with_each_mix
@pytest.mark.parametrize("step_tokens", [17, 512])
def test_the_longest_sequences_finish_in_the_smallest_pool(groups, step_tokens):
    capacity = pool_of(pages_for_sequence(groups, 32, 1500, step_tokens), 1500, groups)
    server = Stepper(capacity=capacity, step_tokens=step_tokens)
    sequences = [server.add(prompt(length, 1500 - length)) for length in (1499, 1200, 1400)]
    server.finish()
    assert [len(each.output) for each in sequences] == [1, 300, 100]
    assert server.stats.used_pages == 0


def test_a_prompt_starts_as_soon_as_the_one_before_has_freed_its_second_state():
    server = Stepper(capacity=pool_of(3, 4096, [state()]))
    _, second = (server.add(prompt(100, 1000)) for _ in range(2))
    assert server.steps_until(lambda: second.output) == 4


def test_a_long_prompt_is_charged_only_for_its_window_and_one_step():
    server = Stepper(capacity=pool_of(5 * 5 + 16 + 8, 20_000, [window(128)]))
    sequences = [server.add(prompt(10_000, 500)) for _ in range(5)]
    server.steps_until(lambda: sequences[-1].output)
    assert (server.stats.running, server.stats.preemptions) == (5, 0)
    assert server.stats.used_pages <= 5 * 5


@with_each_mix
@pytest.mark.parametrize("repeats_output", [True, False], ids=["with output", "without output"])
def test_each_turn_of_a_chat_reuses_the_one_before(groups, repeats_output):
    """Some chat templates leave the reasoning out of earlier turns, so only the prompt repeats."""
    server, chat, common = busy_server(groups), [], 0
    for turn in range(3):
        chat += noise(500, turn)
        sequence = serve(server, chat, 300)
        assert sequence.cached_tokens == common // 32 * 32
        serve(server, noise(2000, 10 + turn))
        chat += sequence.output if repeats_output else []
        common = len(chat) - 1


@with_each_mix
def test_a_system_prompt_is_reused_once_two_requests_have_shown_where_it_ends(groups):
    server, system = busy_server(groups), noise(1000, 0)
    sequences = [serve(server, system + noise(1500, seed), 40) for seed in range(1, 7)]
    assert [each.cached_tokens for each in sequences[2:]] == 4 * [992]


@with_each_mix
@pytest.mark.parametrize("length", [100, 1000])
@pytest.mark.parametrize("is_one_request", [False, True])
def test_prompts_that_arrive_together_compute_their_common_prefix_once(
    groups, length, is_one_request
):
    server, system = busy_server(groups), noise(length, 0)
    # A shorter common prefix with earlier traffic lets all of them start before any computes it.
    serve(server, system[:40] + noise(50, 1))
    prompts = [prompt(50, 3, prefix=system) for _ in range(16)]
    for each in [prompts] if is_one_request else zip(prompts):
        server.add(*each)
    server.finish()
    cached = sorted(each.cached_tokens for each in server.results.sequences[-16:])
    assert cached[1:] == 15 * [length // 32 * 32]


def test_waiting_prompts_cost_a_prefill_only_a_few_steps():
    server, tokens = Stepper(capacity=pool_of(4096, 4096, [state()]), batch_size=1), noise(500, 0)
    first = server.add(prompt(0, 1, prefix=tokens))
    for blocks in range(1, 9):
        server.add(prompt(50, 1, prefix=tokens[: 32 * blocks]))
    assert server.steps_until(lambda: first.finish) == 5


@with_each_mix
@pytest.mark.parametrize("length", [100, 3000])
def test_the_choices_of_a_request_compute_its_prompt_once(groups, length):
    server = Stepper(capacity=pool_of(4096, 4096, groups))
    server.add(prompt(length, 5, n=4))
    server.finish()
    assert server.cached_tokens == 3 * (length // 32 * 32)


@pytest.mark.parametrize("groups", [[window(128)], [full(), window(128, 20)]], ids=["alone", "mix"])
def test_the_blocks_that_a_window_has_passed_evict_nothing_useful(groups):
    capacity = pool_of(2 * pages_for_sequence(groups, 32, 8192, 512), 8192, groups)
    server, chat = Stepper(capacity=capacity), noise(1000, 0)
    serve(server, chat)
    serve(server, noise(8000, 1))  # several pools of window blocks
    assert serve(server, [*chat, 5]).cached_tokens == 992


def test_the_snapshots_of_a_long_output_evict_nothing_useful():
    server, chat = Stepper(capacity=pool_of(6, 4096, [state()])), noise(100, 0)
    serve(server, chat)
    serve(server, noise(100, 1), 1000)
    assert serve(server, [*chat, 5]).cached_tokens == 96


def test_the_snapshot_before_a_stop_string_outlasts_the_surplus_tokens():
    server, tokens = busy_server([full(), state(24)]), noise(100, 0)
    sequence = server.add(prompt(0, 500, prefix=tokens, has_stop_strings=True))
    server.steps_until(lambda: len(sequence.output) == 95)  # 3 tokens into a block
    server.scheduler.abort(sequence.id)
    assert serve(server, [*tokens, *sequence.output[:90], *noise(9, 1)]).cached_tokens == 160


@pytest.mark.parametrize("model", REAL_MODELS)
def test_mixed_traffic_fills_a_pool_whose_kinds_differ_in_size(model):
    capacity = pool_of_bytes(12 * GIB, caches_by_rank(model, 1), 8192)
    server, pick = Stepper(capacity=capacity, step_tokens=2048, batch_size=256), random.Random(0)
    lengths = [(pick.choice([50, 200, 200, 1000, 6000]), pick.randint(1, 300)) for _ in range(200)]
    for length, output in lengths:
        server.add(prompt(length, output))
    server.step(100)
    used = []
    while server.stats.queued > 20:
        server.step()
        used.append(server.stats.used_pages / capacity.pages)
    server.finish()
    recomputed = server.stats.recomputed_tokens / sum(map(sum, lengths))
    print(f"{mean(used):.1%} in use over {len(used)} steps, {recomputed:.1%} recomputed")
    assert len(used) > 50
    assert mean(used) > 0.85
    assert recomputed < 0.02


def plans_until_idle(server):
    plans = {}
    while len(server.finished) < len(server.results.sequences):
        server.step()
        plans |= {step.plan.number: step.plan for step in server.scheduler.in_flight}
    return plans.values()


def test_cached_prefixes_in_blocks_of_many_pages_are_spread_over_several_plans():
    groups = [full(7), window(1024, 40), state(74)]
    server = Stepper(capacity=pool_of(50_000, 8192, groups), batch_size=64)
    serve(server, noise(8000, 0))
    server.add(prompt(1, 40, prefix=noise(8000, 0), n=64))
    most = max(len(plan.table_writes) // TABLE_WRITE_BYTES for plan in plans_until_idle(server))
    assert server.cached_tokens >= 63 * 7968
    assert MAX_TABLE_WRITES < most <= most_table_writes(groups, 32, 8192, 512, 64)


def test_a_batch_whose_large_states_all_move_at_once_is_within_the_largest_plan():
    groups = [full(), state(2000)]
    server = Stepper(capacity=pool_of(40_000, 4096, groups), batch_size=8)
    for _ in range(8):
        server.add(prompt(20, 70))
    plans = [server.scheduler.plan().plan, *plans_until_idle(server)]
    writes = [len(plan.table_writes) // TABLE_WRITE_BYTES for plan in plans]
    assert 8 * 2 * 2000 < max(writes) <= most_table_writes(groups, 32, 4096, 512, 8)
    # The start, and two steps for each of the two snapshots.
    assert sum(map(bool, writes)) == 5


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize(
    ("groups", "prefix_tokens", "penalty"),
    [([full()], 16_384, 0), ([full()], 8300, 0.5), ([full(3), window(1024, 16)], 2048, 0)],
    ids=["table writes", "token history", "blocks of many pages"],
)
def test_short_prompts_with_a_long_cached_prefix_do_not_starve_a_long_prompt(
    groups, prefix_tokens, penalty, is_running
):
    server = Stepper(capacity=pool_of(100_000, 32_768, groups), step_tokens=2048, batch_size=256)
    prefix, sampling = noise(prefix_tokens, 0), pb.Sampling(presence_penalty=penalty)
    for _ in range(2):
        server.add(prompt(20, 1, prefix))
        server.finish()
    long = server.add(prompt(10 * 2048, 1, sampling=sampling))
    server.step(is_running)
    for _ in range(24):  # it needs 10 steps alone, and 20 with half of each
        while server.stats.queued < 40:
            server.add(prompt(20, 1, prefix, sampling=sampling))
        server.step()
    assert long.finish is not None
    assert len(server.finished) > 30, "the short prompts get their share too"


@pytest.mark.parametrize("penalty", [0, 0.5])
def test_token_histories_go_only_with_penalties_and_are_spread_over_several_plans(penalty):
    server, tokens = Stepper(batch_size=64), noise(10_000, 0)
    serve(server, tokens)
    server.add(prompt(0, 9, prefix=tokens, n=64, sampling=pb.Sampling(presence_penalty=penalty)))
    histories = [
        [array("i", start.token_history).tolist() for start in plan.slot_starts]
        for plan in plans_until_idle(server)
    ]
    assert all(each == (tokens if penalty else []) for plan in histories for each in plan)
    most = max(sum(map(len, plan)) for plan in histories)
    assert (MAX_HISTORY_TOKENS <= most < MAX_HISTORY_TOKENS + len(tokens)) == bool(penalty)


@pytest.mark.parametrize("groups", [[full()], [full(), window(4096)], [full(2), window(4096, 2)]])
def test_the_bookkeeping_of_a_pool_is_within_what_warmup_sets_aside(groups):
    pages = 1370  # Python's dicts have just grown at this size
    tracemalloc.start()
    try:
        server = Stepper(capacity=pool_of(pages, 4096, groups), step_tokens=4096)
        for _ in range(40):
            serve(server, array("i", [len(server.results.sequences)]) * 4000)
        scheduler = server.scheduler
        del server
        gc.collect()
        size, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    print(f"{size / pages:.0f} bytes a page")
    assert scheduler.stats().used_pages == 0
    assert 100 < size / pages <= ROUTER_BYTES_PER_PAGE
