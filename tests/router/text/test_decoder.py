import re
from functools import cache
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plimsoll_router.frontend.text.decoder import TextOptions, TextStream
from tests.support.checkpoints import CORPUS, VOCAB_SIZE

PHRASES = st.sampled_from([*CORPUS[4].split(" "), " the", " water", "\n", "  ", "\ufffd", "</s>"])
PARTS = st.lists(st.integers(0, VOCAB_SIZE - 1) | PHRASES | st.text(max_size=3), max_size=30)


def tokens_of(plain, parts):
    """Whole characters, mixed with any ids at all."""
    encoded = [
        [p] if isinstance(p, int) else plain.encode(p, add_special_tokens=False).ids for p in parts
    ]
    return [token for ids in encoded for token in ids]


def stream(tokenizer, tokens, **options):
    text, pieces = TextStream(tokenizer, TextOptions(**options)), []
    for token in tokens:
        pieces.append(text.push(token))
        if text.stop_found:
            break
    return [*pieces, text.finish()]


def cut_at_first_stop(text, stops, include_stop):
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end if include_stop else end - max(map(len, found))]
    return text


@settings(max_examples=600)
@given(parts=PARTS, skip=st.booleans(), include=st.booleans(), data=st.data())
def test_the_joined_stream_is_one_decode_cut_at_the_first_stop(pair, parts, skip, include, data):
    tokenizer, plain = pair
    tokens = tokens_of(plain, parts)
    whole = plain.decode(tokens, skip_special_tokens=skip)
    # Some occur in the text, and some only begin to.
    places = st.tuples(
        st.integers(0, len(whole)), st.integers(1, 6), st.sampled_from(["", "", "~"])
    )
    stops = [
        whole[at : at + n] + end or "?" for at, n, end in data.draw(st.lists(places, max_size=3))
    ]
    options = {"stop": stops, "include_stop": include, "skip_special_tokens": skip}
    pieces = stream(tokenizer, tokens, is_continuation=False, **options)
    # A stop may end the sequence in the middle of a run of bytes, which then reads as it stands.
    generated = plain.decode(tokens[: len(pieces) - 1], skip_special_tokens=skip)
    assert "".join(pieces) == cut_at_first_stop(generated, stops, include)
    assert len(pieces) - 1 == len(tokens) or any(stop in generated for stop in stops)


@given(parts=PARTS)
def test_a_continuation_reads_as_it_would_after_its_prompt(pair, parts):
    tokenizer, plain = pair
    prompt, tokens = plain.encode("The line").ids, tokens_of(plain, parts)
    assert "The line" + "".join(stream(tokenizer, tokens)) == plain.decode(prompt + tokens)


def test_an_emoji_is_never_shown_in_parts(pair):
    tokenizer, plain = pair
    tokens = plain.encode("a 🦑🦑 mark").ids
    pieces = stream(tokenizer, tokens, is_continuation=False)
    assert len(tokens) > 8
    assert ("".join(pieces), pieces[-1]) == ("a 🦑🦑 mark", "")


def test_a_stop_ends_the_sequence_on_the_token_that_completes_it(pair):
    tokenizer, plain = pair
    tokens = plain.encode("water\nmark", add_special_tokens=False).ids
    pieces = stream(tokenizer, tokens, stop=("\n",), is_continuation=False)
    assert ("".join(pieces), plain.decode(tokens[: len(pieces) - 1])) == ("water", "water\n")


def test_stops_are_not_looked_for_before_min_tokens(pair):
    tokenizer, plain = pair
    first = plain.encode("a mark,", add_special_tokens=False).ids
    tokens = plain.encode("a mark, a line, a ship", add_special_tokens=False).ids
    pieces = stream(tokenizer, tokens, stop=(",",), min_tokens=len(first), is_continuation=False)
    assert "".join(pieces) == "a mark, a line"


@pytest.mark.parametrize("stops", [("\n",), ("\n", "\nmark~"), ("<s>", "\n<s>mark~")])
def test_a_stop_that_ended_before_min_tokens_is_not_found_afterwards(pair, stops):
    tokenizer, plain = pair
    first, rest = exact_tokens(pair, "a\n<s>"), exact_tokens(pair, "mark")
    pieces = stream(tokenizer, first + rest, stop=stops, min_tokens=len(first))
    assert "".join(pieces) == "a\nmark"
    assert plain.decode(first) == "a\n"


@cache
def tokens_by_bytes(tokenizer):
    return {tokenizer.token_bytes(token): token for token in range(len(tokenizer.plain_texts))}


