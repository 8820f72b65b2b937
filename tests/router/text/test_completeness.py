"""What a stop leaves of an output, checked by llguidance against Python's own `re`."""

import asyncio
import re
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plimsoll_router.frontend.requests.completeness import OutputCutter
from plimsoll_router.frontend.text.decoder import TextOptions, TextStream
from plimsoll_router.grammar.matching import Vocabulary
from plimsoll_router.messages import FinishReason
from tests.support.checkpoints import END_TOKEN, VOCAB_SIZE

PATTERN = "( ?(wat(er)?|船の|の|é))*"
WORDS = st.sampled_from([" water", "water", " wat", "船の", "é", "é" * 40])


@pytest.fixture(scope="module")
def vocabulary(pair):
    return Vocabulary(pair[1].to_str(), VOCAB_SIZE, [END_TOKEN])


@given(words=st.lists(WORDS, min_size=1, max_size=5), include=st.booleans(), data=st.data())
def test_an_output_is_complete_if_the_text_that_is_sent_matches(
    pair, vocabulary, words, include, data
):
    tokenizer, plain = pair
    text = "".join(words)
    at = data.draw(st.integers(0, len(text) - 1))
    options = TextOptions(
        stop=(text[at : at + data.draw(st.integers(1, 3))],), include_stop=include
    )
    output = array("i")
    stream, sent = TextStream(tokenizer, options), ""
    for token in plain.encode(text, add_special_tokens=False).ids:
        output.append(token)
        sent += stream.push(token)
        if stream.stop_found:
            finish = FinishReason.STOP_STRING
            break
    else:
        output.append(END_TOKEN)
        finish, sent = FinishReason.END_TOKEN, sent + stream.finish()

    cutter = OutputCutter(tokenizer, options, frozenset([END_TOKEN]))
    assert cutter.may_be_incomplete(output, finish)
    kept = asyncio.run(cutter.kept(output, finish))
    assert b"".join(map(tokenizer.token_bytes, kept.tokens)).decode() + kept.text == sent
    matcher = vocabulary.compile("regex", PATTERN)
    matcher.consume_tokens(kept.tokens.tolist())
    assert vocabulary.is_complete(matcher, kept.text) == bool(re.fullmatch(PATTERN, sent))
