import json

import jsonschema
import pytest

from tests.support.checkpoints import (
    CHAT_TEMPLATE,
    END_TOKEN,
    byte_level_tokenizer,
    save_tiny_llama,
    save_tokenizer,
)
from tests.support.oracle import Oracle
from tests.support.server import ForkedServer

SCHEMAS = {
    "load": {
        "type": "object",
        "properties": {"what": {"$ref": "#/$defs/word"}, "tons": {"enum": [1, 20]}},
        "required": ["what", "tons"],
        "$defs": {"word": {"type": "string", "maxLength": 9}},
    },
    "sail": {"type": "object", "properties": {}},
}
TOOLS = [
    {"type": "function", "function": {"parameters": schema, "name": name, "description": "é"}}
    for name, schema in SCHEMAS.items()
]
ODD_TOOLS = [
    {"function": {"name": "a", "parameters": {"properties": {"b": {"uniqueItems": True}}}}}
]
USER = [{"role": "user", "content": "Make ready."}]
PAST = [
    *USER,
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {
                "id": "1",
                "type": "function",
                "function": {"name": "sail", "arguments": '{"knots": 3}'},
            }
        ],
    },
    {"role": "tool", "tool_call_id": "1", "content": "Under way."},
]


@pytest.fixture(scope="module")
def tagging_server(tmp_path_factory):
    """The opening tag is one token, as in Qwen's models, and the closing one is plain text."""
    folder, tokenizer = save_tiny_llama(tmp_path_factory.mktemp("tags")), byte_level_tokenizer()
    tokenizer.add_tokens(["<tool_call>", "<em>"])
    save_tokenizer(folder, tokenizer, CHAT_TEMPLATE + "{# <tool_call> #}")
    with ForkedServer(folder, max_batch_total_tokens=16_384) as server:
        server.opening_tag = tokenizer.token_to_id("<tool_call>")
        yield server


def choices(server, **options):
    """Unary, having checked that a stream gives the same."""
    body = {"messages": USER, "tools": TOOLS, "n": 6, "seed": 0, "max_tokens": 500} | options
    whole = server.post("/v1/chat/completions", **body)["choices"]
    *chunks, _ = server.stream("/v1/chat/completions", **body, stream=True)
    for choice in whole:
        parts = [c for chunk in chunks for c in chunk["choices"] if c["index"] == choice["index"]]
        assert parts[-1]["finish_reason"] == choice["finish_reason"]
        words = "".join(part["delta"].get("content", "") for part in parts)
        assert words == (choice["message"]["content"] or "")
        deltas = [call for part in parts for call in part["delta"].get("tool_calls", [])]
        calls = choice["message"].get("tool_calls", [])
        if choice["finish_reason"] != "length":
            assert {delta["index"] for delta in deltas} == set(range(len(calls)))
        for index, call in enumerate(calls):
            own = [delta["function"] for delta in deltas if delta["index"] == index]
            joined = {"name": own[0]["name"], "arguments": "".join(f["arguments"] for f in own)}
            assert joined == call["function"]
    return whole


def called(choice):
    for call in choice["message"]["tool_calls"]:
        schema = SCHEMAS[call["function"]["name"]] | {"additionalProperties": False}
        jsonschema.validate(json.loads(call["function"]["arguments"]), schema)
    return [call["function"]["name"] for call in choice["message"]["tool_calls"]]


@pytest.mark.parametrize("server_name", ["tiny_server", "tagging_server"])
@pytest.mark.parametrize(
    ("tool_choice", "names"),
    [
        ("required", {"load", "sail"}),
        ({"type": "function", "function": {"name": "load"}}, {"load"}),
        ("sail", {"sail"}),
    ],
    ids=range(3),
)
def test_a_forced_call_always_matches_its_schema(request, server_name, tool_choice, names):
    server = request.getfixturevalue(server_name)
    responses = choices(server, tool_choice=tool_choice, parallel_tool_calls=False, temperature=9)
    assert {(c["finish_reason"], c["message"]["content"]) for c in responses} == {
        ("tool_calls", None)
    }
    assert {name for choice in responses for (name,) in [called(choice)]} == names


@pytest.mark.parametrize("count", [5, 33])
def test_a_call_that_is_cut_off_is_left_out(tiny_server, count):
    for choice in choices(tiny_server, tool_choice="load", max_tokens=count):
        assert choice["finish_reason"] == "length"
        assert choice["message"] == {"role": "assistant", "content": None}


