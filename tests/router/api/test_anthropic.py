"""Anthropic's Messages API through its own SDK, with a model that says what each test needs."""

import json
import re
import secrets

import anthropic
import pytest

from tests.support.scripted import reply, scripted_server

CONTEXT = 2048
USER = {"role": "user", "content": "Make ready."}
SCHEMA = {"type": "object", "properties": {"what": {"type": "string"}, "tons": {"type": "number"}}}
TOOLS = [
    {"name": "load", "description": "Fills the hold.", "input_schema": SCHEMA},
    {"name": "sail", "input_schema": {"type": "object", "properties": {}}},
]
FUNCTIONS = [
    {
        "type": "function",
        "function": {"name": "load", "description": "Fills the hold.", "parameters": SCHEMA},
    },
    {"type": "function", "function": {"name": "sail", "parameters": TOOLS[1]["input_schema"]}},
]
LOAD, SAIL = ("load", {"tons": 2.5, "what": 'é "grain"\n\u2028🚢'}), ("sail", {})
EPHEMERAL = {"cache_control": {"type": "ephemeral"}}
DELTAS = {"text": "(text_delta )+", "thinking": "(thinking_delta )+signature_delta "}
ORDER = re.compile(
    f"message_start (text {DELTAS['text']}content_block_stop "
    f"|thinking {DELTAS['thinking']}content_block_stop "
    "|tool_use (input_json_delta )*content_block_stop )*message_delta message_stop"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("agent"), max_total_tokens=CONTEXT) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    options = {"max_retries": 0, "timeout": 600, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=server.url, api_key="none", **options) as client:
        yield client


def brief(message):
    """Its blocks without their ids and signatures."""
    return [
        (block.name, block.input) if block.type == "tool_use" else getattr(block, block.type)
        for block in message.content
    ]


def both(client, **fields):
    """The whole response, and the one that the SDK puts together from a stream."""
    body = {"model": "any", "max_tokens": 500, "messages": [USER]} | fields
    extra = body.pop("extra_body", {})
    # Each has its own salt, so that neither finds the other's prompt in the cache.
    whole = client.messages.create(**body, extra_body={"cache_salt": secrets.token_hex()} | extra)
    extra = {"cache_salt": secrets.token_hex()} | extra
    with client.messages.stream(**body, extra_body=extra) as stream:
        names = []
        for event in stream:
            if event.type == "content_block_start":
                names.append(event.content_block.type)
            elif event.type.startswith(("content_block", "message")):
                names.append(event.delta.type if event.type.endswith("k_delta") else event.type)
        streamed = stream.get_final_message()
    assert ORDER.fullmatch(" ".join(names)), names
    assert (streamed.stop_reason, streamed.stop_sequence) == (
        whole.stop_reason,
        whole.stop_sequence,
    )
    assert streamed.usage.to_dict() == whole.usage.to_dict()
    return whole, streamed


def ask(client, **fields):
    whole, streamed = both(client, **fields)
    assert brief(streamed) == brief(whole)
    for key in "type", "signature":
        assert [getattr(block, key, None) for block in streamed.content] == [
            getattr(block, key, None) for block in whole.content
        ]
    return whole


def assert_same_prompt(server, body, chat):
    """The chat route's prompt has the same length, and all of it but the last block is cached."""
    salt = {"cache_salt": secrets.token_hex(), "max_tokens": 1}
    usage = server.post("/v1/messages", **body | salt)["usage"]
    assert server.post("/v1/messages/count_tokens", **body) == {
        "input_tokens": usage["input_tokens"]
    }
    # With a block's worth of tokens after the prompt, all of the prompt is in whole blocks.
    server.says("1" * 99)
    server.post("/v1/messages", **body | salt | {"max_tokens": 99})
    prompt = server.post("/tokenize", **chat)["tokens"]
    assert len(prompt) == usage["input_tokens"], server.post("/chat_tokenize", **chat)
    longer = prompt + server.tokenizer.encode("1" * 40, add_special_tokens=False).ids
    usage = server.post("/v1/completions", prompt=longer, **salt)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= len(prompt)


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def turn(role, *content):
    return {"role": role, "content": list(content)}


