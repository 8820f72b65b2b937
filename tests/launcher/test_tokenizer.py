"""The served tokenizer, against the checkpoint's own tokenizer.json or sentencepiece model."""

import codecs
import json
import shutil

import pytest
import tokenizers
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from plimsoll_launcher.hub.tokenizer import load_tokenizer
from plimsoll_proto.errors import StartError
from tests.support.checkpoints import (
    CORPUS,
    GPT2,
    byte_level_tokenizer,
    edit_json,
    save_sentencepiece,
    sentencepiece_tokenizer,
)

TEXTS = [*CORPUS[:5], "Unseen: ß≈ç", "Steps:\n\n1. Mix", "  two spaces,  and 12345"]
OWN_CODE = """
from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

class Own(SentencePieceBackend):
    def _tokenize(self, text, **options):
        return self.sp_model.encode(text{change}, out_type=str)
"""


@pytest.fixture
def folder(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    shutil.copy(tiny_model / "config.json", tmp_path)
    return tmp_path


def configure(folder, **settings):
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens | settings))


def check(tokenizer, pieces, start):
    for text in TEXTS:
        assert tokenizer.pipeline.encode(text).ids == start + pieces.encode(text)
        assert tokenizer.pipeline.decode(pieces.encode(text)) == text
    assert tokenizer.special_tokens["eos_token"] == "</s>"


@pytest.mark.parametrize(
    ("settings", "start"),
    [
        (None, [1]),
        ({"tokenizer_class": "LlamaTokenizer"}, [1]),
        ({"tokenizer_class": "LlamaTokenizer", "add_bos_token": False}, []),
    ],
)
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_a_sentencepiece_model_alone(folder, model_type, settings, start):
    pieces = save_sentencepiece(folder)
    edit_json(folder / "config.json", model_type=model_type)
    if settings:
        configure(folder, **settings)
    check(load_tokenizer(folder, False), pieces, start)


@pytest.mark.parametrize("is_trusted", [False, True])
def test_baichuans_tokenizer_needs_none_of_its_code(folder, is_trusted):
    pieces = save_sentencepiece(folder, add_dummy_prefix=False)
    edit_json(folder / "config.json", model_type="baichuan", auto_map={"AutoConfig": "absent.C"})
    code = {"AutoTokenizer": ["tokenization_baichuan.BaiChuanTokenizer", None]}
    configure(folder, tokenizer_class="BaiChuanTokenizer", auto_map=code, add_bos_token=False)
    check(load_tokenizer(folder, is_trusted), pieces, [])


