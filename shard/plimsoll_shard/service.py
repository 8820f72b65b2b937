"""The shard's gRPC face. Calls arrive on gRPC's threads; all work is done on one, in plan order."""

import gc
import os
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import NoReturn

import grpc

from plimsoll_proto import GRPC_OPTIONS, shard_pb2_grpc
from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.control import Listening
from plimsoll_proto.errors import StartError
from plimsoll_shard import device
from plimsoll_shard.config import ShardConfig
from plimsoll_shard.runner import Outcome
from plimsoll_shard.shard import Shard

# A router keeps two steps in flight. Only rank 0 answers, so the others can be a step behind.
_MAX_EARLY_PLANS = 8


class PlanGapError(Exception):
    """A plan was lost or repeated, so the ranks can no longer be doing the same thing."""


class Service(shard_pb2_grpc.ShardServicer):
    def __init__(self, shard: Shard, sends_results: bool) -> None:
        self._shard = shard
        self._sends_results = sends_results
        self._warmup_requests: SimpleQueue[pb.WarmupRequest] = SimpleQueue()
        self._warmup_replies: SimpleQueue[pb.WarmupReply] = SimpleQueue()
        self._plans: SimpleQueue[tuple[pb.StepPlan, SimpleQueue[Outcome]]] = SimpleQueue()
        self._masks: SimpleQueue[pb.StepMasks] = SimpleQueue()

    def Warmup(self, request: pb.WarmupRequest, context: object) -> pb.WarmupReply:  # noqa: N802
        self._warmup_requests.put(request)
        return self._warmup_replies.get()

    def Prefill(  # noqa: N802
        self, request_iterator: Iterator[pb.StepPlan], context: object
    ) -> Iterator[pb.StepResult]:
        results: SimpleQueue[Outcome] = SimpleQueue()

        def receive() -> None:
            try:
                for plan in request_iterator:
                    self._plans.put((plan, results))
            except grpc.RpcError:
                pass  # the router is gone, and the launcher will stop this process

        threading.Thread(target=receive, daemon=True).start()
        while True:
            yield results.get()()

    Decode = Prefill

    def Mask(  # noqa: N802
        self, request_iterator: Iterator[pb.StepMasks], context: object
    ) -> pb.MasksEnded:
        for masks in request_iterator:
            self._masks.put(masks)
        return pb.MasksEnded()

    def work(self) -> NoReturn:
        self._warmup_replies.put(self._shard.warm_up(self._warmup_requests.get()))
        # A full collection over torch's objects would stall a step for a tenth of a second.
        gc.freeze()
        early = {}
        number = 0
        while True:
            while number not in early:
                plan, results = self._plans.get()
                if plan.number in early or not number <= plan.number <= number + _MAX_EARLY_PLANS:
                    raise PlanGapError(f"got plan {plan.number} while waiting for plan {number}")
                early[plan.number] = plan, results
            plan, results = early.pop(number)
            outcome = self._shard.runner.start(plan, self._await_masks(number))
            if self._sends_results:
                results.put(outcome)
            number += 1

    def _await_masks(self, number: int) -> Iterator[bytes]:
        masks = self._masks.get()
        if masks.number != number:
            raise PlanGapError(f"got the masks of plan {masks.number} during plan {number}")
        yield from masks.masks


def serve(config: ShardConfig, launcher: Connection) -> NoReturn:
    service = Service(Shard(config, device.open_device(config)), sends_results=config.rank == 0)
    server = grpc.server(ThreadPoolExecutor(max_workers=4), options=GRPC_OPTIONS)
    shard_pb2_grpc.add_ShardServicer_to_server(service, server)
    address = f"unix:{config.socket}"
    # gRPC would replace the socket of a running server without a word.
    with socket.socket(socket.AF_UNIX) as trial:
        is_taken = trial.connect_ex(str(config.socket)) == 0
    if is_taken or not os.access(config.socket.parent, os.W_OK):
        reason = "another server is using it" if is_taken else "its folder cannot be written to"
        raise StartError(f"Cannot listen on {config.socket}: {reason}. See --shard-uds-path.")
    server.add_insecure_port(address)
    server.start()
    launcher.send(Listening(address))
    service.work()