def use(id_, name, arguments):
    return {"type": "tool_use", "id": id_, "name": name, "input": arguments}


def result(id_, content, **fields):
    return {"type": "tool_result", "tool_use_id": id_, "content": content, **fields}


def call(id_, name, arguments):
    return {"id": id_, "function": {"name": name, "arguments": json.dumps(arguments)}}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


@pytest.mark.parametrize(
    ("written", "blocks", "reason"),
    [
        ("", [], "end_turn"),
        ("Aye,\u2028 🚢.", ["Aye,\u2028 🚢."], "end_turn"),
        (reply("Aye.", "Is it\n\nsafe?"), ["Is it\n\nsafe?", "Aye."], "end_turn"),
        (reply(calls=[SAIL]), [SAIL], "tool_use"),
        (reply("Aye.", "Hm.", [LOAD, LOAD, SAIL]), ["Hm.", "Aye.", LOAD, LOAD, SAIL], "tool_use"),
    ],
    ids=range(5),
)
def test_a_reply_becomes_blocks(server, client, written, blocks, reason):
    server.says(written)
    message = ask(client, tools=TOOLS)
    assert (brief(message), message.stop_reason) == (blocks, reason)
    ids = [block.id for block in message.content if block.type == "tool_use"]
    assert len(set(ids)) == len(ids)
    assert (
        message.usage.output_tokens
        == len(server.tokenizer.encode(written, add_special_tokens=False)) + 1
    )
    assert bool(message.usage.output_tokens_details.thinking_tokens) == ("<think>" in written)
    counted = client.messages.count_tokens(model="any", messages=[USER], tools=TOOLS)
    assert counted.input_tokens == message.usage.input_tokens


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_reply_that_is_sent_back_gives_the_prompt_of_the_chat_route(server, client, display):
    reasoning, thinking = 'Is "it"\nsafe? 🚢', {"type": "adaptive", "display": display}
    server.says(reply("Aye.", reasoning, [LOAD, SAIL]))
    for message in both(client, tools=TOOLS, thinking=thinking):
        assert brief(message) == ["" if display == "omitted" else reasoning, "Aye.", LOAD, SAIL]
        first, second = (block.id for block in message.content[2:])
        blocks = [block.to_dict() for block in message.content]
        results = turn("user", result(first, "Full."), result(second, [text("Gone.")]))
        calls = [call(first, *LOAD), call(second, *SAIL)]
        chat = [
            USER,
            said("assistant", "Aye.", reasoning=reasoning, tool_calls=calls),
            said("tool", "Full.", tool_call_id=first),
            said("tool", "Gone.", tool_call_id=second),
        ]
        assert_same_prompt(
            server,
            {"messages": [USER, turn("assistant", *blocks), results], "tools": TOOLS},
            {"messages": chat, "tools": FUNCTIONS},
        )


