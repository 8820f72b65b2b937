"""The keys of the prefix cache, and a record of the prefixes that recent prompts have had."""

from array import array
from collections.abc import Iterator
from hashlib import blake2b

from plimsoll_router.engine.scheduling.sequence import Sequence

_DIGEST_BYTES = 16
_FINGERPRINTS_PER_PAGE, _MIN_FINGERPRINTS = 4, 2**14


def block_keys(sequence: Sequence, indexes: range, size: int, group: bytes) -> Iterator[bytes]:
    """For each block of `size` tokens: the group, and a hash of the salt and all tokens to its end.

    The hash is cryptographic, because a collision would leak one request's text to another.
    """
    digests = sequence.digests
    for index in indexes:
        offset = index * _DIGEST_BYTES
        while (known := len(digests)) <= offset:
            start = known // _DIGEST_BYTES * size
            tokens = sequence.tokens(start, start + size).tobytes()
            parent = digests[-_DIGEST_BYTES:] or sequence.params.cache_root
            digests += blake2b(parent + tokens, digest_size=_DIGEST_BYTES).digest()
        yield group + digests[offset : offset + _DIGEST_BYTES]


class RecentPrompts:
    """Finds where a prompt branches off from earlier ones, as at the end of a system prompt.

    The prefix cache cannot tell, since it keeps windows and states at only a few positions. This
    is a hash table of fixed size, in which a new prefix overwrites an old one. A wrong answer costs
    at most a cache miss.
    """

    def __init__(self, pages: int, block_tokens: int) -> None:
        self._fingerprints = array("I", [0]) * max(
            _FINGERPRINTS_PER_PAGE * pages, _MIN_FINGERPRINTS
        )
        self._block_tokens = block_tokens

    def add(self, sequence: Sequence, blocks: int) -> int:
        """Record so many leading blocks. Return how many of their tokens an earlier prompt had."""
        table, common = self._fingerprints, 0
        entries = [
            (int.from_bytes(key[4:]) % len(table), int.from_bytes(key[:4]))
            for key in block_keys(sequence, range(blocks), self._block_tokens, b"")
        ]
        for count, (place, fingerprint) in enumerate(entries, 1):
            if table[place] == fingerprint:
                common = count
        for place, fingerprint in entries:
            table[place] = fingerprint
        return common * self._block_tokens
