"""Carries out one step plan. Warmup's steps and the router's take this same path."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, zip_longest

import numpy as np
import torch
from torch import Tensor

from plimsoll_proto import NO_TOKEN
from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.sizes import ceil_div
from plimsoll_shard.config import BLOCK_TOKENS, LOGIT_ROWS, Demand
from plimsoll_shard.devices.device import Device
from plimsoll_shard.distributed.group import Group
from plimsoll_shard.graphs import DecodeGraphs
from plimsoll_shard.inputs import Integers, pack_inputs, unpack_inputs
from plimsoll_shard.kernels.backend import Backend, Batch
from plimsoll_shard.memory.pool import BlockShape, Pool
from plimsoll_shard.models.model import Model
from plimsoll_shard.sampling.options import Options, Row
from plimsoll_shard.sampling.sampler import Sampler
from plimsoll_shard.sampling.scoring import ScoredRows, write_scores
from plimsoll_shard.spec.model import ModelSpec
from plimsoll_shard.spec.partition import partition

# Waits for the device to finish a step. Any thread may call it.
Outcome = Callable[[], pb.StepResult]


class Runner:
    def __init__(
        self,
        model: Model,
        shape: ModelSpec,
        backend: Backend,
        device: Device,
        group: Group,
        demand: Demand,
    ) -> None:
        self.vocab_size = shape.vocab_size
        self.is_capturable = model.is_capturable and backend.is_capturable
        kv_heads = len(partition(shape, group.size, group.rank).kv_heads)
        elements = backend.block_elements(shape.head_size)
        self.block_shape = BlockShape(shape.layers, kv_heads, elements, backend.dtype)
        self._model, self._settle = model, backend.settle
        self._group = group
        self._memory = device.memory
        self._transfer = transfer = device.create_transfer(self.block_shape)
        self._upload = transfer.upload
        # The last slot is that of the rows that pad a graph's batch.
        slots, width = demand.batch_size + 1, ceil_div(demand.longest_context, BLOCK_TOKENS)
        self._block_tables = torch.zeros(slots, width, dtype=torch.int32, device=backend.device)
        self._last_tokens = torch.zeros(slots, dtype=torch.int32, device=backend.device)
        self.graphs = DecodeGraphs(self._forward, transfer, padding_slot=demand.batch_size)
        self._options: dict[int, Options] = {}
        # Only rank 0 samples.
        logit_columns = shape.vocab_size if group.rank == 0 else 0
        self._logits = torch.zeros(LOGIT_ROWS, logit_columns, device=backend.device)
        self._sampler = Sampler(backend, transfer, self._read_pasts, logit_columns)
        self.release_pools()

    def ban_tokens(self, tokens: Sequence[int]) -> None:
        self._sampler.ban(tokens)

    def use_pool(self, pool: Pool) -> None:
        """Padding rows write to its last block, so where there are graphs no plan may name that."""
        self.pool = pool
        self._block_tables[-1].fill_(pool.blocks - 1)

    def release_pools(self) -> None:
        self.graphs.release()
        self.pool = Pool(self.block_shape, torch.empty(0, dtype=torch.uint8))
        # A row of bytes for each block.
        self.swap = torch.empty(0, self.block_shape.bytes, dtype=torch.uint8)

    def run(self, plan: pb.StepPlan, masks: Iterable[bytes] = ()) -> pb.StepResult:
        return self.start(plan, masks)()

    @torch.inference_mode()
    def start(self, plan: pb.StepPlan, masks: Iterable[bytes] = ()) -> Outcome:
        """`masks` is not looked at until the first one is needed, so it may wait for them."""
        self._transfer.begin_step()
        self._apply_changes(plan)
        spans, token_ids = _integers(plan.spans).reshape(-1, 3), _integers(plan.token_ids)
        residual = self.graphs.run(spans, token_ids)
        if residual is None:
            inputs = self._upload(pack_inputs(spans, token_ids))
            residual = self._forward(inputs, len(spans), plan.crowds_experts)
        prompt_scores = [self._score_prompt(residual, scoring) for scoring in plan.prompt_scorings]
        tokens, scores = None, list[ScoredRows]()
        if plan.sampling_spans:
            tokens = self._transfer.download(self._sample(residual, plan, iter(masks), scores))
        number, wait = plan.number, self._transfer.end_step()

        def outcome() -> pb.StepResult:
            result = pb.StepResult(number=number, seconds=wait())
            if tokens is not None:
                result.token_ids.extend(tokens.tolist())
            if scores:
                write_scores(scores, result.scores)
            for parts in prompt_scores:
                write_scores(parts, result.prompt_scores.add())
            if not self._memory.is_host:
                result.device_headroom = self._memory.headroom()
            return result

        return outcome

    def _apply_changes(self, plan: pb.StepPlan) -> None:
        if plan.swap_out:
            self._transfer.swap_out(self.pool, self.swap, _pairs(plan.swap_out))
        if plan.swap_in:
            self._transfer.swap_in(self.pool, self.swap, _pairs(plan.swap_in))
        if self._group.rank == 0:
            for start in plan.slot_starts:
                self._options[start.slot] = Options(start)
        if plan.table_writes:
            # A slot can change hands within a plan, and a GPU would do both writes at once.
            latest_first = _integers(plan.table_writes).reshape(-1, 3)[::-1]
            slots, indexes, blocks = latest_first.astype(np.int64).T
            places = slots * self._block_tables.shape[1] + indexes
            places, firsts = np.unique(places, return_index=True)
            writes = self._upload(np.stack((places, blocks[firsts])))
            self._block_tables.view(-1)[writes[0]] = writes[1].int()

    def _forward(self, packed: Tensor, span_count: int, crowds_experts: bool = False) -> Tensor:
        spans, token_ids, slots, positions, indexes, offsets = unpack_inputs(packed, span_count)
        last_tokens = self._last_tokens.index_select(0, slots)
        token_ids = torch.where(token_ids == NO_TOKEN, last_tokens, token_ids)
        self.pool.token_ids[self._block_tables[slots, indexes], offsets] = token_ids
        rotation = self._model.rotary(positions)
        batch = Batch(spans, self._block_tables, positions, rotation, crowds_experts)
        residual = self._model(token_ids, batch, self.pool.layers)
        self._settle()
        return residual

    def _score_prompt(self, residual: Tensor, scoring: pb.PromptScoring) -> list[ScoredRows]:
        scores = []
        for first in range(0, len(scoring.token_ids), LOGIT_ROWS):
            token_ids = scoring.token_ids[first : first + LOGIT_ROWS]
            logits = self._project(residual.narrow(0, scoring.first_row + first, len(token_ids)))
            if self._group.rank == 0:
                scores += self._sampler.score(logits, token_ids, scoring.top_tokens, first)
        return scores

    def _sample(
        self, residual: Tensor, plan: pb.StepPlan, masks: Iterator[bytes], scores: list[ScoredRows]
    ) -> Tensor:
        rows, slots, lengths = zip(*_sampled_rows(plan), strict=True)
        if rows[-1] >= len(rows):  # in a decode step, they are all the rows there are
            residual = residual.index_select(0, self._upload(np.array(rows)))
        tokens = self._last_tokens.new_empty(len(rows))
        for first in range(0, len(rows), LOGIT_ROWS):
            part = slice(first, min(first + LOGIT_ROWS, len(rows)))
            logits = self._project(residual[part])
            if self._group.rank == 0:
                owners = list(map(Row, map(self._options.__getitem__, slots[part]), lengths[part]))
                scores += self._sampler.sample(logits, owners, masks, tokens[part], first)
        self._group.broadcast(tokens)
        # A sequence whose logits failed may have a step in flight, which needs some token.
        self._last_tokens.index_copy_(0, self._upload(np.array(slots)), tokens.clamp(min=0))
        return tokens

    def _read_pasts(self, slots: Tensor, length: int) -> Tensor:
        blocks = self._block_tables[slots, : ceil_div(length, BLOCK_TOKENS)]
        # Past a sequence's end, its table may still name a block of a pool that warmup gave up.
        return self.pool.token_ids[blocks.clamp_(max=self.pool.blocks - 1)].flatten(1)

    def _project(self, residual: Tensor) -> Tensor:
        logits = self._logits[: len(residual)]
        self._model.logits(residual, logits)
        return logits


def _sampled_rows(plan: pb.StepPlan) -> list[tuple[int, int, int]]:
    """Of each row that is sampled: its index, its slot, and the count of tokens up to it."""
    spans = plan.spans[:]
    slots, starts, lengths = spans[0::3], spans[1::3], spans[2::3]
    ends = list(accumulate(lengths))
    return [
        (ends[span] - 1 - back, slots[span], starts[span] + lengths[span] - back)
        for span, drafts in zip_longest(plan.sampling_spans[:], plan.drafts[:], fillvalue=0)
        for back in range(drafts, -1, -1)
    ]


def _integers(values: Sequence[int]) -> Integers:
    return np.array(values[:], dtype=np.int32)


def _pairs(copies: Iterable[pb.BlockCopy]) -> list[tuple[int, int]]:
    return [(copy.device_block, copy.host_block) for copy in copies]
