"""The router's gRPC connections to all ranks."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import NoReturn, TypeVar

import grpc

from plimsoll_proto import GRPC_OPTIONS, shard_pb2_grpc
from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.errors import SecondaryError
from plimsoll_proto.links import TOKEN_KEY, ShardLinks

T = TypeVar("T")

# A proxy named in the environment is not meant for these.
_OPTIONS = (*GRPC_OPTIONS, ("grpc.enable_http_proxy", 0), ("grpc.enable_retries", 0))


class ShardLostError(SecondaryError):
    def __init__(self, rank: int) -> None:
        super().__init__(f"the connection to shard {rank} was lost")


class Shards:
    def __init__(self, links: ShardLinks) -> None:
        addresses = links.addresses
        self._metadata = ((TOKEN_KEY, links.token),)
        self._channels = [grpc.aio.insecure_channel(address, _OPTIONS) for address in addresses]
        self._stubs = [shard_pb2_grpc.ShardStub(channel) for channel in self._channels]
        # By whether the step is a prefill, a queue for each rank.
        self._outboxes: dict[bool, list[asyncio.Queue[pb.StepPlan]]] = {
            is_prefill: [asyncio.Queue() for _ in addresses] for is_prefill in (True, False)
        }
        self._masks: asyncio.Queue[pb.StepMasks] = asyncio.Queue()

    async def warm_up(self, request: pb.WarmupRequest) -> pb.WarmupReply:
        """The first bad outcome, at once, since the other ranks may be stuck. Else rank 0's."""

        async def ask(rank: int) -> pb.WarmupReply:
            try:
                return await self._stubs[rank].Warmup(request, metadata=self._metadata)
            except grpc.RpcError:
                raise ShardLostError(rank) from None

        asked = [asyncio.create_task(ask(rank)) for rank in range(len(self._stubs))]
        try:
            for answer in asyncio.as_completed(asked):
                if not (reply := await answer).HasField("capacity"):
                    return reply
        finally:
            for task in asked:
                task.cancel()
        return asked[0].result()

    def send(self, plan: pb.StepPlan, is_prefill: bool) -> None:
        for outbox in self._outboxes[is_prefill]:
            outbox.put_nowait(plan)

    def send_masks(self, masks: pb.StepMasks) -> None:
        self._masks.put_nowait(masks)

    async def run(self, on_result: Callable[[pb.StepResult], None]) -> NoReturn:
        """Carry plans out, and results back in order, until a shard is lost."""
        early: dict[int, pb.StepResult] = {}
        expected = 0

        async def carry(rank: int, is_prefill: bool) -> NoReturn:
            nonlocal expected
            method = self._stubs[rank].Prefill if is_prefill else self._stubs[rank].Decode
            plans = _drain(self._outboxes[is_prefill][rank])
            try:
                async for result in method(plans, metadata=self._metadata):
                    early[result.number] = result
                    while expected in early:
                        on_result(early.pop(expected))
                        expected += 1
            except (grpc.RpcError, asyncio.CancelledError):
                # gRPC cancels a call whose write fails, which is not this task being cancelled.
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
            raise ShardLostError(rank)

        # If this stream breaks, so do the others to that rank.
        self._mask_call = self._stubs[0].Mask(_drain(self._masks))
        ranks = range(len(self._stubs))
        await asyncio.gather(*(carry(rank, kind) for rank in ranks for kind in self._outboxes))
        raise AssertionError("unreachable")

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()


async def _drain(outbox: asyncio.Queue[T]) -> AsyncIterator[T]:
    while True:
        yield await outbox.get()