@pytest.mark.parametrize("change", ["", ".lower()"])
def test_a_tokenizer_in_python_is_converted_if_that_changes_nothing(folder, change):
    pieces = save_sentencepiece(folder)
    edit_json(folder / "config.json", model_type="own")
    configure(folder, tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    (folder / "own.py").write_text(OWN_CODE.format(change=change))
    with pytest.raises(StartError, match="needs --trust-remote-code"):
        load_tokenizer(folder, False)
    if change:
        with pytest.raises(StartError, match="Own runs only in Python"):
            load_tokenizer(folder, True)
    else:
        check(load_tokenizer(folder, True), pieces, [])


def test_a_sentencepiece_models_normalization_is_kept_whatever_its_class(folder):
    pieces = save_sentencepiece(folder, normalization_rule_name="nfkc")
    configure(folder, tokenizer_class="LlamaTokenizer")
    text = "ﬁne ｓｈｉｐ"
    assert load_tokenizer(folder, False).pipeline.encode(text).ids == [1, *pieces.encode(text)]


def test_the_default_model_splits_text_as_its_file_does(real_model):
    served = load_tokenizer(real_model, False).pipeline
    raw = tokenizers.Tokenizer.from_file(str(real_model / "tokenizer.json"))
    assert served.encode("Steps:\n\n1. Mix").ids[2] == 1116
    assert json.loads(served.to_str()) == json.loads(raw.to_str())


@pytest.mark.parametrize("make", [byte_level_tokenizer, sentencepiece_tokenizer])
@pytest.mark.parametrize(
    "name", ["LlamaTokenizer", "LlamaTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer", "Own", None]
)
def test_the_name_of_a_class_changes_nothing(folder, make, name):
    raw = make()
    raw.save(str(folder / "tokenizer.json"))
    configure(folder, tokenizer_class=name)
    served = load_tokenizer(folder, False).pipeline
    for text in TEXTS:
        ids = raw.encode(text).ids
        assert (served.encode(text).ids, served.decode(ids)) == (ids, raw.decode(ids))


@pytest.mark.parametrize(
    ("file_adds_bos", "settings", "around"),
    [
        (True, {}, ([1], [])),
        (False, {}, ([], [])),
        (False, {"add_bos_token": True}, ([1], [])),
        (True, {"add_bos_token": True}, ([1], [])),
        (True, {"add_bos_token": False}, ([], [])),
        (True, {"add_eos_token": True}, ([1], [2])),
        (False, {"add_bos_token": True, "bos_token": None}, ([], [])),
    ],
)
def test_the_settings_decide_on_bos_and_eos(folder, file_adds_bos, settings, around):
    raw = byte_level_tokenizer()
    if not file_adds_bos:
        raw.post_processor = tokenizers.processors.ByteLevel()
    raw.save(str(folder / "tokenizer.json"))
    configure(folder, **settings)
    words = raw.encode("A ship", add_special_tokens=False).ids
    assert load_tokenizer(folder, False).pipeline.encode("A ship").ids == [
        *around[0],
        *words,
        *around[1],
    ]


@pytest.mark.parametrize("layout", ["tokenizer_config.json", "added_tokens.json"])
def test_tokens_that_only_the_settings_list_get_their_own_ids(folder, layout):
    raw = byte_level_tokenizer()
    raw.add_special_tokens(["<|reserved|>"])
    raw.save(str(folder / "tokenizer.json"))
    last = raw.token_to_id("<|reserved|>")
    ids = {"<|renamed|>": last, "<|turn|>": last + 1, "<think>": last + 4}
    if layout == "added_tokens.json":
        (folder / layout).write_text(json.dumps(ids))
        configure(folder, additional_special_tokens=["<|renamed|>", "<|turn|>"])
    else:
        listed = {id_: {"content": text, "special": "|" in text} for text, id_ in ids.items()}
        configure(folder, added_tokens_decoder=listed)
    served = load_tokenizer(folder, False)
    assert served.pipeline.encode("".join(ids)).ids == [1, *ids.values()]
    assert served.pipeline.decode([*ids.values()], skip_special_tokens=True) == "<think>"
    assert served.gaps == {last + 2, last + 3}


def test_special_tokens_that_are_only_named_get_transformers_ids(folder):
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    configure(folder, eos_token="<|end|>", additional_special_tokens=["<|go|>"])
    expected = PreTrainedTokenizerFast.from_pretrained(folder).encode("<|go|><|end|>")
    assert len(expected) == 3
    assert load_tokenizer(folder, False).pipeline.encode("<|go|><|end|>").ids == expected


def test_config_json_names_the_tokens_that_the_settings_do_not(folder):
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    edit_json(folder / "config.json", eos_token_id=[2, 0])
    assert load_tokenizer(folder, False).special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}


def test_a_token_that_would_take_a_words_id_is_refused(folder):
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    configure(folder, added_tokens_decoder={"300": {"content": "<|turn|>"}})
    with pytest.raises(StartError, match=r"give id 300 to '<\|turn\|>'"):
        load_tokenizer(folder, False)


def test_dropout_padding_and_truncation_are_for_training(folder):
    raw = byte_level_tokenizer()
    expected = raw.encode(CORPUS[0]).ids
    raw.model.dropout = 0.9
    raw.enable_padding(length=300)
    raw.enable_truncation(5)
    raw.save(str(folder / "tokenizer.json"))
    assert load_tokenizer(folder, False).pipeline.encode(CORPUS[0]).ids == expected


def test_files_saved_with_a_bom(folder):
    raw = byte_level_tokenizer()
    raw.save(str(folder / "tokenizer.json"))
    configure(folder)
    for file in folder.glob("*.json"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    assert load_tokenizer(folder, False).pipeline.encode("A ship").ids == raw.encode("A ship").ids


@pytest.mark.parametrize("files", [["tokenizer.json"], ["vocab.json", "merges.txt"]])
def test_gpt2_leaves_its_special_tokens_to_its_class(tmp_path, files):
    whole = snapshot_download(GPT2, allow_patterns=["config.json", "tokenizer*", *files])
    for name in "config.json", "tokenizer_config.json", *files:
        shutil.copy(f"{whole}/{name}", tmp_path)
    served, expected = load_tokenizer(tmp_path, False), AutoTokenizer.from_pretrained(whole)
    assert served.special_tokens["eos_token"] == expected.eos_token
    for text in *TEXTS, "a<|endoftext|>":
        assert served.pipeline.encode(text).ids == expected.encode(text)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "has no tokenizer files"),
        ({"vocab.json": "{}"}, "only one of vocab.json and merges.txt"),
        ({"tokenizer.json": '{"model": '}, "tokenizer.json cannot be read"),
        ({"tokenizer.model": "not a model"}, "tokenizer.model is not a sentencepiece model"),
    ],
)
@pytest.mark.parametrize("name", ["LlamaTokenizer", "PreTrainedTokenizerFast"])
def test_missing_and_broken_files_are_named(folder, files, cause, name):
    configure(folder, tokenizer_class=name)
    for file, content in files.items():
        (folder / file).write_text(content)
    with pytest.raises(StartError, match=cause):
        load_tokenizer(folder, False)