def exact_tokens(pair, text):
    """One token for each special token or byte, with no space put in front."""
    parts = re.findall(rb"<s>|</s>|.", text.encode(), re.DOTALL)
    return [tokens_by_bytes(pair[0])[part] for part in parts]


@pytest.mark.parametrize(
    ("written", "stop", "read", "kept"),
    [
        ("a<s>b", "<s>", "a<s>", "a"),
        ("ab\n<s>cd", "b\n<s>c", "ab\n<s>c", "a"),
        ("a<s></s><s>b", "</s><s>", "a<s></s><s>", "a"),
        ("xa<s>bc", "ab", "xa<s>b", "x"),
        ("船" * 30 + "<s>b", "船<s>", "船" * 30 + "<s>", "船" * 29),
        ("a<s>b", "s", "a<s>b", "ab"),
        ("a<s>b", "a<", "a<s>b", "ab"),
        ("a<s>b", ">b", "a<s>b", "ab"),
        ("a</s><s>b", "a<s>", "a</s><s>b", "ab"),
    ],
)
def test_a_stop_may_spell_a_hidden_token_but_not_part_of_one(pair, written, stop, read, kept):
    pieces = stream(pair[0], exact_tokens(pair, written), stop=(stop,))
    assert (len(pieces) - 1, "".join(pieces)) == (len(exact_tokens(pair, read)), kept)


UNITS = st.sampled_from(["a", "b", "\n", "é", "<s>", "</s>"])


@settings(max_examples=400)
@given(
    units=st.lists(UNITS, max_size=14),
    stops=st.lists(st.lists(UNITS, min_size=1, max_size=3), min_size=1, max_size=3),
    include=st.booleans(),
    exempt=st.integers(0, 4),
)
def test_stops_match_with_the_hidden_tokens_or_without(pair, units, stops, include, exempt):
    def visible(some):
        return [unit for unit in some if not unit.startswith("<")]

    read, kept = units, visible(units)
    for end in range(len(units), exempt, -1):
        past = units[:end]
        starts = [visible(past[: -len(s)]) for s in stops if past[-len(s) :] == s]
        if visible(past[-1:]):
            starts += [visible(past)[: -len(s)] for s in stops if visible(past)[-len(s) :] == s]
        if starts:
            read, kept = past, visible(past) if include else min(starts, key=len)
    written, read, first = (exact_tokens(pair, "".join(u)) for u in (units, read, units[:exempt]))
    options = {"stop": tuple(map("".join, stops)), "include_stop": include}
    pieces = stream(pair[0], written, min_tokens=len(first), **options)
    assert (len(pieces) - 1, "".join(pieces)) == (len(read), "".join(kept))


def test_hidden_tokens_do_not_pile_up_behind_an_unfinished_stop(pair):
    text = TextStream(pair[0], TextOptions(stop=("\n<s>x",)))
    newline, hidden = exact_tokens(pair, "\n<s>")
    assert not any(map(text.push, [newline, *[hidden] * 500]))
    assert len(text._finder._hidden) <= len("\n<s>x")


def test_a_special_token_can_be_shown_on_its_own(pair):
    pieces = stream(pair[0], exact_tokens(pair, "a<s>b</s>"), shown_tokens=frozenset([1]))
    assert "".join(pieces) == "a<s>b"


RUNS = st.lists(st.sampled_from([b" ", b"a", "é".encode(), "🦑".encode(), b"\xf0"]), max_size=4)


@given(before=PARTS, runs=st.tuples(RUNS, RUNS), after=PARTS, is_continuation=st.booleans())
def test_a_long_run_of_byte_tokens_is_never_given_to_the_tokenizer_whole(
    pair, before, runs, after, is_continuation
):
    tokenizer, plain = pair
    ids = {byte: token for token, byte in tokenizer.byte_values.items()}
    run = b"".join([*runs[0], "船".encode() * 300, *runs[1]])
    middle = [ids[byte] for byte in run] if ids else plain.encode(run.decode(errors="replace")).ids
    tokens = tokens_of(plain, before) + middle + tokens_of(plain, after)
    prompt = plain.encode("The").ids if is_continuation else []
    with mock.patch.object(tokenizer, "decode", wraps=tokenizer.decode) as decode:
        text = "".join(stream(tokenizer, tokens, is_continuation=is_continuation))
        assert max((len(call.args[0]) for call in decode.call_args_list), default=0) < 100
    assert plain.decode(prompt) + text == plain.decode(prompt + tokens)
