"""A model that is ready to serve, and the start-up that gets it there."""

import asyncio
import logging
import os
from dataclasses import dataclass
from multiprocessing.connection import Connection

from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.control import RestartShards
from plimsoll_proto.errors import StartError
from plimsoll_proto.process_memory import process_memory
from plimsoll_proto.sizes import format_size
from plimsoll_router import memory
from plimsoll_router.config import ModelConfig, RouterConfig
from plimsoll_router.engine.scheduling.scheduler import Scheduler
from plimsoll_router.engine.shards import Shards
from plimsoll_router.frontend.requests.byte_budget import ByteBudget
from plimsoll_router.frontend.requests.engine_client import Engine
from plimsoll_router.frontend.requests.validation import MAX_LISTED_TOKENS, Limits, Validator
from plimsoll_router.frontend.text.chat import ChatTemplate
from plimsoll_router.frontend.text.prompts import PromptEncoder
from plimsoll_router.frontend.text.tokenizer import Tokenizer
from plimsoll_router.grammar.masker import Masker
from plimsoll_router.grammar.messages import WorkerConfig
from plimsoll_router.pulse import receive
from plimsoll_router.telemetry.footprint import Footprint
from plimsoll_router.telemetry.steps import StepMetrics

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    capacity: pb.Capacity
    limits: Limits
    tokenizer: Tokenizer
    chat: ChatTemplate
    prompts: PromptEncoder
    validator: Validator
    engine: Engine
    # None where the limit is a GPU's.
    footprint: Footprint | None
    # Whether every caller has a key or is on this machine.
    has_trusted_callers: bool

    @property
    def pool_tokens(self) -> int:
        return self.capacity.blocks * self.capacity.block_tokens


async def start_model(
    router: RouterConfig, budget: ByteBudget, launcher: Connection, is_traced: bool
) -> Model:
    caps, config = router.caps, await receive(launcher)
    tokenizer = await asyncio.to_thread(Tokenizer, config.text.tokenizer_file)
    chat = ChatTemplate(config.text, max_characters=caps.payload_limit)
    masker = await _start_masker(router, config)
    request = pb.WarmupRequest(
        router_bytes=_bytes_at_rest([os.getppid(), *([masker.pid] if masker else [])]),
        request_bytes=memory.request_bytes(caps, config.longest_context)
        + is_traced * memory.TRACE_BYTES,
        router_bytes_per_block=memory.LEDGER_BYTES_PER_BLOCK,
        max_top_tokens=caps.max_top_n_tokens,
        max_biased_tokens=MAX_LISTED_TOKENS,
        banned_tokens=sorted(config.text.banned_tokens),
    )
    while True:
        log.info("Warming up")
        shards = Shards(config.shards)
        reply = await shards.warm_up(request)
        if not reply.HasField("restart"):
            break
        log.warning("A shard ran out of memory in a collective. Restarting with a smaller pool.")
        request.max_blocks = reply.restart.max_blocks
        launcher.send(RestartShards())
        await shards.close()
        config = await receive(launcher)
    if reply.HasField("failure"):
        raise StartError(reply.failure)

    capacity = reply.capacity
    budget.size = memory.holding_bytes(caps, config.longest_context)
    limits = Limits(
        caps=caps,
        vocab_size=config.vocab_size,
        max_input_tokens=config.max_input_tokens or capacity.max_total_tokens - 1,
        max_total_tokens=capacity.max_total_tokens,
        max_call_bytes=budget.largest_call,
    )
    scheduler = Scheduler(
        capacity, config.step_tokens, config.batch_size, config.caches_prefixes, config.draft_tokens
    )
    metrics = StepMetrics(config.draft_tokens)
    engine = Engine(scheduler, shards, masker, budget, caps.max_concurrent_requests, metrics)
    prompts = PromptEncoder(config.text, tokenizer, chat, limits.max_input_tokens)
    validator = Validator(limits, tokenizer, prompts, masker, config.text.end_tokens)
    footprint = Footprint(masker) if config.device == "cpu" else None
    model = Model(
        config,
        capacity,
        limits,
        tokenizer,
        chat,
        prompts,
        validator,
        engine,
        footprint,
        router.has_trusted_callers,
    )
    _log_capacity(model)
    return model


async def _start_masker(router: RouterConfig, config: ModelConfig) -> Masker | None:
    if router.caps.disable_grammar_support:
        return None
    file, limit = config.text.tokenizer_file, memory.GRAMMAR_BYTES
    end_tokens = sorted(config.text.end_tokens)
    masker = Masker(WorkerConfig(file, config.vocab_size, end_tokens, limit), router.logs)
    try:
        await masker.start()
    except StartError as error:  # a tokenizer that llguidance cannot read can still write text
        log.warning(f"{error} Structured output and tools will be refused.")
        return None
    return masker


def _bytes_at_rest(others: list[int]) -> int:
    """The router's libraries are counted once: the others map little that it does not."""
    return process_memory().resident + sum(process_memory(pid).anonymous for pid in others)


def _log_capacity(model: Model) -> None:
    capacity = model.capacity
    rows = [(term.name, term.bytes) for term in capacity.memory if term.bytes]
    rows.append(("total", sum(size for _, size in rows)))
    table = "".join(f"\n  {name:12}{format_size(size):>11}" for name, size in rows)
    limit = f"{format_size(capacity.memory_limit)} ({capacity.memory_limit_source})"
    log.info(f"Memory, out of {limit}:{table}")
    log.info(
        f"max_batch_total_tokens={model.pool_tokens} "
        f"max_total_tokens={model.limits.max_total_tokens} "
        f"max_input_tokens={model.limits.max_input_tokens}"
    )
    if capacity.max_total_tokens < model.config.longest_context:
        log.warning(
            f"The context is {capacity.max_total_tokens:,} tokens, not the model's "
            f"{model.config.longest_context:,}: no more fit in memory."
        )
