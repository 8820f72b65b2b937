import pytest
from plimsoll_router.engine.scheduling.blocks import Blocks
from plimsoll_router.engine.scheduling.ledger import Ledger

from tests.support.simulator import simulate

HARD_CASES = (
    "hang_ups",
    "parked_by_stalls",
    "swap_ins",
    "parked_for_room",
    "cached_tokens",
    "salted_cache_hits",
    "recomputed_tokens",
    "accepted_tokens",
    "drafts_rejected",
    "drafts_side_by_side",
    "drafts_of_the_parked",
    "end_token_inside_a_draft",
    "stop_string_inside_a_draft",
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
def test_every_schedule_keeps_the_books_and_gives_each_sequence_its_own_tokens(seeds):
    seen = simulate(seeds)
    assert {case: seen[case] for case in HARD_CASES if seen[case] < 7} == {}


def _digest_without_parent(self, sequence, index):
    start = index * self.block_tokens
    return sequence.tokens(start, start + self.block_tokens).tobytes()


def _digest_without_salt(self, sequence, index):
    return sequence.tokens(0, (index + 1) * self.block_tokens).tobytes()


def _release_all_but_one(self, blocks, release=Ledger.release):
    release(self, blocks[:-1])


def _swap_out_without_copying(self, sequence, plan, swap_out=Blocks.swap_out):
    swap_out(self, sequence, type(plan)())


def _cache_a_token_that_was_not_computed(self, sequence, release=Blocks.release_device):
    if sequence.confirmed <= len(sequence.blocks) * self.block_tokens and sequence.output:
        sequence.computed = sequence.confirmed
    release(self, sequence)


def _never_trim(self, sequence):
    pass


@pytest.mark.parametrize(
    ("owner", "name", "fault", "check"),
    [
        (Blocks, "_digest", _digest_without_parent, "a cached block is wrong"),
        (Blocks, "_digest", _digest_without_salt, "attends to a wrong context"),
        (Ledger, "release", _release_all_but_one, "does not match the block tables"),
        (Blocks, "swap_out", _swap_out_without_copying, "attends to a wrong context"),
        (Blocks, "trim", _never_trim, "a rejected draft keeps its blocks"),
        (Blocks, "release_device", _cache_a_token_that_was_not_computed, "a cached block is wrong"),
    ],
)
def test_a_planted_fault_fails_the_check_that_is_meant_for_it(
    monkeypatch, owner, name, fault, check
):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError, match=check):
        simulate(range(300))
