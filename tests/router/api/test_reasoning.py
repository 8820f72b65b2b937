"""Reasoning and calls on the chat route, from a real server whose model says what it is told."""

import json

import pytest

from tests.support.scripted import reply, scripted_server

CHAT = "/v1/chat/completions"
USER = [{"role": "user", "content": "When is high tide?"}]
PORT = {
    "type": "object",
    "properties": {"port": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["port"],
}
TOOLS = [
    {"type": "function", "function": {"name": n, "parameters": PORT}} for n in ("tide", "wind")
]
METRES = {"type": "object", "properties": {"m": {"type": "integer"}}, "required": ["m"]}
AS_METRES = {"type": "json_schema", "json_schema": {"name": "height", "schema": METRES}}
LONG_THOUGHT = "The table, the moon and 船 🚢 all have a say. " * 20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("agent")) as server:
        yield server


@pytest.fixture(scope="module")
def opening_server(tmp_path_factory):
    """Its prompt opens the reasoning, whose marks are ordinary text."""
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}<think>\n"
    with scripted_server(tmp_path_factory.mktemp("opens"), template, tokens=()) as server:
        yield server


def chat(server, text, **fields):
    """The message with its finish reason and usage, having checked that a stream gives the same."""
    server.says(text)
    body = {"messages": USER, "temperature": 0, "max_tokens": 900} | fields
    whole = server.post(CHAT, **body)
    (choice,), usage = whole["choices"], whole["usage"]
    *chunks, last, _ = server.stream(
        CHAT, **body, stream=True, stream_options={"include_usage": True}
    )
    message, deltas = choice["message"], [chunk["choices"][0]["delta"] for chunk in chunks]
    for name in "content", "reasoning", "reasoning_content":
        assert "".join(delta.get(name, "") for delta in deltas) == (message.get(name) or "")
    pieces = [piece for delta in deltas for piece in delta.get("tool_calls", [])]
    for index, call in enumerate(message.get("tool_calls", [])):
        own = [piece["function"] for piece in pieces if piece["index"] == index]
        assert own[0]["name"] == call["function"]["name"]
        assert "".join(each["arguments"] for each in own) == call["function"]["arguments"]
    assert chunks[-1]["choices"][0]["finish_reason"] == choice["finish_reason"]
    assert last["usage"]["completion_tokens_details"] == usage["completion_tokens_details"]
    return message | usage | usage["completion_tokens_details"] | choice | {"pieces": pieces}


def calls_of(message):
    functions = [call["function"] for call in message.get("tool_calls", [])]
    return [(each["name"], json.loads(each["arguments"])) for each in functions]


def count(server, text):
    return len(server.tokenizer.encode(text, add_special_tokens=False))


def test_reasoning_comes_apart_and_is_counted(server):
    got = chat(server, reply("  At noon.", "Look it up.\n\nThere."))
    assert (got["reasoning"], got["content"]) == ("Look it up.\n\nThere.", "  At noon.")
    assert got["reasoning_content"] == got["reasoning"]
    assert got["reasoning_tokens"] == count(server, "\nLook it up.\n\nThere.\n")


def test_also_where_the_prompt_opens_it(opening_server):
    got = chat(opening_server, "1 <b> 2 </thin 3\n</think>\n\nAt noon.")
    assert (got["reasoning"], got["content"]) == ("1 <b> 2 </thin 3\n", "At noon.")
    assert got["reasoning_tokens"] == count(opening_server, "1 <b> 2 </thin 3\n")


def test_reasoning_that_is_cut_off_is_not_content(server):
    got = chat(server, reply("Noon.", LONG_THOUGHT), max_tokens=9)
    assert (got["content"], got["finish_reason"], got["reasoning_tokens"]) == ("", "length", 8)


@pytest.mark.parametrize("tools", [TOOLS, []])
def test_marks_after_the_start_are_content(server, tools):
    text = "Write <think>so</think>."
    assert chat(server, text, tools=tools)["content"] == text


def test_it_can_be_left_out_or_switched_off(server):
    got = chat(server, reply("Noon.", "Hm."), include_reasoning=False)
    assert (got["content"], "reasoning" in got, got["reasoning_tokens"] > 0) == (
        "Noon.",
        False,
        True,
    )
    prompt = server.post("/chat_tokenize", messages=USER, reasoning_effort="none")["templated_text"]
    assert prompt.startswith("Effort: none")
    assert prompt.endswith("</think>\n\n")