BILLING = "x-anthropic-billing-header: cc_version=2.1; cch=71fea;"
DOCUMENT = {"type": "document", "source": {"type": "text", "data": "Fair."}, "title": "Log"}
FOUND = {"type": "search_result", "source": "almanac", "title": "Tide", "content": [text("High.")]}
DEFERRED = [TOOLS[0], TOOLS[1] | {"defer_loading": True}]
LOADING = [USER, turn("assistant", use("a", "load", {}))]
LOADING_AS_CHAT = [USER, said("assistant", "", tool_calls=[call("a", "load", {})])]
EQUIVALENTS = {
    "a system string": ({"system": "Be brief."}, {"messages": [said("system", "Be brief."), USER]}),
    "system blocks, without the billing line": (
        {"system": [text(BILLING), text("Be brief.", **EPHEMERAL), text("Be kind.")]},
        {"messages": [said("system", "Be brief.\nBe kind."), USER]},
    ),
    "a billing line in a string": (
        {"system": f"{BILLING}\nQuote {BILLING}"},
        {"messages": [said("system", f"Quote {BILLING}"), USER]},
    ),
    "system messages": (
        {
            "system": "A",
            "messages": [
                said("system", "B"),
                USER,
                said("system", "Gone", clear_at="next_user_message"),
                USER,
                said("system", "C", clear_at="next_user_message", output_config={"effort": "max"}),
            ],
            "output_config": {"effort": "low"},
        },
        {
            "messages": [
                said("system", "A\nB"),
                said("user", "Make ready.\nMake ready."),
                said("system", "C"),
            ],
            "reasoning_effort": "max",
        },
    ),
    "turns of one role": (
        {
            "messages": [
                USER,
                turn("user", text("Now."), text("")),
                turn(
                    "assistant",
                    {"type": "redacted_thinking", "data": "AAAA"},
                    text("A"),
                    text("ye."),
                ),
                turn(
                    "assistant",
                    {"type": "thinking", "thinking": "Hm.", "signature": "x"},
                    text("Sir."),
                ),
                USER,
            ]
        },
        {
            "messages": [
                said("user", "Make ready.\nNow."),
                said("assistant", "Aye.\nSir.", reasoning="Hm."),
                USER,
            ]
        },
    ),
    "an empty reply": (
        {"messages": [USER, turn("assistant"), USER]},
        {"messages": [USER, said("assistant", ""), USER]},
    ),
    "an empty prefill": ({"messages": [USER, said("assistant", "")]}, {}),
    "a prefill": (
        {"messages": [USER, said("assistant", "Aye")]},
        {"messages": [USER, said("assistant", "Aye")], "continue_final_message": True},
    ),
    "documents": (
        {"messages": [turn("user", DOCUMENT, FOUND)]},
        {"messages": [said("user", "Log\nFair.\nTide\nalmanac\nHigh.")]},
    ),
    "an error, and text beside it": (
        {
            "messages": [
                *LOADING,
                USER,
                turn("user", result("a", "Full.", is_error=True), text("So?")),
            ]
        },
        {
            "messages": [
                *LOADING_AS_CHAT,
                said("tool", "Error: Full.", tool_call_id="a"),
                said("user", "Make ready.\nSo?"),
            ]
        },
    ),
    "an error without content": (
        {"messages": [*LOADING, turn("user", result("a", None, status="failed"))]},
        {"messages": [*LOADING_AS_CHAT, said("tool", "Error", tool_call_id="a")]},
    ),
    "a deferred tool": ({"tools": DEFERRED}, {"tools": FUNCTIONS[:1]}),
    "a deferred tool that was loaded": (
        {
            "tools": DEFERRED,
            "messages": [
                *LOADING,
                turn("user", result("a", [{"type": "tool_reference", "tool_name": "sail"}])),
            ],
        },
        {
            "tools": FUNCTIONS,
            "messages": [
                *LOADING_AS_CHAT,
                said("tool", "The tool sail is now available.", tool_call_id="a"),
            ],
        },
    ),
    "examples of input": (
        {"tools": [TOOLS[0] | {"input_examples": [{"tons": 1}]}]},
        {
            "tools": [
                FUNCTIONS[0]
                | {
                    "function": FUNCTIONS[0]["function"]
                    | {"description": 'Fills the hold.\nExample input: {"tons":1}'}
                }
            ]
        },
    ),
    "no tool to be called": (
        {"tools": TOOLS, "tool_choice": {"type": "none"}},
        {"tools": FUNCTIONS, "tool_choice": "none"},
    ),
    "no thinking": (
        {"thinking": {"type": "disabled"}},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ),
    "an effort": ({"output_config": {"effort": "low"}}, {"reasoning_effort": "low"}),
    "template variables": 2 * ({"chat_template_kwargs": {"enable_thinking": False}},),
}


