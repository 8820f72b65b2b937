"""The costliest steps that a router can legally send, as the plans it would send them in."""

from collections.abc import Iterator

from plimsoll_proto import MAX_TABLE_WRITES
from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.sizes import ceil_div
from plimsoll_shard.config import Demand
from plimsoll_shard.spec.cache import BLOCK_TOKENS


class WorstSteps:
    def __init__(self, demand: Demand, request: pb.WarmupRequest, vocab_size: int) -> None:
        self._demand = demand
        self._vocab_size = vocab_size
        self._top_tokens = min(request.max_top_tokens, vocab_size)
        biased = range(min(request.max_biased_tokens, vocab_size - 1))
        self._every_option = pb.Sampling(
            repetition_penalty=1.1,
            share_penalty=0.1,
            frequency_penalty=0.1,
            presence_penalty=0.1,
            biased_tokens=biased,
            biases=[0.1] * len(biased),
            min_tokens=2**31,
            end_tokens=biased,
            is_masked=True,
            temperature=1.5,
            top_k=vocab_size - 1,
            top_p=0.999,
            min_p=1e-9,
            typical_p=0.999,
            logprobs=pb.LOGPROBS_RAW,
            top_tokens=self._top_tokens,
        )

    def blocks_needed(self) -> int:
        """Enough for every row of a step to be written to a place of its own."""
        return ceil_div(self._demand.step_tokens, BLOCK_TOKENS) + 1

    def plans(self, context: int, blocks: int, swap_blocks: int) -> Iterator[pb.StepPlan]:
        """A pool smaller than the context will do: the block tables wrap around in it."""
        step_tokens, batch_size = self._demand.step_tokens, self._demand.batch_size
        fullest_chunk = min(step_tokens, context)
        yield self._plan([(context, fullest_chunk)], blocks)

        # The widest batch, with the budget that is left spent on prompts. Short pasts are padded
        # to the longest, so one long past is as costly in memory as many, and far quicker.
        spans, left = [(context, 1)], step_tokens - batch_size
        for _ in range(batch_size - 1):
            length = 1 + min(left, context - 1)
            spans.append((length, length))
            left -= length - 1
        plan = self._plan(spans, blocks)
        plan.table_writes.extend(
            plan.table_writes[:4] * (MAX_TABLE_WRITES + context // BLOCK_TOKENS)
        )
        if swap_blocks:
            copy = pb.PageCopy(device_page=blocks - 1, host_page=swap_blocks - 1)
            plan.swap_out.append(copy)
            plan.swap_in.append(copy)
        yield plan

        if self._demand.draft_tokens:
            yield self._most_drafts(context, blocks)

    def of_each_size(self, context: int, blocks: int, batches: list[int]) -> Iterator[pb.StepPlan]:
        """A GPU picks kernels by a step's size, and loads each, like a graph, at its first use."""
        batch_size = self._demand.batch_size
        for size in self._decode_sizes(batches):
            yield self._plan([(1, 1)] * size, blocks, pb.Sampling())
        for size in self._prefill_sizes():
            lengths = [min(context, size - start) for start in range(0, size, context)]
            yield self._plan([(n, n) for n in lengths[:batch_size]], blocks, pb.Sampling())

    def count_plans(self) -> int:
        return 3 if self._demand.draft_tokens else 2

    def count_of_each_size(self, batches: list[int]) -> int:
        return len(self._decode_sizes(batches)) + len(self._prefill_sizes())

    def _prefill_sizes(self) -> list[int]:
        most = self._demand.step_tokens
        return sorted({min(2**power, most) for power in range(most.bit_length() + 1)})

    def _decode_sizes(self, batches: list[int]) -> list[int]:
        most = self._demand.batch_size
        return sorted({min(size, most) for size in [*self._prefill_sizes(), *batches]})

    def _most_drafts(self, context: int, blocks: int) -> pb.StepPlan:
        demand = self._demand
        length = min(1 + demand.draft_tokens, context, demand.step_tokens)
        count = min(demand.batch_size, demand.step_tokens // length)
        options = pb.Sampling(logprobs=pb.LOGPROBS_RAW, top_tokens=self._top_tokens)
        plan = self._plan([(length, length)] * count, blocks, options)
        plan.drafts.extend([length - 1] * count)
        return plan

    def masks(self, plan: pb.StepPlan) -> pb.StepMasks:
        return pb.StepMasks(masks=[b"\xff" * ceil_div(self._vocab_size, 8)] * len(plan.slot_starts))

    def _plan(
        self, spans: list[tuple[int, int]], blocks: int, options: pb.Sampling | None = None
    ) -> pb.StepPlan:
        """Each span is given by its end and its length. Without options, it asks for everything."""
        sampling = self._every_option if options is None else options
        plan = pb.StepPlan(sampling_spans=range(len(spans)))
        for slot, (end, length) in enumerate(spans):
            plan.slot_starts.add(slot=slot, prompt_length=1, seed=slot, sampling=sampling)
            for index in range(ceil_div(end, BLOCK_TOKENS)):
                plan.table_writes.extend((0, slot, index, (slot + index) % blocks))
            row = len(plan.token_ids)
            token_ids = [(row + i) % self._vocab_size for i in range(length)]
            plan.spans.extend((slot, end - length, length))
            plan.token_ids.extend(token_ids)
            if length > 1 and options is None:
                plan.prompt_scorings.add(
                    first_row=row, token_ids=token_ids[1:], top_tokens=self._top_tokens
                )
        return plan
