"""Warmup's dummy batches: the costliest steps that a router can legally send.

They are ordinary plans, so they take the same path through the shard as real traffic does. What
makes a step costly is stated by the layers (`spec.costly_input`) and by sampling (`sampling.cost`).
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from plimsoll_proto import MAX_HISTORY_TOKENS, TABLE_WRITE_BYTES
from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.cache_groups import STATE_BLOCKS, most_table_writes
from plimsoll_proto.sizes import ceil_div, powers_of_two
from plimsoll_shard.config import ShardConfig
from plimsoll_shard.devices.capture import GraphShape
from plimsoll_shard.memory.worst_drafts import add_draft_model_work
from plimsoll_shard.memory.worst_images import add_encoder_work, add_image_rows
from plimsoll_shard.sampling.cost import costliest_filtering, costliest_parameters
from plimsoll_shard.spec.cache import BLOCK_TOKENS
from plimsoll_shard.spec.layers.base import CostlyInput
from plimsoll_shard.spec.partition import share
from plimsoll_shard.spec.workspace import logit_rows

# Any token would do, but the embedding of token 0 is often all zeros, for padding.
_REPEATED_TOKEN = 1
# Attention takes its keys in tiles, so its memory has stopped growing once a chunk has this many
# tokens before it. That is several tiles of any back end.
FLAT_CONTEXT = 4096


def count_tables(groups: Sequence[pb.CacheGroup]) -> int:
    """How many block tables a slot has. It is also the pages in one block of every group."""
    return sum(group.pages_per_block for group in groups)


def dummy_table_writes(
    groups: Sequence[pb.CacheGroup], slot: int, positions: range, blocks: int
) -> bytes:
    """Block tables with which a slot can compute `positions`, given `blocks` blocks of each group.

    Any number of blocks will do, since the tables wrap around. No page is in two tables, so no
    layer reads another's bytes, which might be NaN in its own dtype and cut the step short.
    """
    writes, table, tables = list[int](), 0, count_tables(groups)
    for group in groups:
        first = max(0, positions.start + 1 - group.window) if group.window else 0
        indexes = range(first // BLOCK_TOKENS, ceil_div(positions.stop, BLOCK_TOKENS))
        for _ in range(group.pages_per_block):
            for index in range(STATE_BLOCKS) if group.kind == pb.CACHE_KIND_STATE else indexes:
                writes += table, slot, index, (slot + index) % blocks * tables + table
            table += 1
    return array("i", writes).tobytes()


class WorstSteps:
    """The dummy plans for one size of pool and context. Each is built just before it runs."""

    def __init__(
        self,
        config: ShardConfig,
        request: pb.WarmupRequest,
        groups: Sequence[pb.CacheGroup],
        *,
        pages: int,
        context: int,
        swap_pages: int = 0,
        is_first_run: bool = False,
    ) -> None:
        """A first run only has to take each code path once, and reads all weights in each step."""
        self._demand, self._vocab_size = config.demand, config.spec.vocab_size
        self._config, self._is_first_run = config, is_first_run
        self._costly_input = config.spec.costly_input
        # Slots take these in turn, so the longest chunk has the adapter with the most ranks.
        ranks = [sum(x.padded_rank for x in each.modules.values()) for each in config.spec.adapters]
        self._adapters = sorted(range(1, len(ranks) + 1), key=lambda x: -ranks[x - 1]) or [0]
        self._costliest = costliest_parameters(request, self._vocab_size)
        self._unrestricted = costliest_filtering(request, self._vocab_size)
        self._groups, self._blocks = groups, pages // count_tables(groups)
        self._context, self._swap_pages = context, swap_pages
        self._chunk_end = context
        self._builders: list[Callable[[], pb.StepPlan]] = [self._longest_chunk, self._widest_batch]
        if not is_first_run:
            self._builders.insert(1, self._most_candidates)
        if CostlyInput.REPEATED_TOKEN in self._costly_input:
            self._builders.append(self._repeated_token)
        if self._demand.draft_tokens:
            self._builders.append(self._most_drafts)
        if self._demand.draft_slots:
            self._builders.append(partial(self._draft_model_step, self._demand.step_tokens))

    def add_each_size(self, graph_shapes: Sequence[GraphShape]) -> None:
        """Add decodes and prefills of each power of two, and a step for each CUDA graph.

        A GPU picks kernels by a step's size, and each kernel or graph takes memory at its first
        use.
        """
        powers = powers_of_two(self._demand.step_tokens)
        batches = [*powers, *(shape.rows for shape in graph_shapes if shape.is_decode)]
        decodes = sorted({min(size, self._demand.batch_size) for size in batches})
        prefills = sorted({*powers, *(shape.rows for shape in graph_shapes if not shape.is_decode)})
        self._builders += [partial(self._plan, [range(1)] * size) for size in decodes]
        self._builders += [partial(self._plan, self._new_prompts(size)) for size in prefills]
        if self._demand.draft_slots:
            self._builders += [partial(self._draft_model_step, size) for size in powers]

    def shorten_chunk(self) -> float:
        """Have the largest prefill chunk start no later than FLAT_CONTEXT.

        Return how many times as many keys it would read at the end of the context. The widest batch
        still has a row there, and all else that grows with the context.
        """
        self._chunk_end = min(self._context, FLAT_CONTEXT + self._demand.step_tokens)
        half = min(self._demand.step_tokens, self._context) / 2
        return (self._context - half) / (self._chunk_end - half)

    def __len__(self) -> int:
        return len(self._builders)

    def __iter__(self) -> Iterator[tuple[pb.StepPlan, pb.StepMasks]]:
        """Each plan, with grammar masks that allow every token."""
        mask = b"\xff" * ceil_div(self._vocab_size, 8)
        for build in self._builders:
            plan = build()
            yield plan, pb.StepMasks(masks=[mask] * len(plan.slot_starts))

    def _longest_chunk(self) -> pb.StepPlan:
        """One prefill chunk that takes the whole token budget, at the end of the context."""
        length = min(self._demand.step_tokens, self._context)
        end = self._chunk_end if CostlyInput.LONG_CONTEXT in self._costly_input else length
        plan = self._with_prompt_logprobs(self._plan([range(end - length, end)], self._costliest))
        if self._config.spec.vision and self._demand.batch_size == 1:
            add_image_rows(plan, self._config)  # the widest batch has only one row
        return plan

    def _most_candidates(self) -> pb.StepPlan:
        """As many rows as are sampled at once, each of which filters the whole vocabulary."""
        rows = min(self._demand.batch_size, logit_rows(self._config.gpu is not None))
        return self._plan([range(1)] * rows, self._unrestricted)

    def _widest_batch(self) -> pb.StepPlan:
        """A sequence in every slot, with what is left of the token budget spent on prompts.

        Only one is at the end of the context. The penalties pad short histories to the longest, so
        that takes as much memory as many long sequences would, and far less time.
        """
        context, batch_size = self._context, self._demand.batch_size
        spans, left = [range(context - 1, context)], self._demand.step_tokens - batch_size
        for _ in range(batch_size - 1):
            spans.append(range(1 + min(left, context - 1)))
            left -= len(spans[-1]) - 1
        plan = self._with_prompt_logprobs(self._plan(spans, self._costliest))
        self._add_most_bookkeeping(plan)
        if self._config.spec.vision:
            add_encoder_work(plan, self._config)
            if self._is_first_run:  # the tower had its own as it loaded
                plan.ClearField("tiles")
        return plan

    def _repeated_token(self) -> pb.StepPlan:
        """New prompts of one repeated token. All rows are alike, so they go to the same experts.

        The prompts are as short as can be, for models in which a row also depends on its position.
        """
        tokens, slots = range(self._demand.step_tokens), self._demand.batch_size
        lengths = [len(share(tokens, slots, slot)) for slot in range(slots)]
        plan = self._plan([range(min(length, self._context)) for length in lengths])
        plan.token_ids[:] = [_REPEATED_TOKEN] * len(plan.token_ids)
        plan.ClearField("sampling_spans")
        return plan

    def _most_drafts(self) -> pb.StepPlan:
        """Each drafted token is sampled and scored, so this has the most rows of logits."""
        return self._with_drafts(self._demand.batch_size, self._demand.draft_tokens)

    def _draft_model_step(self, tokens: int) -> pb.StepPlan:
        """The draft model prefills so many tokens, and drafts for as many sequences as it can."""
        demand = self._demand
        # As in the router, a wider batch has shorter drafts.
        sequences = max(1, min(demand.draft_slots, tokens, demand.step_tokens // 2))
        longest = min(demand.draft_tokens, demand.step_tokens // sequences - 1)
        plan = self._with_drafts(sequences, longest)
        add_draft_model_work(plan, self._config, tokens)
        return plan

    def _with_drafts(self, sequences: int, draft_tokens: int) -> pb.StepPlan:
        """As many of these sequences as fit in a step, each with a draft."""
        length = min(1 + draft_tokens, self._context, self._demand.step_tokens)
        count = min(sequences, self._demand.step_tokens // length)
        unmasked = pb.Sampling()
        unmasked.CopyFrom(self._costliest)
        unmasked.is_masked = False  # a sequence with a grammar has no drafts
        plan = self._plan([range(length)] * count, unmasked)
        plan.drafts.extend([length - 1] * count)
        return plan

    def _add_most_bookkeeping(self, plan: pb.StepPlan) -> None:
        """As much token history, and as many table writes and swaps, as a plan can carry."""
        context, demand = self._context, self._demand
        # The router stops admitting sequences at this limit, so the last one can pass it.
        left = MAX_HISTORY_TOKENS + context
        for start in plan.slot_starts:
            start.token_history = (array("i", [_REPEATED_TOKEN]) * min(left, context)).tobytes()
            left -= min(left, context)
        writes = most_table_writes(
            self._groups, BLOCK_TOKENS, context, demand.step_tokens, demand.batch_size
        )
        missing = writes - len(plan.table_writes) // TABLE_WRITE_BYTES
        plan.table_writes += plan.table_writes[:TABLE_WRITE_BYTES] * missing
        # A plan can copy each page of swap space once in each direction, and each swap-in needs a
        # table write.
        copy = pb.PageCopy(device_page=0, host_page=0)
        plan.swap_out.extend([copy] * self._swap_pages)
        plan.swap_in.extend([copy] * min(writes, self._swap_pages))

    def _new_prompts(self, tokens: int) -> list[range]:
        """The spans of the fewest new prompts that have `tokens` tokens in total."""
        context = self._context
        spans = [range(min(context, tokens - first)) for first in range(0, tokens, context)]
        return spans[: self._demand.batch_size]

    def _plan(self, spans: Sequence[range], sampling: pb.Sampling | None = None) -> pb.StepPlan:
        """Slot i computes the positions `spans[i]` and samples a token, by default greedily."""
        rows = sum(map(len, spans))
        token_ids = [row % self._vocab_size for row in range(rows)]
        plan = pb.StepPlan(token_ids=token_ids, sampling_spans=range(len(spans)))
        for slot, span in enumerate(spans):
            start = plan.slot_starts.add(slot=slot, prompt_length=1, seed=slot, sampling=sampling)
            start.adapter = self._adapters[slot % len(self._adapters)]
            plan.spans.extend((slot, span.start, len(span)))
        plan.table_writes = b"".join(
            dummy_table_writes(self._groups, slot, span, self._blocks)
            for slot, span in enumerate(spans)
        )
        return plan

    def _with_prompt_logprobs(self, plan: pb.StepPlan) -> pb.StepPlan:
        row, top_tokens = 0, self._costliest.top_tokens
        for length in plan.spans[2::3]:
            if length > 1:  # every row of a chunk is scored, unless the prompt ends there
                token_ids = plan.token_ids[row : row + length]
                plan.prompt_scorings.add(first_row=row, token_ids=token_ids, top_tokens=top_tokens)
            row += length
        return plan
