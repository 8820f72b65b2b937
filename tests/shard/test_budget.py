"""The arithmetic that warmup and `plan` share."""

import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plimsoll_proto.cache_groups import pool_tokens
from plimsoll_proto.errors import StartError
from plimsoll_proto.host import MemoryLimit
from plimsoll_proto.sizes import GIB, KIB, MIB
from plimsoll_shard.config import Demand
from plimsoll_shard.memory.budget import Budget
from plimsoll_shard.spec.cache import PageLayout
from tests.support.capacities import full, state, window


def make_budget(groups, limit, ranks=(0,), is_granted=True, **limits):
    """Pages of 1 MiB, beside 1 GiB of weights."""
    demand = replace(Demand(512, 255, 131_072, 256), **limits)
    layouts = dict.fromkeys(ranks, PageLayout(MIB, tuple(groups), ()))
    limit = MemoryLimit(limit, "--memory-limit", is_granted)
    return Budget(limit, demand, {"weights": GIB}, layouts)


def choose(budget):
    context = budget.choose_context()
    pages = budget.choose_pages(context)
    budget.require_shortest_context(pages)
    return budget.capacity(pages, context)


@pytest.mark.parametrize(("context", "pool"), [(1024, 2 * GIB), (131_072, 4 * GIB)])
def test_memory_that_is_merely_free_gives_2_gib_or_one_context(context, pool):
    budget = make_budget([full(1)], 64 * GIB, is_granted=False, longest_context=context)
    assert choose(budget).pages * MIB == pool


def test_windows_give_a_longer_context_in_the_same_memory():
    without = choose(make_budget([full(6)], 3 * GIB)).max_total_tokens
    with_windows = choose(make_budget([full(1), window(1024, 5)], 3 * GIB)).max_total_tokens
    assert 10_000 < without < 11_000
    assert with_windows > 5 * without
    assert choose(make_budget([window(1024, 6)], 3 * GIB)).max_total_tokens == 131_072


@pytest.mark.parametrize("groups", [[full(1)], [window(1024)], [full(1), window(1024, 5)]])
def test_a_cap_on_the_pool_counts_tokens_in_every_layer(groups):
    capacity = choose(make_budget(groups, 64 * GIB, max_pool_tokens=8192, longest_context=4096))
    assert pool_tokens(capacity) == 8192
    assert capacity.pages == 256 * sum(group.pages_per_block for group in groups)


def test_a_cap_leaves_room_for_one_sequence():
    limits = {"max_pool_tokens": 256, "longest_context": 256}
    budget = make_budget([full(1), state(24)], 64 * GIB, **limits)
    assert choose(budget).pages == budget.pages_for(256) > 256 // 32


@pytest.mark.parametrize(("ranks", "history"), [((0,), 1), ((1,), 0), ((0, 1), 1), ((2, 3), 0)])
def test_tables_and_history_are_counted_for_the_context_that_is_given(ranks, history):
    capacity = choose(make_budget([full(3)], 2 * GIB, ranks))
    context = capacity.max_total_tokens
    assert context < 131_072 / 10
    (scratch,) = (term.bytes for term in capacity.memory if term.name == "scratch")
    assert scratch == 256 * 4 * (history * context + len(ranks) * 3 * context // 32)


@pytest.mark.parametrize("pages_per_block", [1, 3])
def test_a_context_that_memory_sets_is_the_whole_pool(pages_per_block):
    """The limits are 8 KiB apart, and a block's tables and history take 33 KiB or more."""
    for limit in range(2 * GIB, 2 * GIB + (pages_per_block + 1) * MIB, 8 * KIB):
        capacity = choose(make_budget([full(pages_per_block)], limit))
        assert pool_tokens(capacity) == capacity.max_total_tokens < 131_072


def is_a_page_short_of_a_longer_context(budget, capacity, unused):
    """One more page would fit, but not with the tables and history of the block that it adds."""
    context = capacity.max_total_tokens
    longer = budget.context_bytes(context + 32) - budget.context_bytes(context)
    is_shortened = context < budget.demand.longest_context
    is_one_short = capacity.pages + 1 >= budget.pages_for(context + 32)
    return is_shortened and is_one_short and MIB <= unused < MIB + longer


GROUPS = st.lists(
    st.builds(full, st.integers(1, 6))
    | st.builds(window, st.integers(1, 5000), st.integers(1, 6))
    | st.builds(state, st.integers(1, 30)),
    min_size=1,
    max_size=3,
)


@given(GROUPS, st.integers(GIB // 2, 5 * GIB), st.integers(2, 40_000), st.integers(0, 100_000))
def test_the_choice_is_the_most_that_fits_and_otherwise_the_remedies_work(
    groups, limit, shortest, more
):
    limits = {"shortest_context": shortest, "longest_context": shortest + more}
    budget = make_budget(groups, limit, **limits)
    try:
        capacity = choose(budget)
    except StartError as error:
        failure = str(error)
    else:
        context = capacity.max_total_tokens
        unused = limit - sum(term.bytes for term in capacity.memory)
        assert 0 <= unused < MIB or is_a_page_short_of_a_longer_context(budget, capacity, unused)
        assert shortest <= context <= budget.longest_context_in(capacity.pages)
        assert context == shortest + more or not budget.fits(min(context + 32, shortest + more))
        return
    enough = int(re.search(r"--memory-limit (\d+)MiB", failure)[1]) * MIB
    assert choose(make_budget(groups, enough, **limits)).max_total_tokens >= shortest
    if found := re.search(r"--max-total-tokens (\d+)", failure):
        shorter = int(found[1])
        limits = {"shortest_context": shorter, "longest_context": shorter}
        assert choose(make_budget(groups, limit, **limits)).max_total_tokens == shorter


def test_remedies_allow_for_pages_that_a_retry_gave_up():
    limits = {"shortest_context": 16_000, "longest_context": 16_000}
    budget = make_budget([full(1)], 2 * GIB, **limits)
    lost = budget.choose_pages(16_000) - 400
    with pytest.raises(StartError) as failure:
        budget.require_shortest_context(pages=400)
    enough, shorter = map(
        int, re.findall(r"--m\w+-(?:limit|total-tokens) (\d+)", str(failure.value))
    )
    assert make_budget([full(1)], enough * MIB, **limits).choose_pages(16_000) - lost >= 500
    assert 0 < shorter <= 400 * 32
