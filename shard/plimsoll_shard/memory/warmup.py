"""Warmup decides the size of the KV cache, so that no legal step can run out of memory.

1. The profile run: with a small KV cache, run the costliest legal steps and capture the CUDA
   graphs, to measure what they take.
2. Give the KV cache (the pool of pages) all the memory that is left, less a safety margin.
3. The verification run: allocate that pool, and capture and run everything again. If it does not
   fit after all, shrink the pool and repeat this step.

A CPU would take minutes over those steps, so there they skip what takes no more memory: all layers
of a kind but one, and most of a long context. Small steps go through every layer first.

The algorithm is the same on CPUs and GPUs. Every rank runs it at the same time. The ranks exchange
the figures behind each decision, so they all decide alike.
"""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.cache_groups import pool_tokens
from plimsoll_proto.control import Stage
from plimsoll_proto.errors import StartError
from plimsoll_proto.host import trim_heap
from plimsoll_proto.process_memory import process_memory
from plimsoll_proto.sizes import ceil_div, format_size
from plimsoll_shard.config import ShardConfig
from plimsoll_shard.devices.capture import Capture, GraphShape
from plimsoll_shard.devices.device import Device
from plimsoll_shard.devices.memory import safety_margin
from plimsoll_shard.distributed.group import Group
from plimsoll_shard.memory.budget import Budget
from plimsoll_shard.memory.commit import commit
from plimsoll_shard.memory.host_check import require_host_memory
from plimsoll_shard.memory.meter import Meter
from plimsoll_shard.memory.worst_steps import WorstSteps, count_tables
from plimsoll_shard.models.skipping import SkippedTime
from plimsoll_shard.progress import progress
from plimsoll_shard.shortage import shortage_as_memory_error
from plimsoll_shard.spec.cache import BLOCK_TOKENS

log = logging.getLogger(__name__)

# On a CPU, the steps that go through every layer have at most this many tokens and sequences.
_FIRST_STEP_TOKENS, _FIRST_BATCH_SIZE = 8, 4


class Graphs(Protocol):
    def warm_up(self, shape: GraphShape) -> None: ...

    def capture(self, shapes: Sequence[GraphShape], capture: Capture) -> None: ...

    def release(self) -> None: ...


class ModelRunner(Protocol):
    """What warmup needs of `runner.Runner`."""

    is_capturable: bool

    @property
    def graphs(self) -> Graphs: ...

    def use_pool(self, memory: Tensor, swap: Tensor, context: int) -> None: ...

    def release_pool(self) -> None: ...

    def load_kernels(self, limits: pb.WarmupRequest) -> None: ...

    def run(self, plan: pb.StepPlan, masks: Iterable[bytes]) -> pb.StepResult: ...

    def skip_repeats(self, skipped: SkippedTime) -> AbstractContextManager[None]: ...


class GroupRestartError(Exception):
    """This rank ran out of memory while the others may be waiting for it in a collective.

    They cannot agree on a retry, so the launcher restarts them all with at most `max_pages`.
    """

    def __init__(self, max_pages: int) -> None:
        self.max_pages = max_pages


