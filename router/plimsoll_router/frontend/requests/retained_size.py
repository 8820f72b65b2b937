"""How much memory an object keeps alive, found by following its references."""

import gc
import sys
from collections.abc import Collection
from enum import Enum
from types import CodeType, FunctionType, ModuleType

from google.protobuf.message import Message

_ALWAYS_SHARED = (type, ModuleType, CodeType, Enum)
_MALLOC_OVERHEAD = 24
_POINTER = 8
_NUMBERS = frozenset([int, float])
_NUMBER_BYTES = sys.getsizeof(2**31) + _MALLOC_OVERHEAD
# A protobuf message is one object to Python. This is the size of its arena against the wire's.
_ARENA_FACTOR, _ARENA_BYTES = 8, 1024
# Smaller strings and numbers are counted each time that they are met. Remembering them all would
# take as much memory as they do.
_SMALL_BYTES = 256


def retained_size(root: object, shared: Collection[int]) -> int:
    """In bytes, without the objects whose ids are in `shared`, or what only those refer to."""
    total, seen, unvisited = 0, set[int](), [root]
    while unvisited:
        value = unvisited.pop()
        if id(value) in shared or id(value) in seen or isinstance(value, _ALWAYS_SHARED):
            continue
        size, children = sys.getsizeof(value) + _MALLOC_OVERHEAD, _children(value)
        if isinstance(value, Message):
            size, children = _ARENA_BYTES + _ARENA_FACTOR * value.ByteSize(), []
        elif not isinstance(value, list | tuple | dict | set | frozenset):
            size += _POINTER * len(children)  # getsizeof leaves out an instance's attributes
        if children or size > _SMALL_BYTES:
            seen.add(id(value))
        # Lists of token ids are most of what is measured, and numbers need none of the above.
        others = [child for child in children if type(child) not in _NUMBERS]
        total += size + (len(children) - len(others)) * _NUMBER_BYTES
        unvisited += others
    return total


def shared_ids(root: object) -> frozenset[int]:
    """An object, its attributes and theirs: the long-lived things that a request may point to."""
    parts = [root, *vars(root).values()]
    parts += [value for part in parts[1:] for value in getattr(part, "__dict__", {}).values()]
    return frozenset(map(id, parts))


def _children(value: object) -> list[object]:
    if isinstance(value, FunctionType):  # but not its module's globals
        return [value.__closure__, value.__defaults__]
    if isinstance(value, dict):  # the collector skips keys that are strings
        return [*value.keys(), *value.values()]
    return gc.get_referents(value)
