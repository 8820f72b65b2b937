"""Warmup: measure the worst steps, give the pool the rest, and prove that it all fits together.

One algorithm for every device. All ranks run it in step, and take each decision from figures that
they have exchanged, so that they take the same one.
"""

import logging
from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor

from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.control import Stage
from plimsoll_proto.errors import StartError
from plimsoll_proto.sizes import MIB, ceil_div, format_size
from plimsoll_shard.config import ShardConfig
from plimsoll_shard.devices.device import Device
from plimsoll_shard.distributed.group import Group
from plimsoll_shard.memory.budget import Budget, safety_margin
from plimsoll_shard.memory.meter import Meter
from plimsoll_shard.memory.worst_steps import WorstSteps
from plimsoll_shard.progress import progress
from plimsoll_shard.runner import Runner
from plimsoll_shard.shortage import shortage_as_memory_error
from plimsoll_shard.spec.cache import BLOCK_TOKENS

log = logging.getLogger(__name__)

_SLICE_BYTES = 32 * MIB


class GroupRestartError(Exception):
    """This rank ran out of memory where the others may be waiting for it in a collective."""

    def __init__(self, max_pages: int) -> None:
        self.max_pages = max_pages


class Warmup:
    def __init__(
        self,
        runner: Runner,
        device: Device,
        group: Group,
        meter: Meter,
        config: ShardConfig,
        request: pb.WarmupRequest,
    ) -> None:
        self._runner = runner
        self._device = device
        self._memory = device.memory
        self._group = group
        self._meter = meter
        self._demand = demand = config.demand
        self._neighbours = config.neighbours or range(group.size)
        runner.ban_tokens(request.banned_tokens[:])
        self._steps = WorstSteps(demand, request, runner.vocab_size)
        # Only rank 0's machine has a router.
        self._request = request if 0 in self._neighbours else pb.WarmupRequest()
        self._max_pages = request.max_pages if request.HasField("max_pages") else None
        self._block_bytes = runner.layout.page_bytes
        self._graph_sizes = list(device.graph_sizes) if runner.is_capturable else []
        self._padding_blocks = 1 if self._graph_sizes else 0
        machine_block = self._on_this_machine(self._block_bytes)
        self._swap_blocks = min(group.exchange(demand.swap_bytes // machine_block))
        self._beside_shards = {
            "router": self._request.router_bytes,
            "requests": self._request.request_bytes,
            "swap": self._swap_blocks * machine_block,
        }

    def run(self) -> pb.Capacity:
        measuring = self._steps.count_plans() + self._count_worst_steps() + len(self._graph_sizes)
        progress.begin(Stage.WARMUP, measuring + self._count_trial_steps())
        self._measure_on_a_small_pool()
        budget = self._budget()
        blocks = min(self._group.exchange(budget.pool_blocks(self._demand)))
        if self._max_pages is not None:
            blocks = min(blocks, self._max_pages)
        while True:
            budget.require(self._demand.shortest_context, blocks)
            context = min(self._demand.longest_context, blocks * BLOCK_TOKENS)
            excess = self._try_pool(blocks, context, budget)
            if excess == 0:
                break
            self._release()
            if self._group.rank == 0:
                log.warning(
                    f"A pool of {blocks * BLOCK_TOKENS:,} tokens did not fit with everything in "
                    f"place. Trying {max(0, blocks - excess) * BLOCK_TOKENS:,}."
                )
            blocks = max(0, blocks - excess)
        return pb.Capacity(
            block_tokens=BLOCK_TOKENS,
            cache_groups=self._runner.layout.groups,
            pages=blocks,
            swap_pages=self._swap_blocks,
            max_total_tokens=context,
            memory_limit=budget.limit.bytes,
            memory_limit_source=budget.limit.source,
            memory=[pb.MemoryTerm(name=n, bytes=b) for n, b in budget.with_pool(blocks).items()],
        )

    def _measure_on_a_small_pool(self) -> None:
        memory, demand = self._memory, self._demand
        # No time is spent on a context that could not fit even if steps were free.
        budget = self._budget()
        most = min(self._group.exchange(budget.pool_blocks(demand))) * BLOCK_TOKENS
        context = min(demand.longest_context, max(most, demand.shortest_context))
        blocks = min(self._steps.blocks_needed(), ceil_div(context, BLOCK_TOKENS))
        try:
            self._claim_pool(blocks, context)
            before = memory.used()
            # What a first run needs only once, such as a compiler's memory, is not counted.
            self._run_worst_steps(context=2, tries_each_size=False)
            memory.reset_peak()
            self._run_worst_steps(context)
            self._meter.terms["scratch"] += max(0, memory.peak() - before)
            self._measure_graphs()
        except MemoryError as error:
            raise StartError(
                f"Not enough memory for one step of {demand.step_tokens:,} tokens: "
                f"{format_size(sum(budget.terms.values()))} is taken before it begins, and "
                f"{budget.limit.source} allows {format_size(budget.limit.bytes)} ({error}). "
                "Lower --max-batch-prefill-tokens, or use more shards."
            ) from error
        self._release()

    def _measure_graphs(self) -> None:
        """Graphs only add speed, so they give way where the server could not start with them."""
        sizes, terms = self._graph_sizes, self._meter.terms
        with self._meter.count("graphs"), shortage_as_memory_error(), torch.inference_mode():
            for size in sizes:
                self._runner.graphs.rehearse([size])
                progress.advance()
        lasting = terms["graphs"] + self._padding_blocks * self._block_bytes
        while sizes:
            terms["graphs"] = lasting
            try:
                with self._meter.count("graphs"):
                    self._capture_graphs()
                has_failed = False
            except MemoryError:
                has_failed = True
            room = self._budget().blocks_that_fit() * BLOCK_TOKENS
            if not any(self._group.exchange(has_failed or room < self._demand.shortest_context)):
                return
            self._runner.graphs.release()
            self._device.reclaim()
            dropped = sizes.pop()
            if self._group.rank == 0:
                kept = f"those up to {sizes[-1]}" if sizes else "none"
                log.warning(f"The graph for batches of {dropped} does not fit. Trying {kept}.")
        terms["graphs"] = lasting

    @shortage_as_memory_error()
    @torch.inference_mode()
    def _capture_graphs(self) -> None:
        if self._graph_sizes:
            self._runner.graphs.capture(self._graph_sizes, self._device.start_graphs())

    def _try_pool(self, blocks: int, context: int, budget: Budget) -> int:
        """Put everything in place and run the worst steps. Return how many blocks are too many."""
        progress.set_remaining(self._count_trial_steps())
        # A failed allocation does not say by how much it missed.
        a_guess = ceil_div(blocks, 16)
        try:
            self._claim_pool(blocks, context)
            swap = self._claim(self._swap_blocks, self._device.allocate_swap)
            self._runner.swap = swap.view(self._swap_blocks, self._block_bytes)
            excess = 0
        except MemoryError:
            excess = a_guess
        if excess := max(self._group.exchange(excess)):
            return excess
        progress.advance()

        try:
            self._memory.reset_peak()
            self._capture_graphs()
            self._run_worst_steps(context)
        except MemoryError as error:
            if self._group.size > 1:
                raise GroupRestartError(blocks - a_guess) from error
            return a_guess

        peak = self._across_ranks(self._memory.peak())
        if self._memory.is_host:
            request = self._request
            peak += request.router_bytes + request.request_bytes
            peak += request.router_bytes_per_page * blocks
        # Half of the margin is for this: no two readings are quite the same.
        over = peak + safety_margin(budget.limit.bytes) // 2 - budget.limit.bytes
        if over > 0:
            excess = ceil_div(over + safety_margin(budget.limit.bytes) // 2, budget.block_bytes)
        return max(self._group.exchange(excess))

    def _claim_pool(self, blocks: int, context: int) -> None:
        memory = self._claim(blocks + self._padding_blocks, self._device.allocate)
        self._runner.use_pool(memory, context)

    @shortage_as_memory_error()
    def _claim(self, blocks: int, allocate: Callable[[int], Tensor]) -> Tensor:
        """Write to all of a pool, so that it is really held.

        On a host, taking too much is answered with SIGKILL, so look before each slice.
        """
        memory = allocate(blocks * self._block_bytes)
        for piece in memory.split(_SLICE_BYTES):
            if self._memory.is_host:
                needed = len(piece) * len(self._neighbours) + self._request.request_bytes
                if self._memory.available() < needed:
                    raise MemoryError("other programs have taken memory since the start")
            piece.zero_()
        return memory

    @shortage_as_memory_error()
    def _run_worst_steps(self, context: int, tries_each_size: bool = True) -> None:
        runner = self._runner
        blocks = len(runner.pool.pages) - self._padding_blocks
        plans = self._steps.plans(context, blocks, len(runner.swap))
        if tries_each_size and not self._memory.is_host:
            plans = chain(plans, self._steps.of_each_size(context, blocks, self._graph_sizes))
        for plan in plans:
            # The messages take memory too, in both of their forms.
            masks = pb.StepMasks.FromString(self._steps.masks(plan).SerializeToString()).masks
            runner.run(pb.StepPlan.FromString(plan.SerializeToString()), masks).SerializeToString()
            progress.advance()

    def _count_worst_steps(self) -> int:
        of_each_size = self._steps.count_of_each_size(self._graph_sizes)
        return self._steps.count_plans() + (0 if self._memory.is_host else of_each_size)

    def _count_trial_steps(self) -> int:
        """Those of `_try_pool`. Allocating the pool takes seconds, so it counts as one."""
        return 1 + self._count_worst_steps()

    def _release(self) -> None:
        self._runner.release_pools()
        self._device.reclaim()

    def _budget(self) -> Budget:
        terms = {name: self._across_ranks(size) for name, size in self._meter.terms.items()}
        block_bytes = self._across_ranks(self._block_bytes)
        if self._memory.is_host:
            terms |= self._beside_shards
            block_bytes += self._request.router_bytes_per_page
        return Budget(self._memory.limit, terms, block_bytes)

    def _across_ranks(self, size: int) -> int:
        """What counts against this rank's limit, when each rank uses its own `size`."""
        return self._on_this_machine(size) if self._memory.is_host else size

    def _on_this_machine(self, size: int) -> int:
        sizes = self._group.exchange(size)
        return sum(sizes[rank] for rank in self._neighbours)
