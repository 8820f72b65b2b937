import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import normalizers, processors

from plimsoll_router.frontend.text.decoder import TextOptions
from plimsoll_router.frontend.text.offsets import DecodedOffsets, prompt_offsets
from plimsoll_router.frontend.text.tokenizer import Tokenizer
from tests.support.checkpoints import VOCAB_SIZE, byte_level_tokenizer

WORDS = st.sampled_from([" water", "船", "🦑", "é", "\n", " ", "a", "<s>"])


@given(words=st.lists(WORDS, max_size=12), skip=st.booleans())
def test_a_token_starts_at_the_character_that_holds_its_first_byte(pair, words, skip):
    tokenizer, plain = pair
    tokens = plain.encode("".join(words), add_special_tokens=False).ids
    offsets = DecodedOffsets(tokenizer, TextOptions(stop=("a\n",), skip_special_tokens=skip))
    before = b""
    for token in tokens:
        assert offsets.push(token) == len(before.decode(errors="ignore"))
        before += b"" if skip and token == 1 else tokenizer.token_bytes(token)


@given(tokens=st.lists(st.integers(0, VOCAB_SIZE - 1), max_size=30))
def test_offsets_stay_right_after_bytes_that_are_not_text(pair, tokens):
    tokenizer, plain = pair
    text = plain.decode([*plain.encode("a").ids, *tokens])[1:]
    offsets = list(map(DecodedOffsets(tokenizer, TextOptions()).push, tokens))
    assert offsets == sorted(offsets)
    for token, offset in zip(tokens, offsets, strict=True):
        assert offset <= len(text)
        if token < len(tokenizer.plain_texts):
            assert text.startswith(tokenizer.plain_texts[token] or "", offset)


@pytest.mark.parametrize(
    ("kept", "keeps_start", "expected"),
    [
        ([0, 1, 2, 3, 4], False, [0, 0, 5, 11, 17]),
        ([0, 3, 4], False, [0, 11, 17]),
        ([3, 4], False, [11, 17]),
        ([0, 1, 2], True, [0, 0, 5]),
        ([0, 1, 4], True, [0, 0, 17]),
    ],
)
def test_prompt_offsets_point_into_the_clients_text(tmp_path, kept, keeps_start, expected):
    plain = byte_level_tokenizer()
    plain.normalizer = normalizers.Replace("WATER", "water")
    ends = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    plain.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), ends])
    plain.save(str(tmp_path / "tokenizer.json"))
    tokenizer, text = Tokenizer(tmp_path / "tokenizer.json"), "Fresh WATER water"
    ids = plain.encode(text).ids
    assert len(ids) == 5
    tokens = [ids[index] for index in kept]
    assert list(prompt_offsets(tokenizer, text, tokens, True, keeps_start)) == expected