def test_a_continued_message_goes_on_where_it_stopped(server):
    def continued(start):
        messages = [*USER, {"role": "assistant", "content": start}]
        got = chat(
            server, " so.\n</think>\n\nNoon.", messages=messages, continue_final_message=True
        )
        return got.get("reasoning"), got["content"]

    assert continued("<think>\nAnd") == (" so.", "Noon.")
    assert continued("And") == (None, " so.\n</think>\n\nNoon.")


def test_other_routes_stay_raw(server):
    server.says(text := reply("Noon.", "Hm.", [("tide", {"port": "Oslo"})]))
    completion = server.post("/v1/completions", prompt="a", max_tokens=200)
    assert completion["choices"][0]["text"] == text
    assert server.post("/generate", inputs="a")["generated_text"] == text


@pytest.mark.parametrize("budget", [0, 1, 7, 30])
@pytest.mark.parametrize("name", ["server", "opening_server"])
def test_a_budget_closes_the_reasoning(request, name, budget):
    server = request.getfixturevalue(name)
    text = "<think>" * (name == "server") + "abcdefghij" * 4 + " Noon."
    got = chat(server, text, thinking_token_budget=budget)
    assert got["reasoning_tokens"] == budget
    assert got["content"]


def test_a_budget_never_cuts_a_character(server):
    for budget in range(3, 9):
        got = chat(server, reply("Noon.", "𝄞" * 9), thinking_token_budget=budget)
        assert set(got["reasoning"]) == {"𝄞"}


def test_a_budget_leaves_content_alone(server):
    for text in LONG_THOUGHT[:90], reply(LONG_THOUGHT[:90], "Hm."):
        assert chat(server, text, thinking_token_budget=9)["content"] == LONG_THOUGHT[:90]


@pytest.mark.parametrize(
    ("constraint", "answer"),
    [
        ({"response_format": AS_METRES}, '{"m": 2}'),
        ({"guided_regex": "[0-9]+ m"}, "2 m"),
        ({"guided_choice": ["high", "low"]}, "low"),
        ({"guided_grammar": 'root ::= "up" | "down"'}, "down"),
    ],
)
def test_a_constraint_applies_after_the_reasoning(server, constraint, answer):
    got = chat(server, reply(f"~~{answer}~~", "Two {metres}."), **constraint)
    assert (got["reasoning"], got["content"], got["finish_reason"]) == (
        "Two {metres}.",
        answer,
        "stop",
    )
    assert chat(server, answer, **constraint)["content"] == answer


@pytest.mark.parametrize("name", ["server", "opening_server"])
def test_reasoning_ends_in_time_for_a_constrained_answer(request, name):
    text = "<think>" * (name == "server") + "tide " * 200 + '{"m": 2}'
    got = chat(request.getfixturevalue(name), text, response_format=AS_METRES, max_tokens=60)
    assert (got["content"], got["finish_reason"]) == ('{"m": 2}', "stop")
    assert 20 <= got["reasoning_tokens"] <= 30


def test_a_stop_before_the_constrained_answer_is_complete_gives_length(server):
    text = reply('{"m": 2}', "Hm; two.")
    for stop, reason in (";", "length"), (": ", "length"), ("@", "stop"):
        assert chat(server, text, response_format=AS_METRES, stop=stop)["finish_reason"] == reason


def test_with_tools_an_answer_inside_unclosed_reasoning_is_content_too(server):
    got = chat(server, "<think>At noon.", tools=TOOLS)
    assert (got["reasoning"], got["content"], got["finish_reason"]) == (*["At noon."] * 2, "stop")
    assert chat(server, "<think>At noon.", tools=TOOLS, max_tokens=3)["content"] == ""
    assert chat(server, "<think>At noon.")["content"] == ""
    for path in "/v1/responses", "/v1/messages":
        tool = {"name": "tide", "parameters": PORT, "input_schema": PORT}
        body = {"input": "a", "tools": [tool | {"type": "function"}]}
        if path == "/v1/messages":
            body = {"messages": USER, "tools": [tool], "max_tokens": 99}
        response = server.post(path, **body)
        last = response["output"][-1]["content"] if "output" in response else response["content"]
        assert last[-1]["text"] == "At noon."


@pytest.mark.parametrize("tools", [TOOLS, []])
def test_reasoning_that_is_closed_twice(server, tools):
    got = chat(server, "<think>Hm.</think>\n</think>\nAt noon.", tools=tools)
    assert (got["reasoning"], got["content"]) == ("Hm.", "At noon.")


