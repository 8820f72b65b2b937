"""Tokenizers that come as a sentencepiece model alone, against sentencepiece itself."""

import json
import shutil

import pytest

from plimsoll_launcher.tokenizer import load_tokenizer
from plimsoll_proto.errors import StartError
from tests.support.checkpoints import CORPUS, edit_json, save_sentencepiece

TEXTS = [*CORPUS[:5], "Unseen: ß≈ç"]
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
        assert tokenizer.backend_tokenizer.encode(text).ids == start + pieces.encode(text)
        assert tokenizer.backend_tokenizer.decode(pieces.encode(text)) == text
    assert tokenizer.eos_token_id == 2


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
