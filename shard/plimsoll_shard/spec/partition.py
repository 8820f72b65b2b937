"""Tensor parallelism: which heads, channels and tokens each rank owns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rank:
    """One of the `world_size` shards that a model is split over."""

    index: int = 0
    world_size: int = 1

    def share(self, count: int) -> range:
        """This rank's slice of `count` channels, heads or vocabulary entries."""
        return share(range(count), self.world_size, self.index)

    def share_heads(self, query_heads: int, kv_heads: int) -> tuple[range, range]:
        """This rank's query heads, and the KV heads that they attend to."""
        group = query_heads // kv_heads
        if self.world_size <= kv_heads:
            own = self.share(kv_heads)
            return scaled(own, group), own
        # Several ranks hold a copy of each KV head, and divide its query heads among them.
        holders = [share(range(self.world_size), kv_heads, head) for head in range(kv_heads)]
        head, ranks = next(pair for pair in enumerate(holders) if self.index in pair[1])
        own = range(head, head + 1)
        return share(scaled(own, group), len(ranks), ranks.index(self.index)), own


def all_ranks(world_size: int) -> list[Rank]:
    return [Rank(index, world_size) for index in range(world_size)]


def share(items: range, parts: int, index: int) -> range:
    """Split `items` into `parts` slices and return one. If uneven, the first are longer by one."""
    size, extra = divmod(len(items), parts)
    start = index * size + min(index, extra)
    return items[start : start + size + (index < extra)]


def shifted(items: range, offset: int) -> range:
    return range(items.start + offset, items.stop + offset)


def scaled(items: range, size: int) -> range:
    """Convert a range of items, such as heads, to the range of their `size` elements each."""
    return range(items.start * size, items.stop * size)
