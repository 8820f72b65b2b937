"""A short key that sorts requests next to those that share the start of their prompt."""

import zlib

import orjson

from plimsoll_launcher.batch.requests import Request

# In the order in which they enter a prompt's cache key.
_FIELDS = "cache_salt", "tools", "documents", "instructions", "messages", "prompt", "input"
_LEAST_STEP = 64  # bytes: about one block of the KV cache
_STEPS_PER_LENGTH = 16


def prefix_key(request: Request) -> bytes:
    """Two bytes of a running checksum, at each of a series of positions.

    Prompts that agree up to a position have keys that agree up to there, so sorting the keys walks
    the tree of prefixes depth first. The steps grow, so that a megabyte's key has 260 bytes.
    """
    parts = [request.body[name] for name in _FIELDS if request.body.get(name)]
    prompt = memoryview(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS))
    key, checksum, start = bytearray(), 0, 0
    while (end := start + max(_LEAST_STEP, start // _STEPS_PER_LENGTH)) <= len(prompt):
        checksum, start = zlib.crc32(prompt[start:end], checksum), end
        key += checksum.to_bytes(4)[:2]
    return bytes(key)
