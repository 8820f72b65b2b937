"""Mistral's tekken.json and Kimi's tiktoken.model. `make compat` tries real vocabularies."""

import json
import random
import shutil
import sys

import pytest
from tokenizers import pre_tokenizers

from plimsoll_launcher.hub.tokenizer import load_tokenizer
from plimsoll_proto.errors import StartError
from plimsoll_router.errors import ChatTemplateError
from tests.support.checkpoints import CORPUS, VOCAB_SIZE, byte_level_tokenizer, edit_json
from tests.support.text import Text
from tests.support.tiktoken_files import (
    NUM_SPECIAL,
    ranked_tokens,
    save_kimi,
    save_tekken,
    tekken_ids,
)


def test_tekken_gives_tiktokens_ids_after_bos(tmp_path):
    save_tekken(tmp_path)
    served, rng = load_tokenizer(tmp_path, False).pipeline, random.Random(0)
    assert served.get_vocab_size() == VOCAB_SIZE
    pieces = [token.decode(errors="ignore") for token in ranked_tokens()]
    mixed = ("".join(rng.choices(pieces, k=20)) for _ in range(200))
    for text in *CORPUS[:5], "qzxj", *mixed:
        assert served.encode(text).ids == [1, *tekken_ids(text)]
        assert served.decode(tekken_ids(text)) == text


@pytest.mark.parametrize(
    ("listed", "ids"),
    [
        (None, {"[INST]": 3, "<pad>": 11, "[TOOL_CONTENT]": 19, "<SPECIAL_20>": 20}),
        (["<unk>", "<s>", "</s>", "[THINK]"], {"[THINK]": 3, "<SPECIAL_4>": 4}),
    ],
)
def test_tekkens_special_tokens_come_first(tmp_path, listed, ids):
    save_tekken(tmp_path, listed)
    served = load_tokenizer(tmp_path, False)
    assert served.pipeline.encode("".join(ids)).ids == [1, *ids.values()]
    assert served.pipeline.decode(range(NUM_SPECIAL), skip_special_tokens=True) == ""
    assert served.pipeline.get_vocab_size() == VOCAB_SIZE
    assert served.special_tokens["eos_token"] == "</s>"


def test_a_tokenizer_json_of_the_same_vocabulary_takes_only_tekkens_pattern(tmp_path):
    save_tekken(tmp_path)
    tuned = load_tokenizer(tmp_path, False).pipeline
    tuned.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tuned.add_special_tokens(["<|turn|>"])
    tuned.save(str(tmp_path / "tokenizer.json"))
    expected = [1, *tekken_ids("12"), VOCAB_SIZE]
    assert tuned.encode("12<|turn|>").ids != expected
    assert load_tokenizer(tmp_path, False).pipeline.encode("12<|turn|>").ids == expected


def test_a_tokenizer_json_of_another_vocabulary_is_left_alone(tmp_path):
    save_tekken(tmp_path)
    other = byte_level_tokenizer()
    other.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path, False).pipeline.to_str() == other.to_str()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda file: file.pop("config"), "has no 'config'"),
        (lambda file: file["config"].update(version="v13"), "has no 'special_tokens'"),
        (lambda file: file["vocab"].pop(300), "lacks some of its tokens"),
        (lambda file: file["vocab"][0].update(token_bytes="AAAA"), "lacks some of its tokens"),
        (lambda file: file["vocab"][0].update(token_bytes="?"), "is not a Tekken tokenizer"),
    ],
)
def test_a_broken_tekken_file_is_named(tmp_path, change, cause):
    save_tekken(tmp_path)
    stored = json.loads((tmp_path / "tekken.json").read_text())
    change(stored)
    (tmp_path / "tekken.json").write_text(json.dumps(stored))
    with pytest.raises(StartError, match=f"tekken.json .*{cause}"):
        load_tokenizer(tmp_path, False)


def test_without_a_template_or_mistral_common_chat_says_what_to_do(tmp_path, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "mistral_common", None)
    save_tekken(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    text = Text(tmp_path, tmp_path / "private", VOCAB_SIZE)
    assert "--chat-template" in caplog.text
    assert "pip install --upgrade mistral-common" in caplog.text
    with pytest.raises(ChatTemplateError, match="--chat-template"):
        text.ids([{"role": "user", "content": "Hello"}])


def test_kimis_tokenizer_needs_none_of_its_code(tmp_path):
    words = ["船の", "船", "の", "Load", "Line", "LoadLine", " it's", "123", "1234"]
    tokens = [*ranked_tokens()[:256], *map(str.encode, words)]
    save_kimi(tmp_path, tokens)
    served = load_tokenizer(tmp_path, False)
    expected = ["船", "の", "123", "4", "Load", "Line", " it's"]
    ids = [tokens.index(word.encode()) for word in expected]
    assert served.pipeline.encode("".join(expected) + "[PAD]").ids == [*ids, len(tokens) + 5]
    assert served.special_tokens["eos_token"] == "[EOS]"


def test_another_models_tiktoken_file_is_not_taken_for_kimis(tmp_path, tiny_model):
    save_kimi(tmp_path, ranked_tokens())
    shutil.copy(tiny_model / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", model_type="own")
    edit_json(tmp_path / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Own", None]})
    with pytest.raises(StartError, match="--trust-remote-code"):
        load_tokenizer(tmp_path, False)


def test_a_broken_tiktoken_file_is_named(tmp_path):
    save_kimi(tmp_path, ranked_tokens())
    (tmp_path / "tiktoken.model").write_text("not a vocabulary")
    with pytest.raises(StartError, match=r"tiktoken\.model is not a tiktoken vocabulary"):
        load_tokenizer(tmp_path, False)