@pytest.mark.parametrize("name", EQUIVALENTS)
def test_the_prompt_is_that_of_the_same_chat(server, name):
    body, chat = ({"messages": [USER]} | each for each in EQUIVALENTS[name])
    assert_same_prompt(server, body, chat)


def test_the_check_of_prompts_sees_one_changed_token_at_the_end(server):
    def prefilled(words):
        return {"messages": [USER, said("assistant", words)], "continue_final_message": True}

    with pytest.raises(AssertionError, match=">="):
        assert_same_prompt(server, prefilled("7"), prefilled("8"))


def test_a_request_like_claude_codes_is_served_from_the_cache(server, client):
    def send(nonce):
        with client.beta.messages.stream(
            model="claude-opus",
            max_tokens=64_000,
            betas=["interleaved-thinking-2025-05-14", "context-management-2025-06-27"],
            system=[text(BILLING.replace("71fea", nonce)), text("Be brief. " * 9, **EPHEMERAL)],
            messages=[turn("user", text("Make ready.", **EPHEMERAL))],
            tools=TOOLS,
            metadata={"user_id": "{}"},
            thinking={"type": "enabled", "budget_tokens": 31_999},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        ) as stream:
            at_start = next(stream).message.usage.to_dict()
            message = stream.get_final_message()
        assert brief(message) == ["Hm.", SAIL]
        usage = message.usage
        assert at_start["input_tokens"] == usage.input_tokens
        return usage.input_tokens, usage.cache_read_input_tokens

    server.says(reply("", "Hm.", [SAIL]))
    length, cached = send("00000")
    assert cached == 0
    assert send("fffff") == ((length - 1) % 32 + 1, (length - 1) // 32 * 32)


@pytest.mark.parametrize(
    ("choice", "written", "blocks"),
    [
        ({"type": "auto"}, reply("Aye.", calls=[SAIL, LOAD]), ["Aye.", SAIL, LOAD]),
        ({"type": "auto", "disable_parallel_tool_use": True}, reply(calls=[SAIL, LOAD]), [SAIL]),
        ({"type": "any"}, reply("Aye.", calls=[SAIL, LOAD]), [SAIL, LOAD]),
        ({"type": "any", "disable_parallel_tool_use": True}, reply(calls=[LOAD, SAIL]), [LOAD]),
        ({"type": "none"}, "Aye.", ["Aye."]),
    ],
    ids=range(5),
)
def test_tool_choice(server, client, choice, written, blocks):
    server.says(written)
    assert brief(ask(client, tools=TOOLS, tool_choice=choice)) == blocks


def test_a_named_tool_is_called_whatever_the_model_would_say(server, client):
    server.says(reply(calls=[LOAD, SAIL]))
    message = ask(client, tools=TOOLS, tool_choice={"type": "tool", "name": "sail"})
    assert (brief(message), message.stop_reason) == ([SAIL], "tool_use")


def test_a_strict_tool_is_refused_if_its_schema_cannot_be_enforced(server, client):
    server.says("Aye.")
    schema = {"type": "object", "properties": {"what": {"type": "array", "uniqueItems": True}}}
    tool = {"name": "load", "input_schema": schema}
    assert brief(ask(client, tools=[tool])) == ["Aye."]
    with pytest.raises(anthropic.BadRequestError, match="uniqueItems"):
        ask(client, tools=[tool | {"strict": True}])


@pytest.mark.parametrize("is_older_field", [False, True])
def test_a_schema_holds_for_the_text_after_the_thinking(server, client, is_older_field):
    server.says(reply('Here: {"tons": 2}', "Hm."))
    form = {"type": "json_schema", "schema": SCHEMA}
    fields = {"output_format": form} if is_older_field else {"output_config": {"format": form}}
    assert brief(ask(client, extra_body=fields)) == ["Hm.", '{"tons": 2}']


def test_a_budget_ends_the_thinking(server, client):
    server.says(reply("Aye.", "1" * 99))
    message = ask(client, thinking={"type": "enabled", "budget_tokens": 10})
    assert [block.type for block in message.content] == ["thinking", "text"]
    assert 0 < message.usage.output_tokens_details.thinking_tokens <= 11


def test_a_prefill_is_continued_and_not_repeated(server, client):
    server.says(" aye.")
    assert brief(ask(client, messages=[USER, said("assistant", "Aye")])) == [" aye."]


def test_a_stop_sequence(server, client):
    server.says("One, two; three.")
    message = ask(client, stop_sequences=["four", "o; t"])
    assert (brief(message), message.stop_reason) == (["One, tw"], "stop_sequence")
    assert message.stop_sequence == "o; t"


def test_the_two_limits_have_their_own_reasons(server, client):
    server.says("1" * 99)
    message = ask(client, max_tokens=5)
    assert (brief(message), message.stop_reason) == (["11111"], "max_tokens")
    messages = [said("user", "1" * (CONTEXT - 50))]
    room = CONTEXT - client.messages.count_tokens(model="any", messages=messages).input_tokens
    for limit, reason in (room, "max_tokens"), (room + 1, "model_context_window_exceeded"):
        message = ask(client, messages=messages, max_tokens=limit)
        assert (message.usage.output_tokens, message.stop_reason) == (room, reason)


def test_a_reply_that_is_cut_at_any_token_has_only_whole_calls(server, client):
    small = ("load", {"tons": 1})
    written = reply("A", "H", [SAIL, small])
    server.says(written)
    length = len(server.tokenizer.encode(written, add_special_tokens=False))
    counts = []
    for limit in [*range(1, length, 3), length]:
        whole, streamed = both(client, tools=TOOLS, max_tokens=limit)
        assert whole.stop_reason == "max_tokens"
        count = len(whole.content)
        assert brief(whole) == brief(streamed)[:count]
        assert brief(whole)[2:] == [SAIL, small][: max(0, count - 2)]
        counts.append((count, len(streamed.content)))
    assert {(2, 3), (3, 4), (4, 4)} <= set(counts)


def test_a_stop_sequence_inside_a_call_is_reported_as_a_cut(server, client):
    server.says(reply("Aye.", calls=[LOAD]))
    whole, _ = both(client, tools=TOOLS, stop_sequences=["grain"])
    assert (brief(whole), whole.stop_reason, whole.stop_sequence) == (["Aye."], "max_tokens", None)


def test_each_event_is_named_and_on_one_line(server):
    server.says(reply("\u2028", "\u0085", [LOAD]))
    body = {"messages": [USER], "max_tokens": 500, "tools": TOOLS, "stream": True}
    lines = server.http.post("/v1/messages?beta=true", json=body).text.splitlines()
    for name, data, blank in zip(lines[::3], lines[1::3], lines[2::3], strict=True):
        assert (name, blank) == (f"event: {json.loads(data.removeprefix('data: '))['type']}", "")
    assert lines[-3] == "event: message_stop"


def test_the_model_is_listed(server, client):
    [listed] = client.models.list()
    assert (listed.id, listed.max_input_tokens) == (server.info["model_id"], CONTEXT - 1)
    assert client.models.retrieve(listed.id) == listed


def test_sampling_options_give_what_they_give_in_chat(tiny_server):
    def texts(**options):
        body = {"messages": [USER], "max_tokens": 20, "seed": 1, "ignore_eos": True} | options
        [block] = tiny_server.post("/v1/messages", **body)["content"]
        [choice] = tiny_server.post("/v1/chat/completions", **body)["choices"]
        assert block["text"] == choice["message"]["content"]
        return block["text"]

    options = {}, {"seed": 2}, {"temperature": 0}, {"top_k": 5}, {"top_p": 0.5}
    assert len({texts(**each) for each in options}) == len(options)
