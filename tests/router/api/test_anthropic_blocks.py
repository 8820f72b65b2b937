"""The Messages API without a server, for outputs and templates that a script cannot give."""

from array import array
from dataclasses import replace
from types import SimpleNamespace

import orjson
import pytest

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.config import Caps
from plimsoll_router.errors import ChatTemplateError
from plimsoll_router.frontend.api import lazy_json
from plimsoll_router.frontend.api.anthropic.messages import COUNT_TOKENS, MESSAGES
from plimsoll_router.frontend.requests.events import EventReader
from plimsoll_router.frontend.requests.model import Model
from plimsoll_router.frontend.requests.outputs import SequenceOutput
from plimsoll_router.frontend.requests.validation import Limits, Validator
from plimsoll_router.frontend.text.decoder import TextStream
from plimsoll_router.frontend.text.replies.tokens import ReplyTokens
from plimsoll_router.messages import FinishReason
from tests.support.checkpoints import VOCAB_SIZE, byte_level_tokenizer
from tests.support.scripted import AGENT_TEMPLATE, AGENT_TOKENS, reply
from tests.support.text import Text, save_text_files

LONG = "1" * 500
USER = {"role": "user", "content": "Make ready."}
BODY = {"messages": [USER], "max_tokens": 9000, "tools": [{"name": "load", "input_schema": {}}]}


def load(folder, template):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(list(AGENT_TOKENS))
    text = Text(save_text_files(folder, tokenizer, template), folder / "private")
    limits = Limits(Caps(8, 8, 8, 4, 5, 10**6, False), VOCAB_SIZE, 9999, 10_000, 10**9)
    ends = text.config.end_tokens
    return Model(
        config=SimpleNamespace(name="tiny", text=text.config),
        capacity=pb.Capacity(),
        limits=limits,
        tokenizer=text.tokenizer,
        chat=text.template,
        reply_tokens=ReplyTokens(text.config.reply_format, text.tokenizer, ends),
        prompts=text.prompts,
        validator=Validator(limits, text.tokenizer, text.prompts, True, ends),
        has_trusted_callers=True,
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load(tmp_path_factory.mktemp("text"), AGENT_TEMPLATE)


def finished(response, text):
    sequence = SequenceOutput(response.request, 0, 0)
    sequence.output = array("i", response.request.tokenizer.encode(text))
    sequence.finish = FinishReason.LENGTH
    return sequence


@pytest.fixture
def write(monkeypatch):
    """Joins pieces, and checks that each is short and took few tokens to make."""
    decoded, push = [], TextStream.push
    monkeypatch.setattr(TextStream, "push", lambda *args: decoded.append(1) or push(*args))

    def write(pieces):
        written = b""
        for piece in pieces:
            assert len(decoded) < 5
            assert len(piece) < len(LONG)
            decoded.clear()
            written += piece
        return written

    return write


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_long_blocks_are_written_in_small_steps(model, write, display):
    """The blank lines give no part, so there is a long way to the first block."""
    calls = [("load", {"what": LONG})] * 2
    text = reply(LONG, "\n" * 99 + LONG, calls)
    body = BODY | {"thinking": {"type": "adaptive", "display": display}}
    response = MESSAGES.translate(model, body)
    whole = orjson.loads(write(lazy_json.pieces(response.whole([finished(response, text)]))))
    thinking, content, *uses = whole["content"]
    assert thinking["signature"] + thinking["thinking"] == f"plimsoll:{LONG}"
    assert (content["text"], [(use["name"], use["input"]) for use in uses]) == (LONG, calls)

    response = MESSAGES.translate(model, body | {"stream": True})
    events = write(response.events(EventReader(finished(response, text)))).decode()
    assert events.count('"text_delta"') == len(LONG)
    assert f'"signature":"{thinking["signature"]}"' in events


def test_omitted_reasoning_is_read_again_while_the_sequence_is_still_growing(model):
    body = BODY | {"thinking": {"type": "adaptive", "display": "omitted"}, "stream": True}
    response = MESSAGES.translate(model, body)
    tokens = response.request.tokenizer.encode(reply("Aye.", "First."))
    sequence = SequenceOutput(response.request, 0, 0)
    reader, events = EventReader(sequence), b""
    for count, token in enumerate(tokens, 1):
        sequence.output.append(token)
        sequence.finish = FinishReason.LENGTH if count == len(tokens) else None
        events += b"".join(response.events(reader))
    assert events.count(b"First.") == events.count(b'"plimsoll:First."') == 1


@pytest.mark.parametrize(
    ("is_trusted", "salt", "usage"),
    [(True, None, (-32, 32)), (False, "mine", (-32, 32)), (False, None, (0, None))],
)
def test_cached_tokens_are_reported_only_where_no_stranger_shares_the_cache(
    model, is_trusted, salt, usage
):
    body = BODY | {"cache_salt": salt}
    response = MESSAGES.translate(replace(model, has_trusted_callers=is_trusted), body)
    sequence = finished(response, "Aye.")
    sequence.cached_tokens = 32
    whole = orjson.loads(b"".join(lazy_json.pieces(response.whole([sequence]))))
    start = next(response.chunks(EventReader(sequence)))["message"]
    for counts in whole["usage"], start["usage"]:
        fresh = counts["input_tokens"] - len(sequence.prompt)
        assert (fresh, counts.get("cache_read_input_tokens")) == usage


def test_what_a_template_leaves_out_is_named_by_its_place_in_the_request(tmp_path):
    model = load(tmp_path, "{{ messages[-1].content }}")
    use = {"type": "tool_use", "id": "a", "name": "load"}
    calling = [{"role": "user", "content": ""}] * 2 + [{"role": "assistant", "content": [use]}]
    answered = [USER, {"role": "assistant", "content": "Aye."}, USER]
    for body, field in (
        ({"system": "Be brief.", "messages": answered}, "system"),
        ({"messages": [*calling, USER]}, "messages.2.content"),
    ):
        for endpoint in MESSAGES, COUNT_TOKENS:
            with pytest.raises(ChatTemplateError) as caught:
                endpoint.translate(model, body | {"max_tokens": 1})
            assert caught.value.field == field
