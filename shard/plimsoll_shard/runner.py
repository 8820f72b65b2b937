"""The model runner: carries out one step's plan. Warmup's steps and the router's take this path.

On a CPU the weights flush the caches in every step, and a torch or numpy call then costs 10 to 50
microseconds. So a decode step makes as few of them as it can.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import accumulate, zip_longest

import numpy as np
import torch
from torch import Tensor

from plimsoll_proto import NO_TOKEN
from plimsoll_proto import shard_pb2 as pb
from plimsoll_shard.config import ShardConfig
from plimsoll_shard.devices.device import Device
from plimsoll_shard.distributed.group import Group
from plimsoll_shard.draft_model import DraftModel
from plimsoll_shard.graphs import StepGraphs
from plimsoll_shard.inputs import pack_inputs, unpack_inputs
from plimsoll_shard.kernels.batch import Batch, ImageTokens
from plimsoll_shard.kernels.operation import Kernels
from plimsoll_shard.memory.pool import Pool
from plimsoll_shard.models.model import Model
from plimsoll_shard.models.skipping import SkippedTime
from plimsoll_shard.models.slot_adapters import SlotAdapters
from plimsoll_shard.sampling.parameters import Row, SequenceParams
from plimsoll_shard.sampling.sampler import Sampler
from plimsoll_shard.sampling.scoring import ScoredRows, write_scores
from plimsoll_shard.vision.encoder import Encoder

# Waits for the device to finish a step. Any thread may call it.
Outcome = Callable[[], pb.StepResult]


class Runner:
    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        device: Device,
        group: Group,
        config: ShardConfig,
        draft_model: DraftModel | None = None,
        encoder: Encoder | None = None,
    ) -> None:
        self.is_capturable = model.is_capturable
        self.layout = config.spec.page_layouts(group.size, config.dtype)[group.rank]
        self._model, self.draft_model = model, draft_model
        self.encoder, self._rotary_offsets = encoder, encoder.rotary_offsets if encoder else None
        self._group = group
        self._memory = device.memory
        self._transfer = transfer = device.create_transfer()
        self._upload = transfer.upload
        self._slots = config.demand.slots
        self._padding_slot = self._slots - 1
        self._last_tokens = torch.zeros(self._slots, dtype=torch.int32, device=kernels.device)
        self._adapters = model.adapters and SlotAdapters(
            model.adapters, self._slots, kernels.device, self._upload
        )
        self.graphs = StepGraphs(self._forward, transfer, self._padding_slot)
        self._params: dict[int, SequenceParams] = {}
        self._slots_with_penalty: set[int] = set()
        # The other ranks get its tokens by broadcast, so their samplers hold no logits or history.
        self._samples = group.rank == 0
        self._sampler = Sampler(kernels, transfer, config.spec.vocab_size if self._samples else 0)
        self._logit_rows = kernels.logit_rows
        self._logits_by_rows = [self._sampler.logits[:rows] for rows in range(self._logit_rows + 1)]
        self.release_pool()

    def ban_tokens(self, tokens: Sequence[int]) -> None:
        self._sampler.ban(tokens)

    @contextmanager
    def skip_repeats(self, skipped: SkippedTime) -> Iterator[None]:
        draft = self.draft_model.skip_repeats(skipped) if self.draft_model else nullcontext()
        encoder = self.encoder.skip_repeats(skipped) if self.encoder else nullcontext()
        with self._model.skip_repeats(skipped), draft, encoder:
            yield

    def use_pool(self, memory: Tensor, swap: Tensor, context: int) -> None:
        """Take these bytes as pages, and allocate block tables and token history for `context`.

        Where there are graphs, their padding rows write to the last pages, which no plan may name.
        """
        self.pool = Pool(self.layout, memory, self._slots, context)
        self.pool.pad_with_last_pages(self._padding_slot)
        self.swap = swap.view(-1, self.layout.page_bytes)
        if self._samples:
            self._sampler.history.resize(self._slots, context)

    def release_pool(self) -> None:
        """And the graphs, which hold its addresses."""
        self.graphs.release()
        nothing = torch.empty(0, dtype=torch.uint8)
        self.use_pool(nothing, nothing, context=0)

    @torch.inference_mode()
    def load_kernels(self, limits: pb.WarmupRequest) -> None:
        """Run the GPU kernels that only some requests reach. It spoils both caches."""
        if self._samples:
            self._sampler.load_kernels(limits)
        if self.encoder:
            self.encoder.load_kernels()
            # One image token alone, of a tile that failed.
            spans = [self._padding_slot, 0, 1]
            images = self.encoder.prepare(
                pb.StepPlan(spans=spans, token_ids=[0], image_rows=np.zeros(2, np.int32).tobytes())
            )
            hidden = self._forward(self._upload(pack_inputs(spans, [0])), 1, images=images)
            self._fail_rows({0}, spans, hidden)

    def run(self, plan: pb.StepPlan, masks: Iterable[bytes] = ()) -> pb.StepResult:
        return self.start(plan, masks)()

    @torch.inference_mode()
    def start(self, plan: pb.StepPlan, masks: Iterable[bytes] = ()) -> Outcome:
        """`masks` is not looked at until the first one is needed, so it may wait for them."""
        self._transfer.begin_step()
        self._apply_changes(plan)
        spans, token_ids = plan.spans[:], plan.token_ids[:]
        wait_for_draft_prefill, drafted = None, None
        if self.draft_model and plan.HasField("draft_prefills"):
            wait_for_draft_prefill = self.draft_model.prefill(plan.draft_prefills)
        images = self.encoder.prepare(plan) if self.encoder else None
        graph = None if images else self.graphs.load(spans, token_ids)
        inputs = graph.inputs if graph else self._upload(pack_inputs(spans, token_ids))
        span_count = graph.shape.spans if graph else len(spans) // 3
        if plan.HasField("draft_starts"):
            drafted = self._fill_in_drafts(plan, unpack_inputs(inputs, span_count).token_ids)
        if graph:
            hidden = graph.replay()
        else:
            needs_history = not self._slots_with_penalty.isdisjoint(spans[0::3])
            hidden = self._forward(inputs, span_count, needs_history, images)
        if images and self.encoder and (failed := self.encoder.failed_rows(plan)):
            self._fail_rows(failed, spans, hidden)
        prompt_scores = [self._score_prompt(hidden, scoring) for scoring in plan.prompt_scorings]
        tokens, scores = None, list[ScoredRows]()
        if plan.sampling_spans:
            tokens = self._transfer.download(self._sample(hidden, plan, iter(masks), scores))
        number, wait = plan.number, self._transfer.end_step()

        def outcome() -> pb.StepResult:
            result = pb.StepResult(number=number, seconds=wait())
            if tokens is not None:
                result.token_ids.extend(tokens.tolist())
            if drafted is not None:
                result.drafted_tokens.extend(drafted.tolist())
            if wait_for_draft_prefill:
                result.draft_prefill_seconds = wait_for_draft_prefill()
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
        if self._samples:
            for start in plan.slot_starts:
                self._params[start.slot] = params = SequenceParams(start)
                self._slots_with_penalty.discard(start.slot)
                if params.has_penalty:
                    self._slots_with_penalty.add(start.slot)
                self._sampler.history.start_slot(start)
        if self._adapters:
            self._adapters.begin_step(plan)
        if changes := plan.table_writes:
            # A slot can change hands within a plan, and a GPU would do both writes at once.
            tables, slots, indexes, pages = np.frombuffer(changes, np.int32).reshape(-1, 4)[::-1].T
            places = self.pool.entry_indexes(tables, slots, indexes)
            places, latest = np.unique(places, return_index=True)
            writes = self._upload(np.stack((places, pages[latest])))
            self.pool.entries[writes[0]] = writes[1].int()

    def _fill_in_drafts(self, plan: pb.StepPlan, token_ids: Tensor) -> Tensor:
        """Replace the placeholders with the draft model's tokens, and download a copy of those."""
        spans, rows, wanted = plan.spans[:], list[int](), list[tuple[Row, int]]()
        ends = list(accumulate(spans[2::3]))
        for span, count in zip(plan.sampling_spans[:], plan.drafts[:], strict=True):
            slot, start, length = spans[3 * span : 3 * span + 3]
            rows += range(ends[span] - count, ends[span])
            if count and self.draft_model:
                wanted.append((Row(self._params[slot], start + length - count), count))
        if self.draft_model:
            tokens = self.draft_model.generate(plan.draft_starts, wanted, self._sampler)
        else:
            tokens = token_ids.new_empty(len(rows))
        self._group.broadcast(tokens)
        token_ids.index_copy_(0, self._upload(np.array(rows)), tokens)
        return self._transfer.download(tokens)

    def _forward(
        self,
        packed: Tensor,
        span_count: int,
        needs_history: bool = True,
        images: ImageTokens | None = None,
    ) -> Tensor:
        spans, token_ids, slots, positions = unpack_inputs(packed, span_count)
        last_tokens = self._last_tokens.index_select(0, slots)
        token_ids = torch.where(token_ids == NO_TOKEN, last_tokens, token_ids)
        if self._samples and needs_history:
            self._sampler.history.record(slots, positions, token_ids)
        if self._adapters:
            self._adapters.begin_forward(slots)
        inputs = spans, token_ids, slots, positions, self.pool.caches, images, self._rotary_offsets
        return self._model(Batch(token_ids.shape[0], *inputs))

    def _fail_rows(self, rows: set[int], spans: list[int], hidden: Tensor) -> None:
        """Give NaN logits to whatever follows these rows, now or from the prefix cache.

        NaN in the forward pass itself could also reach the rows before them, whose blocks other
        sequences may share.
        """
        first_row = 0
        for slot, start, length in zip(spans[0::3], spans[1::3], spans[2::3], strict=True):
            if own := rows.intersection(range(first_row, first_row + length)):
                self.pool.fill_with_nan(slot, start + min(own) - first_row)
                hidden[min(own) : first_row + length] = torch.nan
            first_row += length

    def _score_prompt(self, hidden: Tensor, scoring: pb.PromptScoring) -> list[ScoredRows]:
        scores = []
        for first in range(0, len(scoring.token_ids), self._logit_rows):
            token_ids = scoring.token_ids[first : first + self._logit_rows]
            rows = range(scoring.first_row + first, scoring.first_row + first + len(token_ids))
            logits = self._compute_logits(hidden.narrow(0, rows.start, len(rows)), rows)
            if self._samples:
                scores += self._sampler.score(logits, token_ids, scoring.top_tokens, first)
        return scores

    def _sample(
        self, hidden: Tensor, plan: pb.StepPlan, masks: Iterator[bytes], scores: list[ScoredRows]
    ) -> Tensor:
        rows, slots, lengths = zip(*_sampled_rows(plan), strict=True)
        if rows[-1] >= len(rows):  # in a decode step, they are all the rows there are
            hidden = hidden.index_select(0, self._upload(np.array(rows)))
        tokens = self._last_tokens.new_empty(len(rows))
        for first in range(0, len(rows), self._logit_rows):
            part = slice(first, min(first + self._logit_rows, len(rows)))
            logits = self._compute_logits(_slice_rows(hidden, part), rows[part])
            if self._samples:
                owners = list(map(Row, map(self._params.__getitem__, slots[part]), lengths[part]))
                scores += self._sampler.sample(
                    logits, owners, masks, _slice_rows(tokens, part), first
                )
        self._group.broadcast(tokens)
        # A sequence whose logits failed may have a step in flight, which needs some token.
        self._last_tokens.index_copy_(0, self._upload(np.array(slots)), tokens.clamp(min=0))
        return tokens

    def _compute_logits(self, hidden: Tensor, rows: Sequence[int]) -> Tensor:
        """`hidden` has these rows of the step."""
        if self._adapters:
            self._adapters.begin_logits(rows)
        logits = self._logits_by_rows[hidden.shape[0]]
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


def _slice_rows(tensor: Tensor, part: slice) -> Tensor:
    return tensor if (part.start, part.stop) == (0, tensor.shape[0]) else tensor[part]


def _pairs(copies: Iterable[pb.PageCopy]) -> list[tuple[int, int]]:
    return [(copy.device_page, copy.host_page) for copy in copies]
