import random
import string
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import tokenizers

from plimsoll_proto.sizes import MIB
from plimsoll_router.config import TextConfig
from plimsoll_router.errors import ContextLengthError
from plimsoll_router.frontend.text.prompts import PromptEncoder, context_length_error
from plimsoll_router.frontend.text.tokenizer import Tokenizer
from tests.support.checkpoints import CORPUS

WORDS = " ".join(CORPUS).split(" ")
TEXTS = {
    "prose": " ".join(random.Random(0).choices(WORDS, k=9000)),
    "digits": "1234567890" * 3000,
    "spaces": " " * 30_000 + "end",
    "no spaces": "".join(random.Random(1).choices(WORDS, k=5000)),
    "special tokens": "</s><s>" * 3000,
}


def encode(tokenizer, text, limit=10**7, **options):
    prompts = PromptEncoder(TextConfig(tokenizer_file=None), tokenizer, None, limit)
    return prompts.encode(text, add_special_tokens=True, **options)


@pytest.mark.parametrize("name", TEXTS)
def test_long_text_gets_the_ids_of_a_single_call_right_up_to_the_limit(pair, name):
    tokenizer, plain = pair
    ids = plain.encode(TEXTS[name]).ids
    assert encode(tokenizer, TEXTS[name], limit=len(ids)) == ids
    with pytest.raises(ContextLengthError, match=f"is {len(ids) - 1} tokens .* has {len(ids)} "):
        encode(tokenizer, TEXTS[name], limit=len(ids) - 1)


@pytest.mark.parametrize("name", ["prose", "no spaces", "special tokens"])
@pytest.mark.parametrize("count", [1, 2, 500, 5000, 10**6])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("form", ["<s> $A", "<s> $A </s>", "$A"])
def test_truncation_keeps_what_the_librarys_does(pair, tmp_path, name, count, side, form):
    plain = tokenizers.Tokenizer.from_str(pair[1].to_str())
    plain.post_processor = tokenizers.processors.TemplateProcessing(
        single=form, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    plain.save(str(tmp_path / "tokenizer.json"))
    tokenizer, count = Tokenizer(tmp_path / "tokenizer.json"), max(count, form.count("s>"))
    plain.enable_truncation(count, direction=side)
    found = encode(tokenizer, TEXTS[name], truncate=count, keeps_start=side == "right")
    assert found == plain.encode(TEXTS[name]).ids


def test_truncation_keeps_the_bos_of_a_prompt_of_ids(pair):
    assert encode(pair[0], [1, 7, 8, 9, 10], truncate=3) == [1, 9, 10]
    assert encode(pair[0], [6, 7, 8, 9, 10], truncate=3) == [8, 9, 10]
    assert encode(pair[0], [1, 7, 8, 9, 10], truncate=3, keeps_start=True) == [1, 7, 8]


@pytest.mark.parametrize("name", TEXTS)
def test_text_too_long_for_one_call_gets_the_same_ids_piece_by_piece(pair, name):
    tokenizer, plain = pair
    text = TEXTS[name] * (1 + 270_000 // len(TEXTS[name]))
    assert encode(tokenizer, text) == plain.encode(text).ids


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


@pytest.mark.parametrize("prefix", ["normalizer", "pre-tokenizer"])
def test_long_runs_keep_their_ids_if_the_tokenizer_puts_a_space_before_each_piece(tmp_path, prefix):
    # As in Llama 2's, runs merge into tokens of up to 16 characters, and some take a space too.
    merges = [("▁", "="), ("▁=", "="), *((c * n, c * n) for c in "▁=-" for n in (1, 2, 4, 8))]
    pieces = [*"▁=-x", *map("".join, merges)]
    plain = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, merges)
    )
    if prefix == "normalizer":
        steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        plain.normalizer = tokenizers.normalizers.Sequence(steps)
    else:
        plain.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=False)
    plain.save(str(tmp_path / "tokenizer.json"))
    tokenizer, pick = Tokenizer(tmp_path / "tokenizer.json"), random.Random(0)
    for _ in range(20):
        text = "x".join(pick.choice(" =-") * pick.randrange(9000) for _ in range(4))
        assert tokenizer.spans(text, False).ids.tolist() == plain.encode(text).ids


def test_the_work_on_a_huge_prompt_stops_near_the_limit(pair, monkeypatch):
    tokenizer, seen = pair[0], []

    def counted(self, text, plain=Tokenizer.encode):
        seen.append(len(text))
        return plain(self, text)

    monkeypatch.setattr(Tokenizer, "encode", counted)
    with pytest.raises(ContextLengthError, match="has more than 8192 tokens"):
        encode(tokenizer, "7" * 2_000_000, limit=8192)
    assert len(encode(tokenizer, "7" * 2_000_000, truncate=8192)) == 8192
    assert sum(seen) < 50_000


def test_the_bytes_of_tokens_join_into_the_text(pair):
    tokenizer, plain = pair
    ids = plain.encode("a 🦑 ξ mark", add_special_tokens=False).ids
    assert b"".join(map(tokenizer.token_bytes, ids)).decode().strip() == "a 🦑 ξ mark"


def test_context_errors_have_the_words_that_litellm_and_langchain_search_for(pair):
    with pytest.raises(ContextLengthError) as caught:
        encode(pair[0], [5] * 12, limit=10)
    assert caught.value.message({"prompts": "prompt"}) == (
        "`prompt` is too long (context_length_exceeded). This model's maximum context length is "
        "10 tokens for a prompt (max_input_tokens), but the prompt has 12 tokens"
    )
    assert context_length_error(7, 5, 11).message({"max_new_tokens": "max_tokens"}) == (
        "`max_tokens` is too large (context_length_exceeded). This model's maximum context length "
        "is 11 tokens (max_total_tokens), but the request needs 12: 7 for the prompt and 5 for the "
        "output"
    )


@pytest.mark.parametrize("kind", ["BPE", "Unigram"])
def test_long_words_do_not_pile_up_in_the_librarys_cache(tmp_path, kind):
    """Left alone, the cache would keep over 40 MiB of these."""
    pieces = ["<unk>", *string.ascii_letters]
    model = tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0)
    if kind == "BPE":
        vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
        model = tokenizers.models.BPE(vocabulary, [], unk_token="<unk>")
    plain = tokenizers.Tokenizer(model)
    plain.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    plain.save(str(tmp_path / "tokenizer.json"))
    tokenizer, letters = Tokenizer(tmp_path / "tokenizer.json"), random.Random(0)

    def growth():
        before = psutil.Process().memory_info().rss
        for _ in range(6000):
            tokenizer.encode("".join(letters.choices(string.ascii_letters, k=10)) * 25)
        return psutil.Process().memory_info().rss - before

    with ThreadPoolExecutor(1) as another_thread:
        assert another_thread.submit(growth).result() < 12 * MIB