def test_vertex_gets_the_content_and_a_line_for_each_call(server):
    server.says(reply("Aye.", "Hm.", [("tide", {"port": "A"})] * 2))
    (text,) = server.post("/vertex", instances=[{"messages": USER, "tools": TOOLS}])["predictions"]
    assert text.split("\n") == ["Aye.", *['{"name": "tide", "arguments": {"port": "A"}}'] * 2]


def test_calls_stream_in_the_models_order_and_several_go_to_one_tool(server):
    calls = [("tide", {"days": 2, "port": " Oslo\n"}), ("tide", {"port": "Bergen"})]
    got = chat(server, reply("Checking.", "<tool_call> is next.", calls), tools=TOOLS)
    assert (got["reasoning"], got["content"]) == ("<tool_call> is next.", "Checking.")
    assert (calls_of(got), got["finish_reason"]) == (calls, "tool_calls")
    assert list(calls_of(got)[0][1]) == ["days", "port"]
    assert len(got["pieces"]) > 20
    assert len({call["id"] for call in got["tool_calls"]}) == 2
    forced = {"tools": TOOLS[:1], "tool_choice": "required"}
    assert calls_of(chat(server, reply("", "Hm.", calls), **forced)) == calls
    assert (
        calls_of(chat(server, reply(calls=calls), **forced, parallel_tool_calls=False)) == calls[:1]
    )


def test_a_model_with_more_to_say_is_not_made_to_call_again(server):
    first, second = (reply(calls=[(name, {"port": "A"})]) for name in ("tide", "wind"))
    got = chat(server, f"{first}\nAnd then:\n{second}\n", tools=TOOLS)
    assert (got["content"], [name for name, _ in calls_of(got)]) == ("And then:", ["tide", "wind"])
    got = chat(server, f"{first}\nAnd then:", tools=TOOLS, parallel_tool_calls=False)
    assert (got["content"], len(calls_of(got))) == (None, 1)


def test_tools_with_a_response_format_give_a_call_or_the_answer(server):
    both = {"tools": TOOLS, "response_format": AS_METRES}
    call = [("wind", {"port": "Oslo"})]
    assert calls_of(chat(server, reply("", "Hm.", call), **both)) == call
    got = chat(server, reply('~{"m": 2}', "Hm."), **both)
    assert (got["content"], got["finish_reason"]) == ('{"m": 2}', "stop")


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_are_called_and_all_are_shown(server, mode):
    allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "wind"}}]}
    fields = {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    text = reply(calls=[("tide wind", {"port": "Oslo"})])
    assert calls_of(chat(server, text, **fields)) == [("wind", {"port": "Oslo"})]
    assert '"tide"' in server.post("/chat_tokenize", messages=USER, **fields)["templated_text"]


def test_optional_tools_go_with_ignore_eos_and_min_tokens(server):
    text = reply(calls=[("tide", {"port": "Oslo"})])
    got = chat(server, "Aye.</s>And on.", tools=TOOLS, ignore_eos=True, max_tokens=30)
    assert (got["content"], got["completion_tokens"]) == ("Aye.And on.", 30)
    got = chat(server, text + "More. " * 30, tools=TOOLS, min_tokens=80)
    assert (len(calls_of(got)), got["completion_tokens"] >= 80) == (1, True)


def test_the_second_turn_of_a_tool_loop_comes_from_the_prefix_cache(server):
    fields = {"tools": TOOLS, "cache_salt": "a loop"}
    first = chat(
        server, reply("Checking.", LONG_THOUGHT[:199], [("tide", {"port": "Oslo"})]), **fields
    )
    result = {"role": "tool", "tool_call_id": first["tool_calls"][0]["id"], "content": "1.2"}
    second = server.post(CHAT, messages=[*USER, first["message"], result], max_tokens=1, **fields)
    cached = second["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert first["total_tokens"] - 33 <= cached <= first["total_tokens"]
    assert first["completion_tokens"] > 3 * 33


def test_the_log_and_info_say_what_was_learnt(server):
    assert r"Reply format: reasoning '<think>\n$reasoning\n</think>\n\n', tool calls" in server.log
    assert server.info["reply_format"]["calls"]["call"] == [
        '<tool_call>\n{"name": "$name", "arguments": $arguments}\n</tool_call>'
    ]
