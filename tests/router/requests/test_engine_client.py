"""The front end's handling of the router's messages, in orders that a real router makes rare."""

import asyncio
import socket
import time
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from plimsoll_proto.channel import Channel
from plimsoll_router import messages
from plimsoll_router.errors import GenerationError
from plimsoll_router.frontend.requests.byte_budget import ByteBudget, Charge
from plimsoll_router.frontend.requests.completeness import OutputCutter
from plimsoll_router.frontend.requests.engine_client import EngineClient
from plimsoll_router.frontend.text.tokenizer import Tokenizer
from plimsoll_router.messages import FinishReason
from plimsoll_router.telemetry.record import RequestRecord
from tests.support.outputs import accepted_request

FILLER, STOP = 50, 51


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer(tiny_model / "tokenizer.json")


def with_grammar(tokenizer, prompts=1):
    request = accepted_request(tokenizer, 10_000, prompts, stop=(tokenizer.token_text(STOP),))
    params = replace(request.params, grammar=messages.Grammar(b"", "regex", "regex", b".*"))
    prompts = [prompt._replace(params=params) for prompt in request.prompts]
    return replace(request, params=params, prompts=prompts)


def step(tokens, sequences=1):
    """It gives each sequence these tokens, and ends now."""
    ids, now = list(range(sequences)), time.monotonic()
    output = messages.StepOutput(
        started=ids, sequence_ids=[i for i in ids for _ in tokens], token_ids=tokens * sequences
    )
    stats = messages.StepStats(True, now, now, 0, 0, 0, sequences, False, None)
    return messages.EngineUpdate(messages.SchedulerStats(), 1, 0, (stats, output))


@asynccontextmanager
async def generating(request, script, checks=None):
    """The router sends all of `script()` at once, and says that every output is complete."""

    def on_messages(received):
        for message in received:
            if isinstance(message, messages.AddRequest):
                for each in messages.GrammarsCompiled(0), *script():
                    router.send(each)
            elif isinstance(message, messages.CheckMatch):
                checks.append(message)
                router.send(messages.MatchChecked(message.sequence_id, True))

    (front, back), budget = socket.socketpair(), ByteBudget(2**28)
    router, engine = await Channel.open(back, on_messages), EngineClient(budget, 1)
    await engine.connect(front)
    with Charge(budget) as charge:
        record = RequestRecord("/", "chat", {})
        async with engine.generate([request], charge, record, is_streamed=False) as output:
            yield output
    router.close()
    assert budget.used == 0


def grammar_failure(sequence_id):
    return messages.GrammarFailed(0, "regex", "stuck", sequence_id=sequence_id)


@pytest.mark.parametrize("prompts", [1, 2])
@pytest.mark.parametrize("is_checked", [False, True])
def test_a_grammar_that_fails_on_surplus_tokens_does_not_fail_the_request(
    tokenizer, prompts, is_checked
):
    request = with_grammar(tokenizer, prompts)
    if is_checked:
        request = replace(request, output_cutter=OutputCutter(tokenizer, request.text, frozenset()))

    def script():
        yield from (step([FILLER, STOP]), step([FILLER]), grammar_failure(0))
        yield step([FILLER, STOP], prompts)

    async def run():
        async with generating(request, script, checks=[]) as output:
            outputs = [(list(each.output), each.finish) for each in await output.result()]
            assert outputs == [([FILLER, STOP], FinishReason.STOP_STRING)] * prompts

    asyncio.run(run())


def test_a_grammar_that_fails_before_its_sequence_stops_fails_the_request(tokenizer):
    def script():
        return step([FILLER], 2), step([STOP]), grammar_failure(1)

    async def run():
        async with generating(with_grammar(tokenizer, prompts=2), script) as output:
            with pytest.raises(GenerationError, match="The grammar failed: stuck"):
                await output.result()

    asyncio.run(run())


def test_queue_time_is_not_negative_if_the_front_end_reads_late(tokenizer):
    async def run():
        async with generating(with_grammar(tokenizer), lambda: [step([STOP])]) as output:
            await output.result()
            record = output.record
            assert record.received_at <= record.submitted_at <= record.started.at

    asyncio.run(run())


def test_long_outputs_are_cut_at_a_stop_string_over_many_turns(tokenizer, monkeypatch):
    request, checks, cut = with_grammar(tokenizer, prompts=3), [], []
    request = replace(request, output_cutter=OutputCutter(tokenizer, request.text, frozenset()))
    token_bytes = Tokenizer.token_bytes
    monkeypatch.setattr(Tokenizer, "token_bytes", lambda *a: cut.append(1) or token_bytes(*a))

    async def most_tokens_in_a_turn(result):
        most = 0
        while not result.done():
            await asyncio.sleep(0)
            most = max(most, len(cut))
            cut.clear()
        return max(most, len(cut))

    async def run():
        async with generating(request, lambda: [step([FILLER] * 5000 + [STOP], 3)], checks) as out:
            result = asyncio.create_task(out.result())
            assert 0 < await most_tokens_in_a_turn(result) < 2000
            assert [each.is_incomplete for each in await result] == [False] * 3
        assert [(each.sequence_id, len(each.tokens)) for each in checks] == [
            (index, 5000) for index in range(3)
        ]

    asyncio.run(run())
