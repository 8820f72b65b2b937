"""Carries out one step plan. Warmup's steps and the router's take this same path."""

import time
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from plimsoll_proto import NO_TOKEN
from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.sizes import ceil_div
from plimsoll_shard.config import BLOCK_TOKENS, LOGIT_ROWS, Demand
from plimsoll_shard.group import Group
from plimsoll_shard.memory.pool import BlockShape, Pool
from plimsoll_shard.models.architecture import Architecture
from plimsoll_shard.models.llama import Llama
from plimsoll_shard.models.partition import partition
from plimsoll_shard.ops.backend import Backend, Batch
from plimsoll_shard.sampling import Options, Sampler

Integers = NDArray[np.int32]


class Runner:
    def __init__(
        self, model: Llama, shape: Architecture, backend: Backend, group: Group, demand: Demand
    ) -> None:
        self.vocab_size = shape.vocab_size
        kv_heads = len(partition(shape, group.size, group.rank).kv_heads)
        elements = backend.block_elements(shape.head_size)
        self.block_shape = BlockShape(shape.layers, kv_heads, elements, backend.dtype)
        self.release_pools()
        self._model = model
        self._group = group
        self._device = device = backend.device
        table_shape = demand.batch_size, ceil_div(demand.longest_context, BLOCK_TOKENS)
        self._block_tables = torch.zeros(table_shape, dtype=torch.int32, device=device)
        self._last_tokens = torch.zeros(demand.batch_size, dtype=torch.int32, device=device)
        self._options: dict[int, Options] = {}
        # Only rank 0 samples.
        logit_columns = shape.vocab_size if group.rank == 0 else 0
        self._logits = torch.zeros(LOGIT_ROWS, logit_columns, device=device)
        self._sampler = Sampler(backend, logit_columns)

    def release_pools(self) -> None:
        self.pool = self.swap = Pool(self.block_shape, torch.empty(0, dtype=torch.uint8))

    @torch.inference_mode()
    def run(self, plan: pb.StepPlan, masks: Iterable[bytes] = ()) -> pb.StepResult:
        """`masks` is not looked at until the first one is needed, so it may wait for them."""
        began = time.perf_counter()
        result = pb.StepResult(number=plan.number)
        self._apply_changes(plan)
        spans = np.array(plan.spans[:], dtype=np.int32).reshape(-1, 3)
        residual = self._forward(spans, np.array(plan.token_ids[:], dtype=np.int32))
        for scoring in plan.prompt_scorings:
            self._score_prompt(residual, scoring, result.prompt_scores.add())
        if sampling := plan.sampling_spans[:]:
            last_rows = spans[:, 2].cumsum()[sampling] - 1
            self._sample(residual, last_rows, spans[sampling], iter(masks), result)
        result.seconds = time.perf_counter() - began
        return result

    def _apply_changes(self, plan: pb.StepPlan) -> None:
        for copy in plan.swap_out:
            self.swap.copy_block(copy.host_block, self.pool, copy.device_block)
        for copy in plan.swap_in:
            self.pool.copy_block(copy.device_block, self.swap, copy.host_block)
        if self._group.rank == 0:
            for start in plan.slot_starts:
                self._options[start.slot] = Options(start, self._device)
        if plan.table_writes:
            writes = self._tensor(np.array(plan.table_writes[:], dtype=np.int32).reshape(-1, 3))
            self._block_tables[writes[:, 0], writes[:, 1]] = writes[:, 2]

    def _forward(self, spans: Integers, sent_ids: Integers) -> Tensor:
        slots, starts, lengths = spans.T
        first_rows = lengths.cumsum() - lengths
        row_slots = self._tensor(slots.repeat(lengths))
        positions = np.arange(len(sent_ids)) + (starts - first_rows).repeat(lengths)
        indexes, offsets = map(self._tensor, np.divmod(positions, BLOCK_TOKENS))

        token_ids = self._tensor(sent_ids)
        token_ids = torch.where(token_ids == NO_TOKEN, self._last_tokens[row_slots], token_ids)
        self.pool.token_ids[self._block_tables[row_slots, indexes], offsets] = token_ids
        rotation = self._model.rotary(self._tensor(positions))
        batch = Batch(self._tensor(spans), self._block_tables, rotation)
        return self._model(token_ids, batch, self.pool.layers)

    def _score_prompt(self, residual: Tensor, scoring: pb.PromptScoring, out: pb.Scores) -> None:
        for first in range(0, len(scoring.token_ids), LOGIT_ROWS):
            token_ids = scoring.token_ids[first : first + LOGIT_ROWS]
            logits = self._project(residual.narrow(0, scoring.first_row + first, len(token_ids)))
            if self._group.rank == 0:
                for row, token in zip(logits, token_ids, strict=True):
                    self._sampler.score(row, token, scoring.top_tokens, out)

    def _sample(
        self,
        residual: Tensor,
        rows: Integers,
        spans: Integers,
        masks: Iterator[bytes],
        result: pb.StepResult,
    ) -> None:
        tokens = torch.empty(len(rows), dtype=torch.int32, device=self._device)
        for first in range(0, len(rows), LOGIT_ROWS):
            part = slice(first, first + LOGIT_ROWS)
            logits = self._project(residual[self._tensor(rows[part])])
            if self._group.rank == 0:
                self._choose(logits, spans[part].tolist(), masks, tokens[part], result.scores)
        self._group.broadcast(tokens)
        # A sequence whose logits failed may have a step in flight, which needs some token.
        self._last_tokens[self._tensor(spans[:, 0])] = tokens.clamp(min=0)
        result.token_ids.extend(tokens.tolist())

    def _choose(
        self,
        logits: Tensor,
        spans: list[list[int]],
        masks: Iterator[bytes],
        out: Tensor,
        scores: pb.Scores,
    ) -> None:
        rows = [(self._options[slot], start + length) for slot, start, length in spans]

        def read_past(index: int) -> Tensor:
            slot, length = spans[index][0], rows[index][1]
            blocks = self._block_tables[slot, : ceil_div(length, BLOCK_TOKENS)]
            return self.pool.token_ids[blocks].flatten()[:length]

        self._sampler.sample(logits, rows, read_past, masks, out, scores)

    def _project(self, residual: Tensor) -> Tensor:
        logits = self._logits[: len(residual)]
        self._model.logits(residual, logits)
        return logits

    def _tensor(self, array: NDArray[np.integer]) -> Tensor:
        return torch.from_numpy(array).to(self._device)
