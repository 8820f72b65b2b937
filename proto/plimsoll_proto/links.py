"""How a router reaches its shards."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ShardLinks:
    addresses: list[str]
