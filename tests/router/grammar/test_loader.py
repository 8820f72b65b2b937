"""Placing grammars in workers, with no real processes."""

from unittest.mock import Mock

import pytest

from plimsoll_proto.sizes import KIB, MIB
from plimsoll_router.grammar.loader import Loader
from plimsoll_router.grammar.pool import WorkerPool
from plimsoll_router.grammar.state import Entry, Matcher, Request
from plimsoll_router.messages import Grammar


def test_a_callers_grammars_take_turns_with_anothers_backlog():
    waiting = []
    for caller in "aaaaabbc":
        request = Request(0, {}, caller)
        request.pass_backlogs(waiting)
        waiting.append(request)
    assert "".join(each.caller for each in sorted(waiting, key=lambda r: r.queued_at)) == "abcabaaa"


def load(loader, level, shared_bytes):
    """Whether a worker took a new grammar, which a request then keeps in use."""
    entry, request = Entry(Grammar(b"", "field", "regex", b"a")), Request(0, {}, "")
    entry.level, entry.shared_bytes = level, shared_bytes
    entry.matchers[Matcher(request, entry, (), Mock(), None, is_lease=False)] = None
    loader.load(entry, request)
    return entry.worker is not None


@pytest.mark.parametrize(("level", "shared_bytes"), [(0, 3 * MIB), (1, None)])
def test_a_long_queue_does_not_search_full_workers_for_each_request(level, shared_bytes):
    """The search runs on the router's loop, every time that a sequence with a grammar ends."""
    pool = WorkerPool(Mock(fork=lambda *_: Mock(pending_results=0)), Mock(), Mock(), Mock())
    loader = Loader(pool, Mock())
    while load(loader, 0, 3 * MIB):
        pass
    pool.shared_workers = Mock(wraps=pool.shared_workers)
    pool._make_room = Mock(wraps=pool._make_room)
    loader.begin_pass()
    assert not any(load(loader, level, shared_bytes) for _ in range(100))
    assert pool.shared_workers.call_count <= 1
    assert pool._make_room.call_count == 1
    assert load(loader, 0, 100 * KIB)