@pytest.mark.parametrize("server_name", ["tiny_server", "tagging_server"])
def test_a_stop_token_before_the_end_of_a_call_gives_length(request, server_name):
    server, options = request.getfixturevalue(server_name), {"tool_choice": "load", "n": 1}
    (whole,) = choices(server, **options, return_token_ids=True)
    for token in whole["token_ids"][0], whole["token_ids"][9]:
        (choice,) = choices(server, **options, stop_token_ids=[token])
        assert (choice["finish_reason"], "tool_calls" in choice["message"]) == ("length", False)


def test_tools_do_not_make_special_tokens_visible(tagging_server):
    options = {"logit_bias": {END_TOKEN: 100}, "include_stop_str_in_output": True, "n": 1}
    (choice,) = choices(tagging_server, **options)
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "stop")


def test_auto_lets_the_model_speak_and_none_hides_the_tools(tiny_server):
    for choice in choices(tiny_server, max_tokens=20):
        assert choice["message"]["content"]
        assert "tool_calls" not in choice["message"]
    assert choices(tiny_server, tool_choice="none", max_tokens=9) == choices(
        tiny_server, tools=None, max_tokens=9
    )


def test_auto_holds_the_calls_that_the_model_begins_to_their_schemas(tagging_server):
    responses = choices(
        tagging_server,
        logit_bias={tagging_server.opening_tag: 4, END_TOKEN: 4},
        temperature=1,
        n=16,
    )
    with_calls = [choice for choice in responses if choice["finish_reason"] == "tool_calls"]
    assert max(len(called(choice)) for choice in with_calls) > 1
    assert any(choice["message"]["content"] for choice in with_calls)


def test_auto_allows_tokens_that_are_not_text_and_tools_with_odd_keywords(tagging_server):
    mark = tagging_server.opening_tag + 1
    (choice,) = choices(tagging_server, tools=ODD_TOOLS, logit_bias={mark: 100}, max_tokens=2, n=1)
    assert choice["message"]["content"] == "<em><em>"


def test_a_tool_whose_schema_is_made_of_parts(tiny_server):
    part = {"properties": {"b": {"const": 2}}, "required": ["b"]}
    schema = {
        "properties": {"a": {"const": 1}},
        "required": ["a"],
        "allOf": [part],
        "maxProperties": 2,
    }
    tools = [{"function": {"name": "f", "parameters": schema}}]
    for choice in choices(tiny_server, tools=tools, tool_choice="f"):
        assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) == {
            "a": 1,
            "b": 2,
        }


def test_a_template_that_knows_tools_renders_them_as_in_transformers(tiny_server, tiny_model):
    rendered = tiny_server.post("/chat_tokenize", messages=USER, tools=TOOLS)["templated_text"]
    expected = Oracle(tiny_model).tokenizer.apply_chat_template(
        USER, tools=TOOLS, add_generation_prompt=True, tokenize=False
    )
    assert rendered == expected


def test_a_template_that_does_not_is_given_them_as_text(real_server):
    rendered = real_server.post("/chat_tokenize", messages=PAST, tools=TOOLS)["templated_text"]
    assert json.dumps(TOOLS[0]["function"], ensure_ascii=False) in rendered
    assert 'assistant\n{"name": "sail", "arguments": {"knots": 3}}<|im_end|>' in rendered


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"tool_choice": "row"}, "`tool_choice` must be"),
        ({"tool_choice": "required", "tools": []}, "`tool_choice` must be"),
        ({"tools": 2 * TOOLS}, "with different names"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "`tools.0.function.name`"),
        ({"tools": [{"function": {"name": ""}}]}, "`tools.0.function.name`"),
        ({"tools": [{"function": {"name": "é" * 129}}]}, "`tools.0.function.name`"),
        (
            {"tools": [{"function": {"name": "a", "parameters": {"type": "array"}}}]},
            "not an object",
        ),
        ({"tools": ODD_TOOLS, "tool_choice": "required"}, "uniqueItems"),
        ({"tool_choice": "required", "stop": ","}, "`stop` could cut a tool call short"),
        ({"tools": [{"function": ODD_TOOLS[0]["function"] | {"strict": True}}]}, "uniqueItems"),
    ],
    ids=range(10),
)
def test_bad_tools(tiny_server, changes, complaint):
    body = {"messages": USER, "tools": TOOLS} | changes
    response = tiny_server.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 400
    assert complaint in response.json()["error"]["message"]
