"""What the Responses API costs to write, wherever the output ends and however many items it has."""

import tracemalloc
from array import array
from types import SimpleNamespace

import orjson
import pytest

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.config import Caps
from plimsoll_router.errors import ChatTemplateError
from plimsoll_router.frontend.api import lazy_json
from plimsoll_router.frontend.api.openai.responses.output import PLACES_IN_ITEM, PLACES_IN_STREAM
from plimsoll_router.frontend.api.openai.responses.response import RESPONSES
from plimsoll_router.frontend.api.response_writer import as_events
from plimsoll_router.frontend.requests.events import EventReader
from plimsoll_router.frontend.requests.model import Model
from plimsoll_router.frontend.requests.outputs import SequenceOutput
from plimsoll_router.frontend.requests.request_memory import rereader_bytes
from plimsoll_router.frontend.requests.validation import Limits, Validator
from plimsoll_router.frontend.text.decoder import TextStream
from plimsoll_router.frontend.text.replies.tokens import ReplyTokens
from plimsoll_router.memory import WRITE_BYTES
from plimsoll_router.messages import FinishReason
from tests.support.checkpoints import VOCAB_SIZE, byte_level_tokenizer
from tests.support.scripted import AGENT_TEMPLATE, AGENT_TOKENS, reply
from tests.support.text import Text, save_text_files

LONG = "1" * 500
TOOLS = [{"type": "function", "name": "load", "parameters": {"type": "object"}}]
BODY = {"input": "Make ready.", "tools": TOOLS, "reasoning": {"summary": "auto"}}


def make_model(folder, template):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(list(AGENT_TOKENS))
    text = Text(save_text_files(folder, tokenizer, template), folder / "private")
    limits = Limits(Caps(8, 8, 8, 4, 5, 10**6, False), VOCAB_SIZE, 99_999, 100_000, 10**9)
    config, ends = SimpleNamespace(name="tiny", text=text.config), text.config.end_tokens
    validator = Validator(limits, text.tokenizer, text.prompts, True, ends)
    tokens = ReplyTokens(text.config.reply_format, text.tokenizer, ends)
    parts = text.tokenizer, text.template, tokens, text.prompts, validator
    return Model(config, pb.Capacity(), limits, *parts, True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("text"), AGENT_TEMPLATE)


def tokens_of(model, text):
    return model.tokenizer.spans(text, add_special_tokens=False).ids


def finished(response, tokens):
    sequence = SequenceOutput(response.request, 0, 0)
    sequence.output, sequence.finish = array("i", tokens), FinishReason.LENGTH
    return sequence


def whole(response, tokens):
    return lazy_json.pieces(response.whole([finished(response, tokens)]))


def streamed(response, tokens, at_once=1):
    sequence = SequenceOutput(response.request, 0, 0)
    reader = EventReader(sequence)
    yield from as_events(response.first_chunks())
    for at in range(0, len(tokens), at_once):
        sequence.output.extend(tokens[at : at + at_once])
        sequence.finish = FinishReason.LENGTH if at + at_once >= len(tokens) else None
        yield from response.events(reader)
    yield from as_events(response.last_chunks([sequence]))


@pytest.mark.parametrize(
    ("write", "places"), [(whole, PLACES_IN_ITEM), (streamed, PLACES_IN_STREAM + PLACES_IN_ITEM)]
)
def test_the_work_is_linear_and_comes_in_small_pieces(model, monkeypatch, write, places):
    calls = [("load", {"what": LONG}), *[("load", {})] * 100]
    tokens = tokens_of(model, reply(LONG, LONG, calls))
    response = RESPONSES.translate(model, BODY | {"instructions": "a " * WRITE_BYTES})
    decoded, push = [], TextStream.push
    monkeypatch.setattr(TextStream, "push", lambda *args: decoded.append(1) or push(*args))
    total, written = 0, bytearray()
    for piece in write(response, tokens):
        assert len(decoded) <= 32
        assert len(piece) <= WRITE_BYTES
        total += len(decoded)
        decoded.clear()
        written += piece
    assert len(tokens) < total <= (1 + places) * len(tokens)
    last = orjson.loads(written.rpartition(b"data: ")[2])
    assert len(last.get("response", last)["output"]) == 103


def test_a_streams_readers_are_charged_for(model):
    tokens = tokens_of(model, reply(LONG, LONG, [("load", {"what": LONG})] * 2))
    response = RESPONSES.translate(model, BODY | {"stop": ["x" * 100]})
    sequence = finished(response, tokens)
    for _ in RESPONSES.translate(model, BODY).events(EventReader(sequence)):
        pass  # fills the caches that requests share
    tracemalloc.start()
    try:
        for _ in response.events(EventReader(sequence)):
            pass
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    charged = (1 + PLACES_IN_STREAM) * rereader_bytes(response.request)
    assert charged / 8 < used <= charged


@pytest.mark.parametrize("at_once", [1, 7])
def test_an_output_cut_anywhere_is_the_same_in_a_stream_and_is_accepted_back(model, at_once):
    arguments = {"n": [-1.5e-7, 10**25, None, True], "what": 'a "é" \\ 🚢\n'}
    tokens = tokens_of(model, reply("Né.", "Hm.", [("load", arguments), ("load", {})]) + "\nSo.")
    for length in range(1, len(tokens) + 1):
        response = RESPONSES.translate(model, BODY)
        output = orjson.loads(b"".join(whole(response, tokens[:length])))["output"]
        stream = b"".join(streamed(response, tokens[:length], at_once)).splitlines()
        events = [orjson.loads(line[6:]) for line in stream if line.startswith(b"data: ")]
        done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        assert done == events[-1]["response"]["output"] == output
        user = {"role": "user", "content": "Go on."}
        RESPONSES.translate(model, BODY | {"input": [user, *output, user]})


def test_a_text_that_the_template_leaves_out_is_named_as_in_the_body(tmp_path):
    template = (
        "{% for message in messages if 'secret' not in message.content %}"
        "<s>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    )
    model, user = make_model(tmp_path, template), {"role": "user", "content": "Hello"}
    past = [{"type": "reasoning", "summary": "Hm."}, {"role": "assistant", "content": "Hi"}]
    for body, field in [
        (
            {"instructions": "Be brief.", "input": [user, *past, user | {"content": "secret"}]},
            "input.3",
        ),
        ({"instructions": "secret", "input": []}, "instructions"),
    ]:
        with pytest.raises(ChatTemplateError) as raised:
            RESPONSES.translate(model, body)
        assert raised.value.field == field
