"""How the torch definitions read and write a state in the pool."""

from collections.abc import Iterator

import torch
from torch import Tensor

from plimsoll_shard.kernels.batch import Batch, PagedCache


def states(
    batch: Batch, cache: PagedCache, first_part: int, sizes: list[int]
) -> Iterator[tuple[slice, Tensor]]:
    """Yield each span's rows, and its state, which is written back once the caller has updated it.

    The state is the first `sizes[i]` floats of each part from `first_part` on, end to end.
    """
    pool, row = cache.pool.view(torch.float32), 0
    places = cache.places[first_part : first_part + len(sizes)]
    columns = [
        slice(at // 4, at // 4 + size) for (_, at), size in zip(places.tolist(), sizes, strict=True)
    ]
    for slot, start, length in batch.spans.tolist():
        read, written = cache.tables[places[:, 0].long(), slot].T.tolist()
        state = pool.new_zeros(sum(sizes))
        if start:
            torch.cat([pool[at] for at in zip(read, columns, strict=True)], out=state)
        yield slice(row, row + length), state
        for page, where, part in zip(written, columns, state.split(sizes), strict=True):
            pool[page, where] = part
        row += length
