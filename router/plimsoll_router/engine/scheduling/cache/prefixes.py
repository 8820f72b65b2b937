"""The keys of the prefix cache."""

from collections.abc import Iterator
from hashlib import blake2b

from plimsoll_router.engine.scheduling.sequence import Sequence

_DIGEST_BYTES = 16


def block_keys(sequence: Sequence, indexes: range, size: int, group: bytes) -> Iterator[bytes]:
    """For each block of `size` tokens: the group, and a hash of the root and all tokens to its end.

    The hash is cryptographic, because a collision would leak one request's text to another.
    """
    digests = sequence.digests
    for index in indexes:
        offset = index * _DIGEST_BYTES
        while (known := len(digests)) <= offset:
            start = known // _DIGEST_BYTES * size
            tokens = sequence.tokens(start, start + size).tobytes()
            parent = digests[-_DIGEST_BYTES:] or sequence.cache_root
            digests += blake2b(parent + tokens, digest_size=_DIGEST_BYTES).digest()
        yield group + digests[offset : offset + _DIGEST_BYTES]
