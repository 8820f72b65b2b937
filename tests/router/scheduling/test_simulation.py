import pytest
from plimsoll_router.engine.scheduling.cache.full_attention import FullAttentionCache as Cache

from plimsoll_router.engine.scheduling.cache.block_pool import BlockPool
from plimsoll_router.engine.scheduling.step import Step
from tests.support.simulator import simulate

HARD_CASES = (
    "aborts",
    "stops",
    "mixed_params",
    "promotions",
    "discarded_samples",
    "masks_for_the_preempted",
    "preempted_by_pauses",
    "swap_ins",
    "preempted_for_blocks",
    "preempted_to_admit",
    "preempted_while_stalled",
    "cached_tokens",
    "salted_cache_hits",
    "recomputed_tokens",
    "accepted_tokens",
    "drafts_rejected",
    "drafts_side_by_side",
    "drafts_of_the_preempted",
    "end_token_inside_a_draft",
)


def seed_ranges(total, size, marks=()):
    """Separate cases, so that pytest-xdist's workers can share them."""
    return [
        pytest.param(range(first, first + size), id=f"{first}-{first + size - 1}", marks=marks)
        for first in range(0, total, size)
    ]


@pytest.mark.parametrize(
    "seeds", seed_ranges(3_000, 1_000) + seed_ranges(100_000, 5_000, pytest.mark.soak)
)
def test_every_schedule_accounts_for_every_block_and_gives_each_sequence_its_own_tokens(seeds):
    seen = simulate(seeds)
    assert {case: seen[case] for case in HARD_CASES if seen[case] < 7} == {}


def test_no_draft_takes_the_blocks_of_a_sequence_that_its_step_has_preempted():
    """The preempted sequence waits for a mask, so the queue looks empty."""
    seen = simulate([63209])
    assert min(seen["preempted_while_stalled"], seen["preempted_for_blocks"]) > 0


def _digest_without_parent(self, sequence, index):
    start = index * self.block_tokens
    return sequence.tokens(start, start + self.block_tokens).tobytes()


def _digest_without_salt(self, sequence, index):
    return sequence.tokens(0, (index + 1) * self.block_tokens).tobytes()


def _release_all_but_one(self, blocks, release=BlockPool.release):
    release(self, blocks[:-1])


def _swap_out_without_copying(self, sequence, step, swap_out=Cache.swap_out):
    swap_out(self, sequence, Step(0))


def _cache_a_token_that_was_not_computed(self, sequence, release=Cache.release_device):
    if sequence.confirmed <= len(sequence.blocks) * self.block_tokens and sequence.output:
        sequence.computed = sequence.confirmed
    release(self, sequence)


def _do_nothing(*_):
    pass


@pytest.mark.parametrize(
    ("owner", "name", "fault", "check"),
    [
        (Cache, "_digest", _digest_without_parent, "a cached block is wrong"),
        (Cache, "_digest", _digest_without_salt, "attends to a wrong context"),
        (BlockPool, "release", _release_all_but_one, "does not match the block tables"),
        (Cache, "swap_out", _swap_out_without_copying, "attends to a wrong context"),
        (Cache, "trim", _do_nothing, "a rejected draft keeps its blocks"),
        (Cache, "rewind", _do_nothing, "it never ends|deadlock|wrong context"),
        (Cache, "release_device", _cache_a_token_that_was_not_computed, "a cached block is wrong"),
    ],
)
def test_a_planted_fault_fails_the_check_that_is_meant_for_it(
    monkeypatch, owner, name, fault, check
):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError, match=check):
        simulate(range(300))
