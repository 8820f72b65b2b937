import pytest

from plimsoll_router.scheduling.blocks import Blocks
from plimsoll_router.scheduling.ledger import Ledger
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


@pytest.mark.parametrize("count", [3_000, pytest.param(100_000, marks=pytest.mark.soak)])
def test_every_schedule_keeps_the_books_and_gives_each_sequence_its_own_tokens(count):
    seen = simulate(range(count))
    print(dict(seen))
    assert [case for case in HARD_CASES if seen[case] < 20] == []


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


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (Blocks, "_digest", _digest_without_parent),
        (Blocks, "_digest", _digest_without_salt),
        (Ledger, "release", _release_all_but_one),
        (Blocks, "swap_out", _swap_out_without_copying),
        (Blocks, "trim", lambda *_: None),
        (Blocks, "release_device", _cache_a_token_that_was_not_computed),
    ],
)
def test_the_simulator_notices_a_planted_fault(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises((AssertionError, AttributeError)):
        simulate(range(300))
