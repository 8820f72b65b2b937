import random

import pytest
import tokenizers

from plimsoll_router.text.tokenizer import Tokenizer
from tests.support.checkpoints import CORPUS

WORDS = " ".join(CORPUS).split(" ")
TEXTS = {
    "prose": " ".join(random.Random(0).choices(WORDS, k=9000)),
    "digits": "1234567890" * 3000,
    "spaces": " " * 30_000 + "end",
    "no spaces": "".join(random.Random(1).choices(WORDS, k=5000)),
    "special tokens": "</s><s>" * 3000,
}


@pytest.mark.parametrize("name", TEXTS)
def test_long_text_gets_the_ids_of_a_single_call_right_up_to_the_limit(pair, name):
    tokenizer, plain = pair
    ids = plain.encode(TEXTS[name]).ids
    assert tokenizer.encode(TEXTS[name], True, limit=len(ids)) == ids
    assert tokenizer.encode(TEXTS[name], True, limit=len(ids) - 1) is None


@pytest.mark.parametrize("name", ["prose", "no spaces", "special tokens"])
@pytest.mark.parametrize("count", [1, 500, 5000, 10**6])
def test_truncation_keeps_the_last_ids_of_a_single_call(pair, name, count):
    tokenizer, plain = pair
    assert tokenizer.encode_end(TEXTS[name], True, count) == plain.encode(TEXTS[name]).ids[-count:]


@pytest.mark.parametrize("name", TEXTS)
def test_text_too_long_for_one_call_gets_the_same_ids_piece_by_piece(pair, name):
    tokenizer, plain = pair
    text = TEXTS[name] * (1 + 270_000 // len(TEXTS[name]))
    assert tokenizer.encode(text, True, limit=10**7) == plain.encode(text).ids


def test_runs_that_are_split_by_counting_from_their_start_keep_their_ids(real_model, tmp_path):
    plain = tokenizers.Tokenizer.from_file(str(real_model / "tokenizer.json"))
    # Llama 3 takes digits three at a time.
    threes = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\d{1,3}"), "isolated")
    plain.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [threes, tokenizers.pre_tokenizers.ByteLevel(False)]
    )
    plain.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path / "tokenizer.json")
    for text in [*TEXTS.values(), "🚢" + ("\n" + " " * 80) * 500, "=" * 20_001 + "-" * 9000]:
        assert tokenizer.spans(text, True).ids.tolist() == plain.encode(text).ids


def test_the_work_on_a_huge_prompt_stops_near_the_limit(pair, monkeypatch):
    tokenizer, seen = pair[0], []

    def encode(self, text, add_special_tokens, plain=Tokenizer._encode):
        seen.append(len(text))
        return plain(self, text, add_special_tokens)

    monkeypatch.setattr(Tokenizer, "_encode", encode)
    assert tokenizer.encode("7" * 2_000_000, True, limit=8192) is None
    assert len(tokenizer.encode_end("7" * 2_000_000, True, 8192)) == 8192
    assert sum(seen) < 50_000


def test_the_bytes_of_tokens_join_into_the_text(pair):
    tokenizer, plain = pair
    ids = plain.encode("a 🦑 ξ mark", add_special_tokens=False).ids
    assert b"".join(map(tokenizer.token_bytes, ids)).decode().strip() == "a 🦑 ξ mark"
