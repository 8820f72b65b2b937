"""The draft model's part of warmup's dummy plans: the most that a router can ask of it."""

from plimsoll_proto import shard_pb2 as pb
from plimsoll_shard.config import ShardConfig
from plimsoll_shard.memory.draft_cache import DraftCacheLayout
from plimsoll_shard.spec.layers.base import CostlyInput


def add_draft_model_work(plan: pb.StepPlan, config: ShardConfig, prefill_tokens: int) -> None:
    """Have it prefill so many tokens and generate the plan's drafts, at the ends of its slots.

    The plan's spans must all have drafts of one length, or all have none.
    """
    if drafts := plan.drafts[0]:
        plan.draft_starts.SetInParent()  # the other ranks need to know no more
    if not config.draft:
        return
    spec = config.draft.spec
    layout = DraftCacheLayout.of(spec, config.dtype, config.demand)
    is_repeated = CostlyInput.REPEATED_TOKEN in spec.costly_input

    def add(spans: pb.DraftSpans, slot: int, length: int, end: int) -> None:
        spans.spans.extend((slot, end - length, length))
        spans.token_ids.extend(1 if is_repeated else n % spec.vocab_size for n in range(length))

    for slot in range(layout.slots):
        if length := min(prefill_tokens, layout.context):
            add(plan.draft_prefills, slot, length, layout.context)
            prefill_tokens -= length
    end = layout.context - (drafts - 1)  # the last drafted token is not computed
    for slot in range(len(plan.drafts) if drafts else 0):
        add(plan.draft_starts, slot, min(1 + drafts, end), end)
