"""Swaps on a GPU that has not yet done any of the work that the host has queued."""

import random
from types import SimpleNamespace

import pytest
import torch

from plimsoll_shard.devices.gpu.transfer import GpuTransfer
from plimsoll_shard.devices.transfer import HostTransfer

PAGES, PAGE_BYTES = 5, 16


def shuffle_pages(transfer, seed):
    """Pages are written, as steps would, between swaps in both directions."""
    pick = random.Random(seed)
    pool, swap = torch.zeros(2, PAGES, PAGE_BYTES, dtype=torch.uint8)
    for step in range(1, 20):
        for move in transfer.swap_out, transfer.swap_in:
            count = pick.randrange(4)
            pages, host_pages = (pick.sample(range(PAGES), count) for _ in range(2))
            move(pool, swap, list(zip(pages, host_pages, strict=True)))
        pool[pick.randrange(PAGES)].copy_(torch.tensor(step), non_blocking=True)
    return pool, swap


@pytest.mark.parametrize("seed", range(5))
def test_swaps_take_effect_in_order_with_the_steps_and_the_host_never_waits(monkeypatch, seed):
    expected, queue, copy = shuffle_pages(HostTransfer(), seed), [], torch.Tensor.copy_

    def enqueue(target, source, non_blocking=False):
        assert non_blocking, "the host would wait for the copy"
        # torch takes any other copy through a temporary tensor, and waits for that.
        assert target.is_contiguous()
        assert source.is_contiguous()
        queue.append((target, source))

    # There is no GPU, so any other stream or any wait would raise an error.
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: None)
    monkeypatch.setattr(torch.Tensor, "copy_", enqueue)
    actual = shuffle_pages(GpuTransfer(SimpleNamespace(device="cpu")), seed)
    assert not any(map(torch.any, actual))
    for target, source in queue:
        copy(target, source)
    assert all(map(torch.equal, actual, expected))
    assert all(map(torch.any, actual))
