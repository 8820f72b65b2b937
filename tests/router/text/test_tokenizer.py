import random

import pytest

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
