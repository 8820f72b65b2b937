"""Swaps on two streams, whose work is done in every order that their events allow."""

import random
from collections import deque
from contextlib import contextmanager

import torch

from plimsoll_shard.devices.gpu.transfer import GpuTransfer
from plimsoll_shard.devices.transfer import HostTransfer
from plimsoll_shard.memory.pool import BlockShape, Pool

SHAPE, BLOCKS = BlockShape(2, 1, 4, torch.int16), 5


class Streams:
    """Queues each copy on the current stream, and does none until `run`."""

    def __init__(self, monkeypatch, heeds_events):
        streams, copy = self, torch.Tensor.copy_
        self.all = []

        class Stream:
            def __init__(self, device=None):
                self.device, self.queue = device, deque()
                streams.all.append(self)

        class Event:
            def __init__(self, enable_timing=False):
                self.passed = [True]

            def record(self, stream):
                self.passed = passed = []
                stream.queue.append(([True], lambda: passed.append(True)))

            def wait(self, stream):
                stream.queue.append((self.passed if heeds_events else [True], lambda: None))

        @contextmanager
        def use(stream):
            before, self.current = self.current, stream
            yield
            self.current = before

        def queue_copy(target, source, non_blocking=False):
            self.current.queue.append(([True], lambda: copy(target, source)))

        self.current = Stream()
        monkeypatch.setattr(torch.cuda, "Stream", Stream)
        monkeypatch.setattr(torch.cuda, "Event", Event)
        monkeypatch.setattr(torch.cuda, "stream", use)
        monkeypatch.setattr(torch.Tensor, "copy_", queue_copy)

    def run(self, pick):
        eagerness = {stream: pick.random() ** 4 for stream in self.all}
        while any(stream.queue for stream in self.all):
            ready = [stream for stream in self.all if stream.queue and stream.queue[0][0]]
            assert ready, "the streams wait for each other"
            pick.choices(ready, [eagerness[each] for each in ready])[0].queue.popleft()[1]()


def shuffle_blocks(transfer, seed):
    """Blocks are written, as steps would, between swaps in both directions."""
    pick, memory = random.Random(seed), torch.zeros(BLOCKS * SHAPE.bytes, dtype=torch.uint8)
    pool, swap = Pool(SHAPE, memory), torch.zeros(BLOCKS, SHAPE.bytes, dtype=torch.uint8)
    for step in range(1, 20):
        for move in transfer.swap_out, transfer.swap_in:
            count = pick.randrange(4)
            move(
                pool,
                swap,
                list(zip(*(pick.sample(range(BLOCKS), count) for _ in "ab"), strict=True)),
            )
        pool.unpack(pick.randrange(BLOCKS), torch.full((SHAPE.bytes,), step, dtype=torch.uint8))
    return memory, swap


def agreements(monkeypatch, heeds_events):
    for seed in range(30):
        expected = shuffle_blocks(HostTransfer(), seed)
        with monkeypatch.context() as patches:
            streams = Streams(patches, heeds_events)
            staging = torch.zeros(2, SHAPE.bytes, dtype=torch.uint8)
            actual = shuffle_blocks(GpuTransfer(streams.current, staging), seed)
            assert all(stream.queue for stream in streams.all)
            streams.run(random.Random(seed))
        yield all(map(torch.equal, actual, expected))


def test_swaps_give_what_they_would_one_after_another(monkeypatch):
    assert all(agreements(monkeypatch, heeds_events=True))


def test_they_would_not_without_the_events(monkeypatch):
    assert not any(agreements(monkeypatch, heeds_events=False))