class Warmup:
    def __init__(
        self,
        runner: ModelRunner,
        device: Device,
        group: Group,
        meter: Meter,
        config: ShardConfig,
        request: pb.WarmupRequest,
    ) -> None:
        """`meter` has measured the loading. `request` has the router's memory use and limits."""
        self._runner, self._device, self._memory = runner, device, device.memory
        self._group, self._meter = group, meter
        self._config, self._demand, self._request = config, config.demand, request
        self._local_ranks = config.neighbours or range(group.size)
        # The router runs on rank 0's machine, and takes no memory on the others.
        self._router = request if 0 in self._local_ranks else pb.WarmupRequest()
        self._layouts = config.spec.page_layouts(group.size, config.dtype)
        self._layout = self._layouts[group.rank]
        self._graph_shapes = list(device.graph_shapes) if runner.is_capturable else []
        self._padding_pages = self._layout.padding_pages if self._graph_shapes else 0
        local_page_bytes = sum(self._layouts[rank].page_bytes for rank in self._local_ranks)
        self._swap_pages = min(group.all_gather_int(self._demand.swap_bytes // local_page_bytes))
        self._swap_bytes = self._swap_pages * local_page_bytes

    def run(self) -> pb.Capacity:
        progress.begin(Stage.WARMUP, self._count_profile_steps() + self._count_verification_steps())
        self._profile()
        budget = self._budget()
        # The rank with the least room decides.
        context = min(self._group.all_gather_int(budget.choose_context()))
        pages = min(self._group.all_gather_int(budget.choose_pages(context)))
        if self._request.HasField("max_pages"):
            pages = min(pages, self._request.max_pages)
        if not self._memory.is_host:
            self._check_host_of_gpus(pages)
        while True:
            budget.require_shortest_context(pages)
            context = min(context, budget.longest_context_in(pages))
            capacity = budget.capacity(pages, context)
            excess_pages = self._verify(pages, context, budget)
            if excess_pages == 0:
                capacity.swap_pages = self._swap_pages
                return capacity
            self._release_pool()
            pages = max(0, pages - excess_pages)
            smaller = budget.capacity(pages, min(context, budget.longest_context_in(pages)))
            if self._group.rank == 0:
                log.warning(
                    f"A pool of {pool_tokens(capacity):,} tokens did not fit in warmup's "
                    f"verification run. Trying {pool_tokens(smaller):,}."
                )

    def _profile(self) -> None:
        """Do the profile run, and add what it measures to the meter's `scratch` and `graphs`."""
        memory, demand = self._memory, self._demand
        budget = self._budget()
        # This is the context length that would fit if steps took no memory, so it is an upper bound
        # on the final one.
        context = min(self._group.all_gather_int(budget.choose_context()))
        # Enough for one step's tokens. The dummy block tables wrap around to fill the context.
        step_blocks = ceil_div(demand.step_tokens, BLOCK_TOKENS) + 1
        pages = min(step_blocks * count_tables(budget.groups), budget.pages_for(context))
        try:
            # The dummy plans copy only page 0, so one page can stand in for the swap space.
            swap = torch.zeros(self._layout.page_bytes * bool(self._swap_pages), dtype=torch.uint8)
            self._allocate_pool(pages, swap, context, budget)
            before = memory.used()
            # Memory that only the first run needs, such as a compiler's, is not counted.
            self._run_steps(self._first_steps(pages))
            memory.reset_peak()
            self._run_worst_steps(pages, context)
            if not memory.is_host:
                with shortage_as_memory_error():
                    self._runner.load_kernels(self._request)
            self._meter.terms["scratch"] += max(0, memory.peak() - before)
            self._profile_graphs()
        except MemoryError as error:
            raise StartError(
                f"Not enough memory for one step of {demand.step_tokens:,} tokens: "
                f"{format_size(sum(budget.terms.values()))} is taken before it begins, and "
                f"{budget.limit.source} allows {format_size(budget.limit.bytes)} ({error}). "
                f"Lower --max-batch-prefill-tokens, or use more shards.{budget.image_hint}"
            ) from error
        self._release_pool()

    def _profile_graphs(self) -> None:
        """Graphs only add speed, so the last are dropped until the shortest context fits."""
        shapes, terms = self._graph_shapes, self._meter.terms
        with self._meter.count("graphs"), shortage_as_memory_error(), torch.inference_mode():
            for shape in shapes:
                self._runner.graphs.warm_up(shape)
                progress.advance()
        before_capture = terms["graphs"] + self._padding_pages * self._layout.page_bytes
        while shapes:
            terms["graphs"] = before_capture
            try:
                with self._meter.count("graphs"):
                    self._capture_graphs()
                is_captured = True
            except MemoryError:
                is_captured = False
            has_room = self._budget().fits(self._demand.shortest_context)
            if all(self._group.all_gather_int(is_captured and has_room)):
                return
            self._runner.graphs.release()
            self._device.reclaim()
            dropped = shapes.pop()
            shapes[:] = [shape for shape in shapes if shape.is_decode]
            if dropped.is_decode:
                kept = f"those up to {shapes[-1].rows}" if shapes else "none"
                warning = f"The graph for batches of {dropped.rows} does not fit. Trying {kept}."
            else:
                warning = "The graphs for steps with prompts do not fit. Trying only decode steps."
            if self._group.rank == 0:
                log.warning(warning)
        terms["graphs"] = before_capture

    def _check_host_of_gpus(self, pages: int) -> None:
        """The profile run has loaded CUDA's libraries and Triton, and pinned the step's buffers."""
        trim_heap()
        own, router, limit = process_memory(), self._router, self._config.host_limit
        # Pinned memory counts as shared, and libraries can be paged out.
        shards = self._group.all_gather_int(own.resident - own.file_backed)
        terms = {
            "runtime": sum(shards[rank] for rank in self._local_ranks),
            "router": router.router_bytes + router.router_bytes_per_page * pages,
            "requests": router.request_bytes,
            "swap": self._swap_bytes,
            "margin": safety_margin(limit.bytes),
        }
        if vision := self._config.spec.vision:
            limits = vision.limits(self._config.demand.step_tokens, self._group.size, on_gpu=True)
            # Each rank gets the pixels of both plans in flight. Those of the profile run are gone.
            terms["requests"] += len(self._local_ranks) * 2 * vision.plan_bytes(limits)
        require_host_memory(terms, limit)

    def _verify(self, pages: int, context: int, budget: Budget) -> int:
        """Do the verification run. Return by how many pages the pool must shrink, or 0."""
        progress.set_remaining(self._count_verification_steps())
        # A failed allocation does not say how much memory was missing, so try a sixteenth less.
        guessed_excess = ceil_div(pages, 16)
        try:
            swap = self._allocate(self._swap_pages, self._device.allocate_swap)
            self._allocate_pool(pages, swap, context, budget)
            is_allocated = True
        except MemoryError:
            is_allocated = False
        if not all(self._group.all_gather_int(is_allocated)):
            return guessed_excess
        progress.advance()

        try:
            self._memory.reset_peak()
            self._capture_graphs()
            if self._memory.is_host:
                # In place of graphs, the CPU kernels record the first full step on each pool.
                self._run_steps(self._first_steps(pages))
            self._run_worst_steps(pages, context)
        except MemoryError as error:
            if self._group.size > 1:
                raise GroupRestartError(pages - guessed_excess) from error
            return guessed_excess

        peak = self._total_under_limit(self._memory.peak())
        if self._memory.is_host:
            router = self._router
            peak += router.router_bytes + router.request_bytes
            peak += router.router_bytes_per_page * pages
        # No two readings are quite the same, so the peak may use up half of the safety margin.
        # If it takes more, the retry aims to leave the whole margin free.
        margin, free = safety_margin(budget.limit.bytes), budget.limit.bytes - peak
        excess_pages = ceil_div(margin - free, budget.page_bytes) if free < margin // 2 else 0
        return max(self._group.all_gather_int(excess_pages))

    @shortage_as_memory_error()
    def _allocate_pool(self, pages: int, swap: Tensor, context: int, budget: Budget) -> None:
        memory = self._allocate(pages + self._padding_pages, self._device.allocate)
        self._require_free(budget.context_bytes(context))
        self._runner.use_pool(memory, swap, context)

    @shortage_as_memory_error()
    def _allocate(self, pages: int, allocate: Callable[[int], Tensor]) -> Tensor:
        memory = allocate(pages * self._layout.page_bytes)
        threads = self._config.threads if self._memory.is_host else 1
        commit(memory, threads, lambda size: self._require_free(size * len(self._local_ranks)))
        return memory

    def _require_free(self, size: int) -> None:
        """Check free host memory before using it, since the OOM killer raises no error."""
        if self._memory.is_host and self._memory.available() < size + self._router.request_bytes:
            raise MemoryError("other programs have taken memory since the start")

    def _release_pool(self) -> None:
        self._runner.release_pool()
        self._device.reclaim()

    @shortage_as_memory_error()
    @torch.inference_mode()
    def _capture_graphs(self) -> None:
        if self._graph_shapes:
            self._runner.graphs.capture(self._graph_shapes, self._device.start_graphs())

    def _first_steps(self, pages: int) -> WorstSteps:
        """Short steps through every layer, which take the same code paths as `_worst_steps`."""
        config, demand = self._config, self._demand
        if self._memory.is_host:
            tokens = min(demand.step_tokens, _FIRST_STEP_TOKENS)
            sequences = min(demand.batch_size, _FIRST_BATCH_SIZE)
            config = replace(
                config, demand=replace(demand, step_tokens=tokens, batch_size=sequences)
            )
        groups = self._layout.groups
        return WorstSteps(config, self._request, groups, pages=pages, context=2, is_first_run=True)

    def _worst_steps(self, pages: int, context: int) -> WorstSteps:
        config, groups = self._config, self._layout.groups
        steps = WorstSteps(
            config, self._request, groups, pages=pages, context=context, swap_pages=self._swap_pages
        )
        if not self._memory.is_host:
            steps.add_each_size(self._graph_shapes)
        return steps

    def _run_worst_steps(self, pages: int, context: int) -> None:
        steps = self._worst_steps(pages, context)
        # A GPU skips nothing. Its allocator fragments, so its peak can depend on every layer.
        skipped, seconds = SkippedTime(), []
        skipping: AbstractContextManager[None] = nullcontext()
        if self._memory.is_host:
            skipped.context_ratio = steps.shorten_chunk()
            skipping = self._runner.skip_repeats(skipped)
        with skipping:
            for step in steps:
                began, skipped.seconds = time.perf_counter(), 0
                self._run_steps([step])
                seconds.append(time.perf_counter() - began + skipped.seconds)
        progress.slowest_step_seconds = max(seconds)

    @shortage_as_memory_error()
    def _run_steps(self, steps: Iterable[tuple[pb.StepPlan, pb.StepMasks]]) -> None:
        for plan, masks in steps:
            # As in serving, each message exists both serialized and parsed, which takes memory.
            plan = pb.StepPlan.FromString(plan.SerializeToString())
            masks = pb.StepMasks.FromString(masks.SerializeToString())
            self._runner.run(plan, masks.masks).SerializeToString()
            progress.advance()

    def _count_profile_steps(self) -> int:
        """For the progress bar. The count depends on neither the pool nor the context."""
        return len(self._first_steps(0)) + len(self._worst_steps(0, 2)) + len(self._graph_shapes)

    def _count_verification_steps(self) -> int:
        """Allocating the pool takes seconds, so it counts as a step."""
        first_steps = len(self._first_steps(0)) if self._memory.is_host else 0
        return 1 + first_steps + len(self._worst_steps(0, 2))

    def _budget(self) -> Budget:
        """The memory budget, from what has been measured so far."""
        limit, router = self._memory.limit, self._router
        terms = {name: self._total_under_limit(size) for name, size in self._meter.terms.items()}
        if not self._memory.is_host:
            return Budget(limit, self._demand, terms, {self._group.rank: self._layout})
        terms["router"], terms["requests"] = router.router_bytes, router.request_bytes
        terms["swap"] = self._swap_bytes
        layouts = {rank: self._layouts[rank] for rank in self._local_ranks}
        return Budget(limit, self._demand, terms, layouts, router.router_bytes_per_page)

    def _total_under_limit(self, own_bytes: int) -> int:
        """Sum `own_bytes` over the ranks that share this rank's memory limit.

        A GPU's limit covers one rank. A host's limit covers all ranks on that machine, so on CPUs
        this is a collective that every rank has to call.
        """
        if not self._memory.is_host:
            return own_bytes
        sizes = self._group.all_gather_int(own_bytes)
        return sum(sizes[rank] for rank in self._local_ranks)
