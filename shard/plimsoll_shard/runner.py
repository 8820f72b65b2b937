"""Carries out one step plan. Warmup's steps and the router's take this same path."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, zip_longest

import numpy as np
import torch
from torch import Tensor

from plimsoll_proto import NO_TOKEN
from plimsoll_proto import shard_pb2 as pb
from plimsoll_shard.config import ShardConfig
from plimsoll_shard.devices.device import Device
from plimsoll_shard.distributed.group import Group
from plimsoll_shard.graphs import DecodeGraphs
from plimsoll_shard.inputs import Integers, pack_inputs, unpack_inputs
from plimsoll_shard.kernels.batch import Batch
from plimsoll_shard.kernels.operation import Kernels
from plimsoll_shard.memory.pool import Pool
from plimsoll_shard.models.model import Model
from plimsoll_shard.sampling.options import Options, Row
from plimsoll_shard.sampling.sampler import Sampler
from plimsoll_shard.sampling.scoring import ScoredRows, write_scores
from plimsoll_shard.spec.workspace import LOGIT_ROWS

# Waits for the device to finish a step. Any thread may call it.
Outcome = Callable[[], pb.StepResult]


class Runner:
    def __init__(
        self, model: Model, kernels: Kernels, device: Device, group: Group, config: ShardConfig
    ) -> None:
        self.vocab_size = config.spec.vocab_size
        self.is_capturable = model.is_capturable
        self.layout = config.spec.page_layouts(group.size, config.dtype)[group.rank]
        self._model = model
        self._group = group
        self._memory = device.memory
        self._transfer = transfer = device.create_transfer()
        self._upload = transfer.upload
        # The last slot is that of the rows that pad a graph's batch.
        self._padding_slot = config.demand.batch_size
        self._slots = self._padding_slot + 1
        self._last_tokens = torch.zeros(self._slots, dtype=torch.int32, device=kernels.device)
        self.graphs = DecodeGraphs(self._forward, transfer, self._padding_slot)
        self._options: dict[int, Options] = {}
        # Only rank 0 samples.
        logit_columns = self.vocab_size if group.rank == 0 else 0
        self._logits = torch.zeros(LOGIT_ROWS, logit_columns, device=kernels.device)
        self._sampler = Sampler(kernels, transfer, self._read_pasts, logit_columns)
        self.release_pools()

    def ban_tokens(self, tokens: Sequence[int]) -> None:
        self._sampler.ban(tokens)

    def use_pool(self, memory: Tensor, context: int) -> None:
        """Padding rows write to its last pages, so where there are graphs no plan may name them."""
        self.pool = Pool(self.layout, memory, self._slots, context)
        self.pool.pad_with_last_pages(self._padding_slot)
        self._history = torch.zeros(self._slots, context, dtype=torch.int32, device=memory.device)

    def release_pools(self) -> None:
        self.graphs.release()
        self.use_pool(torch.empty(0, dtype=torch.uint8), 1)
        self.swap = torch.empty(0, self.layout.page_bytes, dtype=torch.uint8)

    def run(self, plan: pb.StepPlan, masks: Iterable[bytes] = ()) -> pb.StepResult:
        return self.start(plan, masks)()

    @torch.inference_mode()
    def start(self, plan: pb.StepPlan, masks: Iterable[bytes] = ()) -> Outcome:
        """`masks` is not looked at until the first one is needed, so it may wait for them."""
        self._transfer.begin_step()
        self._apply_changes(plan)
        spans, token_ids = _integers(plan.spans).reshape(-1, 3), _integers(plan.token_ids)
        hidden = self.graphs.run(spans, token_ids)
        if hidden is None:
            inputs = self._upload(pack_inputs(spans, token_ids))
            hidden = self._forward(inputs, len(spans))
        prompt_scores = [self._score_prompt(hidden, scoring) for scoring in plan.prompt_scorings]
        tokens, scores = None, list[ScoredRows]()
        if plan.sampling_spans:
            tokens = self._transfer.download(self._sample(hidden, plan, iter(masks), scores))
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
            self._transfer.swap_out(self.pool.pages, self.swap, _pairs(plan.swap_out))
        if plan.swap_in:
            self._transfer.swap_in(self.pool.pages, self.swap, _pairs(plan.swap_in))
        if self._group.rank == 0:
            for start in plan.slot_starts:
                self._options[start.slot] = Options(start)
                if start.token_history:
                    tokens = np.frombuffer(bytearray(start.token_history), np.int32)
                    self._history[start.slot, : len(tokens)] = self._upload(tokens)
        if plan.table_writes:
            # A slot can change hands within a plan, and a GPU would do both writes at once.
            tables, slots, indexes, pages = _integers(plan.table_writes).reshape(-1, 4)[::-1].T
            places = self.pool.entry_indexes(tables, slots, indexes)
            places, latest = np.unique(places, return_index=True)
            writes = self._upload(np.stack((places, pages[latest])))
            self.pool.entries[writes[0]] = writes[1].int()

    def _forward(self, packed: Tensor, span_count: int) -> Tensor:
        spans, token_ids, slots, positions = unpack_inputs(packed, span_count)
        last_tokens = self._last_tokens.index_select(0, slots)
        token_ids = torch.where(token_ids == NO_TOKEN, last_tokens, token_ids)
        self._history[slots, positions] = token_ids
        return self._model(
            Batch(len(token_ids), spans, token_ids, slots, positions, self.pool.caches)
        )

    def _score_prompt(self, hidden: Tensor, scoring: pb.PromptScoring) -> list[ScoredRows]:
        scores = []
        for first in range(0, len(scoring.token_ids), LOGIT_ROWS):
            token_ids = scoring.token_ids[first : first + LOGIT_ROWS]
            logits = self._project(hidden.narrow(0, scoring.first_row + first, len(token_ids)))
            if self._group.rank == 0:
                scores += self._sampler.score(logits, token_ids, scoring.top_tokens, first)
        return scores

    def _sample(
        self, hidden: Tensor, plan: pb.StepPlan, masks: Iterator[bytes], scores: list[ScoredRows]
    ) -> Tensor:
        rows, slots, lengths = zip(*_sampled_rows(plan), strict=True)
        if rows[-1] >= len(rows):  # in a decode step, they are all the rows there are
            hidden = hidden.index_select(0, self._upload(np.array(rows)))
        tokens = self._last_tokens.new_empty(len(rows))
        for first in range(0, len(rows), LOGIT_ROWS):
            part = slice(first, min(first + LOGIT_ROWS, len(rows)))
            logits = self._project(hidden[part])
            if self._group.rank == 0:
                owners = list(map(Row, map(self._options.__getitem__, slots[part]), lengths[part]))
                scores += self._sampler.sample(logits, owners, masks, tokens[part], first)
        self._group.broadcast(tokens)
        # A sequence whose logits failed may have a step in flight, which needs some token.
        self._last_tokens.index_copy_(0, self._upload(np.array(slots)), tokens.clamp(min=0))
        return tokens

    def _read_pasts(self, slots: Tensor, length: int) -> Tensor:
        return self._history[slots, :length]

    def _project(self, hidden: Tensor) -> Tensor:
        logits = self._logits[: len(hidden)]
        self._model.logits(hidden, logits)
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


def _pairs(copies: Iterable[pb.PageCopy]) -> list[tuple[int, int]]:
    return [(copy.device_page, copy.host_page) for copy in copies]
