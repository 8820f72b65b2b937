"""However long a response is, the event loop gets a turn after every few of its tokens."""

from array import array
from types import SimpleNamespace

import orjson
import pytest

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.config import Caps
from plimsoll_router.frontend.api import lazy_json
from plimsoll_router.frontend.api.openai.chat import CHAT
from plimsoll_router.frontend.api.openai.completions import COMPLETIONS
from plimsoll_router.frontend.api.response_writer import as_events
from plimsoll_router.frontend.api.tgi.generate import ROOT
from plimsoll_router.frontend.requests.events import EventReader
from plimsoll_router.frontend.requests.model import Model
from plimsoll_router.frontend.requests.outputs import SequenceOutput
from plimsoll_router.frontend.requests.validation import Limits, Validator
from plimsoll_router.frontend.text.decoder import TextStream
from plimsoll_router.frontend.text.replies.tokens import ReplyTokens
from plimsoll_router.messages import FinishReason
from tests.support.checkpoints import CHAT_TEMPLATE, VOCAB_SIZE, byte_level_tokenizer
from tests.support.text import Text, save_text_files

LONG = "1" * 500
CALL = f'<tool_call>\n{{"name": "load", "arguments": {{"what": "{LONG}"}}}}\n</tool_call>'
USER = [{"role": "user", "content": "Make ready."}]
TOOLS = [{"type": "function", "function": {"name": "load"}}]
ECHO = {"prompt": [[50] * 500, "né"], "echo": True, "logprobs": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, template = tmp_path_factory.mktemp("text"), CHAT_TEMPLATE + "{# <tool_call> #}"
    text = Text(save_text_files(folder, byte_level_tokenizer(), template), folder / "private")
    limits = Limits(Caps(8, 8, 8, 4, 5, 10**6, False), VOCAB_SIZE, 9999, 10_000, 10**9)
    validator = Validator(limits, text.tokenizer, text.prompts, True, text.config.end_tokens)
    tokens = ReplyTokens(text.config.reply_format, text.tokenizer, text.config.end_tokens)
    config = SimpleNamespace(name="tiny", fingerprint="fp_tiny", text=text.config)
    parts = text.template, tokens, text.prompts
    return Model(config, pb.Capacity(), limits, text.tokenizer, *parts, validator, True)


def finished_sequences(response, text):
    request = response.request
    sequences = [SequenceOutput(request, i, i) for i in range(request.sequence_count)]
    for each in sequences:
        each.output = array("i", request.tokenizer.spans(text, add_special_tokens=False).ids)
        each.finish = FinishReason.LENGTH
        if each.logprobs:
            each.logprobs.logprobs.extend([-1] * len(each.output))
            each.logprobs.ranks.extend([1] * len(each.output))
    return sequences


@pytest.fixture
def write(monkeypatch):
    """Joins pieces, and checks that none of them took many tokens to make."""
    decoded, push = [], TextStream.push
    monkeypatch.setattr(TextStream, "push", lambda *args: decoded.append(1) or push(*args))

    def write(pieces):
        written = b""
        decoded.clear()
        for piece in pieces:
            assert len(decoded) < 5
            decoded.clear()
            written += piece
        return written

    return write


@pytest.mark.parametrize(("endpoint", "body"), [(CHAT, {"messages": USER}), (COMPLETIONS, ECHO)])
def test_hundreds_of_labels_are_written_one_by_one(model, endpoint, body):
    """A connection is charged for a few KiB of unsent output."""
    options = {
        "logprobs": 1,
        "logprob_token_ids": list(range(400)),
        "return_tokens_as_token_ids": True,
    }
    response = endpoint.translate(model, body | options | {"echo": False})
    sequences = finished_sequences(response, "1")
    for each in sequences:
        each.logprobs.listed.extend([float("-inf")] * 400)
    for pieces in (
        lazy_json.pieces(response.whole(sequences)),
        response.events(EventReader(sequences[0])),
    ):
        written = list(pieces)
        assert max(map(len, written)) < 200
        assert b"".join(written).count(b"-9999") % 399 == 0 < b"".join(written).count(b"-9999")


def test_a_chat_with_long_content_and_long_tool_calls(model, write):
    response = CHAT.translate(model, {"messages": USER, "tools": TOOLS})
    whole = response.whole(finished_sequences(response, LONG + CALL + "\n" + CALL))
    message = orjson.loads(write(lazy_json.pieces(whole)))["choices"][0]["message"]
    assert message["content"] == LONG
    function = {"name": "load", "arguments": f'{{"what": "{LONG}"}}'}
    assert [call["function"] for call in message["tool_calls"]] == [function] * 2


def test_a_completion_that_echoes_token_ids(model, write):
    response = COMPLETIONS.translate(model, ECHO | {"n": 2})
    whole = response.whole(finished_sequences(response, "1"))
    choices = orjson.loads(write(lazy_json.pieces(whole)))["choices"]
    assert len(choices) == 4
    for choice in choices:
        assert choice["logprobs"]["text_offset"][-1] == len(choice["text"]) - 1


@pytest.mark.parametrize(("endpoint", "body"), [(COMPLETIONS, ECHO), (ROOT, {"inputs": LONG})])
def test_a_stream(model, write, endpoint, body):
    response = endpoint.translate(model, body | {"stream": True})
    sequence = finished_sequences(response, LONG)[0]
    written = write(as_events(response.chunks(EventReader(sequence))))
    assert written.count(b"\n\n") >= len(sequence.output) > 100
