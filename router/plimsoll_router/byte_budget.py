"""The router's share of memory, and what each thing that a client can cause is charged to it.

The share is set aside before the pool is sized. Importing this loads none of the router's
libraries, so that `plimsoll plan` can use the same figures.
"""

import gc
from typing import Self

from plimsoll_proto.host import trim_heap
from plimsoll_proto.sizes import KIB, MIB, format_size
from plimsoll_router.config import Caps
from plimsoll_router.errors import OverloadedError

LEDGER_BYTES_PER_BLOCK = 512
CONNECTION_BYTES = 8 * KIB
# A reply is written in pieces of about this size, and a connection buffers about one more.
WRITE_BYTES = 8 * KIB
CALL_BYTES = 24 * KIB + 3 * WRITE_BYTES
SEQUENCE_BYTES = 2 * KIB
# Kept back for connections, so that health checks and refusals get through a full router.
CONNECTION_RESERVE = 8 * MIB
# Bodies up to this size have a thread of their own, so that they never wait behind large ones.
SMALL_BODY_BYTES = 64 * KIB
# For compiled grammars and their state. The kernel holds the grammar process to this.
GRAMMAR_BYTES = 32 * MIB
# With traces on: for the 2,048 spans that may wait for the collector, and the 512 on their way.
TRACE_BYTES = 28 * MIB

# Parsing a body and tokenizing its text take up to this many times its size. One call of the
# tokenizer also takes this much for each token, and is never given much more than a context.
_PREPARATION_FACTOR = 32
_TOKENIZER_BYTES_PER_TOKEN = 512
_TOKENIZER_BYTES = 8 * MIB


def holding_bytes(caps: Caps, context: int) -> int:
    """For connections, bodies, prompts and replies: a full queue of calls of ordinary size."""
    bodies = 8 * caps.payload_limit
    calls = caps.max_concurrent_requests * (CONNECTION_BYTES + CALL_BYTES)
    tokens = min(max(caps.max_concurrent_requests * context * 5, 16 * MIB), 256 * MIB)
    return CONNECTION_RESERVE + max(bodies, calls) + tokens


def preparation_bytes(caps: Caps, context: int) -> int:
    """For the one large body, and the one small body, that are being worked on at any time."""
    bodies = (caps.payload_limit + SMALL_BODY_BYTES) * _PREPARATION_FACTOR
    return bodies + _TOKENIZER_BYTES + context * _TOKENIZER_BYTES_PER_TOKEN


def request_bytes(caps: Caps, context: int) -> int:
    grammars = 0 if caps.disable_grammar_support else GRAMMAR_BYTES
    return holding_bytes(caps, context) + preparation_bytes(caps, context) + grammars


class ByteBudget:
    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0
        self._most_used = 0

    def give_back(self, count: int) -> None:
        self._most_used = max(self._most_used, self.used)
        self.used -= count
        if self._most_used - self.used > self.size // 4:
            # What a wave of calls has freed may be in cycles, or in pieces of the wrong size for
            # the next wave.
            self._most_used = self.used
            gc.collect()
            trim_heap()

    @property
    def largest_call(self) -> int:
        """What an idle router can always admit."""
        return self.size - 2 * CONNECTION_RESERVE


class Charge:
    """One holder's part of the budget."""

    def __init__(self, budget: ByteBudget, may_use_reserve: bool = False) -> None:
        self.bytes = 0
        self._budget = budget
        self._kept_back = 0 if may_use_reserve else CONNECTION_RESERVE

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def add(self, count: int) -> None:
        budget = self._budget
        if budget.used + count > budget.size - self._kept_back:
            raise OverloadedError(
                f"Model is overloaded: the {format_size(budget.size)} for requests are in use"
            )
        budget.used += count
        self.bytes += count

    def release(self) -> None:
        held, self.bytes = self.bytes, 0
        self._budget.give_back(held)
