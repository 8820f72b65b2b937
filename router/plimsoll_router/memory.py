"""The memory that is set aside for requests before the pool is sized, and what it is for.

Importing this loads none of the router's libraries, so that `plimsoll plan` can use the figures.
"""

from plimsoll_proto.sizes import KIB, MIB
from plimsoll_router.config import Caps

LEDGER_BYTES_PER_BLOCK = 512
CONNECTION_BYTES = 8 * KIB
# A reply is written in pieces of about this size, and a connection buffers about one more.
WRITE_BYTES = 8 * KIB
REQUEST_BYTES = 24 * KIB + 3 * WRITE_BYTES
SEQUENCE_BYTES = 2 * KIB
# Kept back for connections, so that health checks and refusals get through a full router.
CONNECTION_RESERVE = 8 * MIB
# Bodies up to this size have a thread of their own, so that they never wait behind large ones.
SMALL_BODY_BYTES = 64 * KIB
# The kernel holds each grammar worker to a limit. One grammar may have this much: 128 tools in
# 243 KB take 34 MiB to compile.
GRAMMAR_LIMIT_BYTES = 48 * MIB
# The limits of the worker that tries new grammars and of the one that the small ones share, and
# the total for the workers that hold one grammar each.
GRAMMAR_TRIAL_BYTES, GRAMMAR_SHARED_BYTES, GRAMMAR_PRIVATE_BYTES = 3 * MIB, 21 * MIB, 64 * MIB
# What a worker takes beyond its limit: page tables, and copies of the pages that it writes to.
GRAMMAR_FORK_BYTES = 3 * MIB
GRAMMAR_WORKER_BYTES = (
    GRAMMAR_TRIAL_BYTES + GRAMMAR_SHARED_BYTES + 2 * GRAMMAR_FORK_BYTES + GRAMMAR_PRIVATE_BYTES
)
PREEMPTED_MASK_BYTES = 2 * MIB
GRAMMAR_BYTES = GRAMMAR_WORKER_BYTES + PREEMPTED_MASK_BYTES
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
    calls = caps.max_concurrent_requests * (CONNECTION_BYTES + REQUEST_BYTES)
    tokens = min(max(caps.max_concurrent_requests * context * 5, 16 * MIB), 256 * MIB)
    return CONNECTION_RESERVE + max(bodies, calls) + tokens


def preparation_bytes(caps: Caps, context: int) -> int:
    """For the one large body, and the one small body, that are being worked on at any time."""
    bodies = (caps.payload_limit + SMALL_BODY_BYTES) * _PREPARATION_FACTOR
    return bodies + _TOKENIZER_BYTES + context * _TOKENIZER_BYTES_PER_TOKEN


def request_bytes(caps: Caps, context: int) -> int:
    grammars = 0 if caps.disable_grammar_support else GRAMMAR_BYTES
    return holding_bytes(caps, context) + preparation_bytes(caps, context) + grammars
