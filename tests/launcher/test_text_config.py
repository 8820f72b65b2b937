"""End tokens, templates and generation_config.json, as the launcher resolves them."""

import codecs
import json

import pytest

from plimsoll_launcher.settings.parsing import read_settings
from plimsoll_proto.errors import StartError
from tests.support.checkpoints import VOCAB_SIZE, byte_level_tokenizer, edit_json
from tests.support.text import resolve, save_text_files

TEMPLATE = "{% for m in messages %}<|go|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
END_OF_TURN = byte_level_tokenizer().get_vocab_size() + 1
SPARE_ROWS = set(range(END_OF_TURN + 1, VOCAB_SIZE))


@pytest.fixture
def folder(tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(["<|go|>", "<|end|>"])
    return save_text_files(tmp_path / "model", tokenizer, TEMPLATE)


def text_config(folder, generation=None, vocab_size=VOCAB_SIZE, **settings):
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return resolve(folder, folder.parent / "private", vocab_size, **settings)


@pytest.mark.parametrize(
    ("generation", "end_tokens"),
    [
        (None, {2, 7, END_OF_TURN}),
        ({"temperature": 0.5}, {2, 7, END_OF_TURN}),
        ({"eos_token_id": 5000}, {2, END_OF_TURN}),
        ({"eos_token_id": [8, 9, 5000]}, {2, 8, 9}),
    ],
)
def test_a_turn_ends_an_output_unless_generation_config_names_the_end_tokens(
    folder, generation, end_tokens
):
    (folder / "config.json").write_text('{"eos_token_id": 7}')
    assert text_config(folder, generation).end_tokens == end_tokens


def test_a_multimodal_checkpoint_may_name_its_end_token_in_text_config(folder):
    (folder / "config.json").write_text(
        '{"eos_token_id": null, "text_config": {"eos_token_id": 7}}'
    )
    assert text_config(folder).end_tokens == {2, 7, END_OF_TURN}


def test_the_end_of_turn_of_a_template_that_leaves_the_last_message_open(folder):
    template = TEMPLATE.replace("<|end|>", "{% if not loop.last %}<|end|>{% endif %}")
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    assert text_config(folder).end_tokens == {2, END_OF_TURN}


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("chat_template.jinja", "\n", "chat_template.jinja is empty"),
        ("tokenizer_config.json", '{"chat_template": ["a"]}', "json has a chat_template that is"),
        ("tokenizer_config.json", "{}", r"No output could ever end: .* are \[5000\]"),
    ],
)
def test_files_that_cannot_work_are_named(folder, file, content, cause):
    (folder / file).write_text(content)
    with pytest.raises(StartError, match=cause):
        text_config(folder, {"eos_token_id": 5000})


def test_another_tokenizer_config_brings_its_end_tokens(folder, tmp_path):
    other = tmp_path / "other.json"
    other.write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": {"content": "<unk>"}}))
    config = text_config(folder, {"eos_token_id": 2}, tokenizer_config_path=other)
    assert config.end_tokens == {0, 2, END_OF_TURN}


def test_a_template_file_wins_and_may_have_a_bom_and_crlf(folder):
    (folder / "chat_template.jinja").write_bytes(codecs.BOM_UTF8 + b"{{ messages }}\r\n.")
    assert text_config(folder).chat_templates == {"default": "{{ messages }}\n."}


def test_the_processors_template_is_used_if_the_tokenizer_has_none(folder):
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))
    assert text_config(folder).chat_templates == {"default": TEMPLATE}
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    assert text_config(folder).chat_templates == {"default": "{{ messages }}"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (None, None),
        ("given.jinja", TEMPLATE.replace("\n", "\r\n")),
        ("given.json", json.dumps({"chat_template": TEMPLATE})),
        ("given.json", json.dumps({"chat_template": [{"name": "default", "template": TEMPLATE}]})),
    ],
)
def test_a_given_template_replaces_all_others_and_brings_its_end_of_turn(folder, name, content):
    other = folder / "tokenizer_config.json"
    edit_json(other, chat_template=[{"name": "tool_use", "template": "{{ tools }}"}])
    given = TEMPLATE
    if name:
        (folder.parent / name).write_bytes(codecs.BOM_UTF8 + content.encode())
        given = str(folder.parent / name)
    flags = {"chat_template": given, "tokenizer_config_path": other}
    config = text_config(folder, {"eos_token_id": 2}, **flags)
    assert config.chat_templates == {"default": TEMPLATE}
    assert config.end_tokens == {2, END_OF_TURN}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("given.jinja", b" ", "given.jinja is empty"),
        ("given.jinja", b"\xff", "given.jinja cannot be read"),
        ("given.jinja", b"\n{% if %}", "template does not compile, at line 2"),
        ("given.json", b"{{ messages }}", "given.json cannot be read"),
        ("given.json", b"{}", "given.json, which has no default chat_template"),
    ],
)
def test_a_given_template_that_cannot_work_stops_the_start(folder, name, content, cause):
    (folder / name).write_bytes(content)
    with pytest.raises(StartError, match=cause):
        text_config(folder, chat_template=str(folder / name))


