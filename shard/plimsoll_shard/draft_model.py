"""The draft model of speculative decoding, which generates the tokens that a step verifies.

It runs whole on rank 0, so it needs no collectives and puts no limit on the number of shards. Its
tokens stay on the device from one forward pass to the next, and the host never waits for them.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from plimsoll_proto import NO_TOKEN
from plimsoll_proto import shard_pb2 as pb
from plimsoll_shard.config import DraftConfig, ShardConfig
from plimsoll_shard.devices.capture import GraphShape
from plimsoll_shard.devices.device import Device
from plimsoll_shard.devices.transfer import Wait
from plimsoll_shard.distributed.group import Group
from plimsoll_shard.graphs import StepGraphs
from plimsoll_shard.inputs import pack_inputs, unpack_inputs
from plimsoll_shard.kernels.batch import Batch
from plimsoll_shard.memory.commit import commit
from plimsoll_shard.memory.draft_cache import DraftCacheLayout
from plimsoll_shard.memory.pool import Pool
from plimsoll_shard.models.loading import load_model
from plimsoll_shard.sampling.parameters import Row
from plimsoll_shard.sampling.sampler import Sampler


class DraftModel:
    def __init__(self, draft: DraftConfig, device: Device, config: ShardConfig) -> None:
        """Load it, and allocate all that it keeps: its workspace, KV cache and CUDA graphs."""
        kernels, place = device.create_kernels(), device.place
        self._model = load_model(draft.folder, draft.spec, kernels, Group(place))
        self.untuned, self.skip_repeats = kernels.untuned, self._model.skip_repeats
        self._transfer = device.create_transfer()
        self._upload = self._transfer.upload
        self._layout = layout = DraftCacheLayout.of(draft.spec, config.dtype, config.demand)
        self.cache = layout.describe()
        self._pool = self._allocate_pool(device)
        self._vocab_size = draft.spec.vocab_size
        self._logits = torch.zeros(layout.slots, self._vocab_size, device=place)
        # By row of a forward pass: the token that the pass before it sampled.
        self._last_tokens = torch.zeros(kernels.max_rows, dtype=torch.int32, device=place)
        self._graphs = StepGraphs(self._forward, self._transfer, layout.padding_row)
        if self._model.is_capturable and device.graph_shapes:
            self._capture_graphs(device)

    def prefill(self, spans: pb.DraftSpans) -> Wait:
        """Compute confirmed tokens. The result gives the seconds that it took."""
        self._transfer.begin_step()
        self._compute_confirmed(spans)
        return self._transfer.end_step()

    def generate(
        self, starts: pb.DraftSpans, wanted: Sequence[tuple[Row, int]], sampler: Sampler
    ) -> Tensor:
        """Compute each span, and draft so many tokens after it. Return them span after span.

        Each token is sampled as the target model's is at that position, with the same parameters
        and the same random number. So two similar distributions tend to give the same token.
        """
        # With the longest drafts first, each forward pass has the first rows of the one before.
        order = sorted(range(len(wanted)), key=lambda span: -wanted[span][1])
        spans = np.array(starts.spans[:]).reshape(-1, 3)
        last_rows = (spans[:, 2].cumsum() - 1)[order]
        slots, ends = spans[order, 0].tolist(), spans[order, 1:].sum(axis=1).tolist()
        firsts, counts = zip(*(wanted[span] for span in order), strict=True)
        has_penalty = any(row.params.has_penalty for row in firsts)

        hidden = self._compute_confirmed(starts).index_select(0, self._upload(last_rows))
        inputs = self._upload(np.array(starts.token_ids[:], dtype=np.int32)[last_rows])
        drafts = self._last_tokens.new_empty(counts[0], len(order))
        for drafted in range(counts[0]):
            rows = [
                Row(params, n + drafted) for params, n in firsts[: _count_above(counts, drafted)]
            ]
            if drafted:
                inputs = self._last_tokens[: len(rows)]
                hidden = self._decode(slots[: len(rows)], ends, drafted)
            if has_penalty:  # the target's forward pass writes the same places later
                places = np.array([(row.params.slot, row.length - 1) for row in rows]).T.copy()
                target_slots, positions = self._upload(places)
                sampler.history.record(target_slots, positions, inputs)
            tokens = drafts[drafted, : len(rows)]
            sampler.choose(self._compute_logits(hidden, len(rows), sampler), rows, iter(()), tokens)
            # Logits that are not finite give -1. Any real token will do, since it is only a guess.
            self._last_tokens[: len(rows)] = tokens.clamp_(min=0)
        columns = np.argsort(order)
        indexes = [np.arange(n) * len(order) + columns[span] for span, (_, n) in enumerate(wanted)]
        return drafts.view(-1).index_select(0, self._upload(np.concatenate(indexes)))

    def _compute_confirmed(self, confirmed: pb.DraftSpans) -> Tensor:
        spans = confirmed.spans[:]
        spans[0::3] = [self._layout.row(slot, drafted=0) for slot in spans[0::3]]
        # The target model may have more tokens than the draft model has embeddings.
        return self._run(
            spans, [min(each, self._vocab_size - 1) for each in confirmed.token_ids[:]]
        )

    def _decode(self, slots: list[int], ends: list[int], drafted: int) -> Tensor:
        """Compute each slot's `drafted`-th drafted token. Its confirmed ones stop at `ends`."""
        spans = list[int]()
        for slot, end in zip(slots, ends, strict=False):
            spans += self._layout.row(slot, drafted), end + drafted - 1, 1
        return self._run(spans, [NO_TOKEN] * len(slots))

    def _run(self, spans: list[int], token_ids: list[int]) -> Tensor:
        if graph := self._graphs.load(spans, token_ids):
            return graph.replay()
        return self._forward(self._upload(pack_inputs(spans, token_ids)), len(spans) // 3)

    def _forward(self, packed: Tensor, span_count: int) -> Tensor:
        spans, token_ids, slots, positions = unpack_inputs(packed, span_count)
        rows = token_ids.shape[0]
        token_ids = torch.where(token_ids == NO_TOKEN, self._last_tokens[:rows], token_ids)
        return self._model(Batch(rows, spans, token_ids, slots, positions, self._pool.caches))

    def _compute_logits(self, hidden: Tensor, rows: int, sampler: Sampler) -> Tensor:
        """Into the sampler's buffer. The two models may pad their vocabularies differently."""
        logits = sampler.logits[:rows]
        if logits.shape[1] == self._vocab_size:
            self._model.logits(hidden[:rows], logits)
            return logits
        own, shared = self._logits[:rows], min(logits.shape[1], self._vocab_size)
        self._model.logits(hidden[:rows], own)
        logits[:, :shared] = own[:, :shared]
        logits[:, shared:] = -math.inf
        return logits

    def _allocate_pool(self, device: Device) -> Pool:
        layout = self._layout
        memory = device.allocate(layout.pool_bytes)

        def require_free(size: int) -> None:  # a host's OOM killer raises no error
            if device.memory.is_host and device.memory.available() < size:
                raise MemoryError("no room for the draft model's KV cache")

        commit(memory, 1, require_free)
        pool = Pool(layout.page_layout, memory, layout.padding_row + 1, layout.context)
        tables, rows, indexes, pages = np.fromiter(layout.table_entries(), (np.int32, 4)).T
        places = self._upload(pool.entry_indexes(tables, rows, indexes))
        pool.entries[places] = self._upload(pages.copy())
        pool.pad_with_last_pages(layout.padding_row)
        return pool

    @torch.inference_mode()
    def _capture_graphs(self, device: Device) -> None:
        """Once is enough: unlike the target's pool, this cache is never replaced."""
        slots = self._layout.slots
        decodes = _shapes_up_to(GraphShape(slots, slots), device.graph_shapes)
        # After a step, a sequence usually has one or two tokens that this model has not seen.
        mixed = _shapes_up_to(GraphShape(2 * slots, slots), device.graph_shapes)
        shapes = [*decodes, *mixed]
        for shape in shapes:
            self._graphs.warm_up(shape)
        self._graphs.capture(shapes, device.start_graphs(is_permanent=True))


def _shapes_up_to(largest: GraphShape, shapes: Sequence[GraphShape]) -> Iterator[GraphShape]:
    """Those of the same kind, as far as the first that holds it."""
    for shape in shapes:
        if shape.is_decode == largest.is_decode:
            yield shape
        if shape.holds(largest):
            return


def _count_above(counts: Sequence[int], least: int) -> int:
    return sum(count > least for count in counts)