def test_a_mistyped_path_is_not_taken_for_a_template():
    with pytest.raises(StartError, match=r"--chat-template is 'chat\.jnija': it must be a file"):
        read_settings({"chat_template": "chat.jnija"}, {})
    theirs = {"MODEL_NAME": "model", "CHAT_TEMPLATE": "{{ messages }}" * 999}
    assert read_settings({}, theirs).settings.chat_template == theirs["CHAT_TEMPLATE"]


def test_a_template_whose_tokens_the_embedding_lacks_stops_the_start(folder):
    with pytest.raises(StartError, match=rf"uses the token '<\|end\|>'.* only {END_OF_TURN} rows"):
        text_config(folder, vocab_size=END_OF_TURN)


def test_rows_without_text_and_suppressed_tokens_are_banned(folder):
    assert text_config(folder).banned_tokens == SPARE_ROWS
    generation = {"eos_token_id": [2, 499], "suppress_tokens": [5], "bad_words_ids": [[6], [2]]}
    assert text_config(folder, generation).banned_tokens == {5, 6} | SPARE_ROWS - {499}


@pytest.mark.parametrize(
    ("generation", "defaults"),
    [
        ({"do_sample": True, "top_k": 20, "typical_p": 0.9}, {"top_k": 20, "typical_p": 0.9}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ({"max_new_tokens": 9, "stop_strings": "x"}, {"max_tokens": 9, "stop": ["x"]}),
        # As transformers saves its own defaults.
        ({"num_beams": 1, "min_length": 0, "max_length": 20, "bad_words_ids": None}, {}),
        ({"min_length": 1, "do_sample": True, "penalty_alpha": 0.5}, {}),
        ({"use_cache": False, "cache_implementation": "hybrid", "made_by": "us"}, {}),
    ],
)
def test_sampling_defaults(folder, generation, defaults):
    assert text_config(folder, generation).sampling_defaults == defaults


@pytest.mark.parametrize(
    "generation",
    [
        {"bad_words_ids": [[5, 6]]},
        {"no_repeat_ngram_size": 3},
        {"num_beams": 4},
        {"forced_bos_token_id": 0},
        {"sequence_bias": [[[5], -1.0]]},
        {"top_p": 0},
        {"stop_strings": [""]},
        {"temperature": "warm"},
    ],
)
@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_a_key_that_cannot_be_honoured_is_refused_with_a_way_out(folder, file, generation):
    (folder / file).write_text(json.dumps(generation | {"eos_token_id": 8}))
    with pytest.raises(StartError, match=f"^{file} sets {next(iter(generation))} .* --generation"):
        text_config(folder)
    config = text_config(folder, generation_config="None")
    assert (config.sampling_defaults, 8 in config.end_tokens) == ({}, True)


def test_another_generation_config(folder, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"top_k": 3}')
    for path in tmp_path, tmp_path / "generation_config.json":
        config = text_config(
            folder, {"num_beams": 2, "eos_token_id": 8}, generation_config=str(path)
        )
        assert (config.sampling_defaults, config.end_tokens) == ({"top_k": 3}, {2, 8})
    with pytest.raises(StartError, match="no such file"):
        text_config(folder, generation_config=str(tmp_path / "absent"))


def test_overrides_replace_single_defaults_of_the_file(folder):
    file = {"do_sample": False, "top_k": 5, "top_p": 0.5}
    config = text_config(folder, file, override_generation_config={"temperature": 0.7, "top_k": 9})
    assert config.sampling_defaults == {"temperature": 0.7, "top_k": 9, "top_p": 0.5}


@pytest.mark.parametrize(
    ("setting", "value", "complaint"),
    [
        ("override_generation_config", {"temprature": 1}, "sets temprature, which is not one of"),
        ("override_generation_config", {"top_p": 2}, "^--override-generation-config sets top_p"),
        ("override_generation_config", {"max_new_tokens": 9}, "in vLLM caps every request"),
        ("default_chat_template_kwargs", {"messages": []}, "cannot set messages"),
    ],
)
def test_defaults_that_cannot_be_honoured_are_refused(folder, setting, value, complaint):
    with pytest.raises(StartError, match=complaint):
        text_config(folder, **{setting: value})
