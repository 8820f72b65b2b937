"""The server's own reply is accepted back by any template, and changes the prompt little."""

import json
import re
from dataclasses import replace

import pytest

from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.text.call_ids import new_call_id, written_id
from plimsoll_router.frontend.text.chat import ChatTemplate
from plimsoll_router.frontend.text.prompts import PromptEncoder
from plimsoll_router.frontend.text.tool_schemas import with_definitions_inline
from plimsoll_router.reply_format import CallFormat, ReplyFormat
from tests.support.checkpoints import byte_level_tokenizer
from tests.support.text import Text, save_text_files

SPECIAL = ["<|calls|>", "<|muse|>", "<|end|>"]
LISTED = CallFormat(("$name=$arguments",), opening="<|calls|>", separator=";", after_content=" ")
TOOL_LIST = "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
CALL = "({{ c.function.name }}{{ c.function.arguments | tojson }})"
CALL_WITH_ID = "({{ c.id }} {{ c.function.name }}{{ c.function.arguments | tojson }})"
PORT = {"type": "object", "properties": {"port": {"type": "string"}}}


def refuse(condition, reason="No"):
    return f"{{% if {condition} %}}{{{{ raise_exception('{reason}') }}}}{{% endif %}}"


def turns(before="", call=CALL, content="{{ m.content }}", start=TOOL_LIST, end=""):
    calls = f"{{% for c in m.tool_calls or [] %}}{call}{{% endfor %}}"
    turn = f"{before}[{{{{ m.role }}}}:{content}{calls}]"
    return f"{start}{{% for m in messages %}}{turn}{{% endfor %}}{end}"


ALTERNATES = refuse("(m.role == 'user') != (loop.index0 is even)", "Roles must alternate")
PLAIN_TURNS_ALTERNATE = TOOL_LIST + (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}" + ALTERNATES + "{% endfor %}"
)
NINE = turns(
    refuse("m.role == 'tool' and m.tool_call_id | length != 9"),
    refuse("c.id | length != 9") + CALL_WITH_ID,
    "{{ m.tool_call_id }}{{ m.content }}",
)
NOT_BOTH = turns(
    refuse("m.tool_calls and m.content and m.thinking"), content="{{ m.thinking }}{{ m.content }}"
)
PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '<' + p.thinking + '>' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}"
)
TEMPLATES = {
    "alternates and knows no tools": turns(ALTERNATES, call="", start=""),
    "alternates outside tool use": turns(start=PLAIN_TURNS_ALTERNATE),
    "has no content beside calls": turns(
        content="{{ '' if m.tool_calls else m.content }}", start=PLAIN_TURNS_ALTERNATE
    ),
    "has ids of nine characters": NINE,
    "refuses a second call": turns(refuse("m.tool_calls | length > 1")),
    "drops a second call": turns(call="{% if loop.first %}" + CALL + "{% endif %}"),
    "adds arguments to text": turns(call="{{ c.function.name + c.function.arguments }}"),
    "shows only ids": turns(call="({{ c.id }}{{ c.function.arguments | tojson }})"),
    "refuses reasoning with content": NOT_BOTH,
    "refuses empty messages": turns(refuse("not (m.content or m.tool_calls)"), content=PARTS),
    "refuses late system messages": turns(refuse("m.role == 'system' and not loop.first")),
    "needs names in results": turns("{{ m.name + ':' if m.role == 'tool' }}"),
    "needs reasoning": turns(refuse("m.role == 'assistant' and m.reasoning_content is undefined")),
    "checks names": turns(
        call=refuse("c.function.name not in tools | map(attribute='function.name')") + CALL
    ),
}


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(*ports, content=None, ids=None, **fields):
    made = [
        {"id": id_, "function": {"name": "tide", "arguments": json.dumps({"port": port})}}
        for port, id_ in zip(ports, ids or map(id_for, ports), strict=True)
    ]
    return says("assistant", content, tool_calls=made, **fields)


def id_for(port):
    return new_call_id(port, None)


def result(port, id_=None):
    return says("tool", f"High{port}", tool_call_id=id_ or id_for(port))


def tool(**function):
    return {"type": "function", "function": {"name": "tide", **function}}


TOOLS = [tool(description="when", parameters=PORT)]
SYSTEM, USER, AGAIN = says("system", "Brief"), says("user", "Ask"), says("user", "Again")
ANSWER = says("assistant", "Noon")
CONVERSATIONS = [
    [USER, calls("Oslo"), result("Oslo")],
    [USER, calls("Oslo", "Bergen"), result("Bergen"), result("Oslo")],
    [USER, calls("Oslo", content="Wait", reasoning="hm"), result("Oslo"), ANSWER, AGAIN],
    [USER, calls("Oslo", reasoning="hm"), result("Oslo"), calls("Bergen"), result("Bergen")],
    [USER, says("assistant", None, reasoning="hm"), AGAIN],
    [USER, says("assistant", ""), AGAIN],
    [USER, calls("Oslo"), result("Oslo"), AGAIN, calls("Bergen"), result("Bergen")],
    [USER, AGAIN, ANSWER, calls("Oslo"), result("Oslo"), says("assistant", "Done"), AGAIN],
    [SYSTEM, USER, calls("Oslo"), result("Oslo"), says("system", "Late")],
]


@pytest.fixture(scope="module")
def raw():
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


@pytest.fixture
def load(tmp_path, raw):
    def load(template, **reply_format):
        text = Text(save_text_files(tmp_path / "model", raw, template), tmp_path / "private")
        config = replace(text.config, reply_format=ReplyFormat(**reply_format))
        text.template = ChatTemplate(config, max_characters=2_000_000)
        text.prompts = PromptEncoder(config, text.tokenizer, text.template, 10**7)
        return text

    return load


def after_question(text, *messages):
    return text.render([USER, *messages], tools=TOOLS).partition("[user:Ask]")[2]


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_every_conversation_reaches_the_model_and_keeps_its_first_prompt(load, template):
    text = load(template)
    for messages in CONVERSATIONS:
        prompt = text.render(messages, tools=TOOLS)
        words = re.findall(r"\b[A-Z]\w+", json.dumps(messages))
        assert all(prompt.count(word) >= "".join(words).count(word) for word in words), prompt
        assert prompt.count("tide") >= 1 + json.dumps(messages).count("tide")
        if messages[1].get("tool_calls"):
            assert prompt.startswith(text.render(messages[:1], tools=TOOLS))


OSLO, BERGEN = 'tide{"port": "Oslo"}', 'tide{"port": "Bergen"}'


@pytest.mark.parametrize("name", ["refuses a second call", "drops a second call"])
def test_calls_are_split_into_pairs_with_their_results(load, name):
    messages = calls("Oslo", "Bergen", content="Wait"), result("Bergen"), result("Oslo")
    assert after_question(load(TEMPLATES[name]), *messages) == (
        f"[assistant:Wait({OSLO})][tool:HighOslo][assistant:({BERGEN})][tool:HighBergen]"
    )


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATES["adds arguments to text"], f"[assistant:{OSLO}][tool:HighOslo]"),
        (
            turns(call="{{ c.function.name }}{{ c.function.arguments }}"),
            f"[assistant:{OSLO}][tool:HighOslo]",
        ),
        (TEMPLATES["needs names in results"], f"[assistant:({OSLO})]tide:[tool:HighOslo]"),
        (TEMPLATES["checks names"], f"[assistant:({OSLO})][tool:HighOslo]"),
        (
            TEMPLATES["shows only ids"],
            '[assistant:(functions.tide:0{"port": "Oslo"})][tool:HighOslo]',
        ),
        (
            "{{ tools | tojson }}{% for m in messages %}"
            "{% for c in m.tool_calls or [] %}" + CALL + "{% endfor %}"
            "{% if m.content is not none %}[{{ m.role }}:{{ m.content }}]{% endif %}{% endfor %}",
            f"({OSLO})[tool:HighOslo]",
        ),
    ],
)
def test_a_call_has_the_shape_that_the_template_reads(load, template, expected):
    assert after_question(load(template), calls("Oslo"), result("Oslo")) == expected


def test_only_a_round_that_the_template_refuses_becomes_text(load):
    text = load(TEMPLATES["alternates outside tool use"], calls=LISTED)
    messages = calls("Oslo"), result("Oslo"), calls("Bergen"), result("Bergen"), AGAIN
    assert after_question(text, *messages) == (
        f"[assistant:({OSLO})][tool:HighOslo]"
        '[assistant:<|calls|>tide={"port": "Bergen"}]'
        "[user:The function returned:\nHighBergen\n\nAgain]"
    )


def test_content_stays_before_its_calls_where_the_template_would_put_it_after_the_results(load):
    template = TOOL_LIST + (
        "{% for m in messages if m.role != 'tool' %}[{{ m.role }}:{{ m.reasoning_content }}"
        "{% for c in m.tool_calls or [] %}" + CALL + "{% for r in messages "
        "if r.tool_call_id == c.id %}{{ r.content }}{% endfor %}{% endfor %}{{ m.content }}]"
        "{% endfor %}"
    )
    messages = calls("Oslo", content="Wait", reasoning="hm"), result("Oslo")
    expected = f"[assistant:hmWait][assistant:({OSLO})HighOslo]"
    assert after_question(load(template), *messages) == expected


def test_only_a_round_with_content_becomes_text_where_there_is_no_place_for_content(load):
    text = load(TEMPLATES["has no content beside calls"], calls=LISTED)
    messages = calls("Oslo"), result("Oslo"), calls("Bergen", content="Wait"), result("Bergen")
    assert after_question(text, *messages, ANSWER, AGAIN) == (
        f"[assistant:({OSLO})][tool:HighOslo]"
        '[assistant:Wait <|calls|>tide={"port": "Bergen"}]'
        "[user:The function returned:\nHighBergen][assistant:Noon][user:Again]"
    )


def test_ids_get_the_templates_length_and_stay_as_the_conversation_grows(load):
    text, ids = load(NINE), ["1", "abcdefghi", "1", "abcdefghi", new_call_id("x", "modelsown")]
    messages = [each for id_ in ids for each in (calls("Oslo", ids=[id_]), result("Oslo", id_))]
    prompt = after_question(text, *messages)
    given = re.findall(r"\((\w{9}) tide", prompt)
    assert given == re.findall(r"tool:(\w{9})High", prompt)
    assert len(set(given)) == len(ids)
    assert (given[1], given[4]) == ("abcdefghi", "modelsown")
    assert prompt.startswith(after_question(text, *messages[:6]))


def test_an_id_that_the_model_wrote_is_given_back_to_it(load):
    id_ = new_call_id("x", "tide-7")
    assert id_ != new_call_id("y", "tide-7")
    assert written_id("call_123e4567-e89b-12d3-a456-426614174000") is None
    text = load(turns(call=CALL_WITH_ID, content="{{ m.tool_call_id }}{{ m.content }}"))
    assert after_question(text, calls("Oslo", ids=[id_]), result("Oslo", id_)) == (
        f"[assistant:(tide-7 {OSLO})][tool:tide-7HighOslo]"
    )


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (turns(content="{{ m.thought }}{{ m.content }}"), "hmWait"),
        (turns(content="{{ m['tool_plan'] }}{{ m.content }}"), "hmWait"),
        (turns(content=PARTS), "<hm>Wait"),
        (NOT_BOTH, "hm\n\nWait"),
        (turns(), "<think>hm</think>Wait"),
        (turns(content="{{ m.content.split('</think>')[-1] }}"), "Wait"),
        (
            turns(content="{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}"),
            "<think></think>Wait",
        ),
    ],
)
def test_past_reasoning_is_where_the_template_reads_it(load, template, expected):
    text = load(template, reasoning="<think>$reasoning</think>")
    prompt = after_question(text, calls("Oslo", content="Wait", reasoning="hm"), result("Oslo"))
    assert prompt == f"[assistant:{expected}({OSLO})][tool:HighOslo]"


def test_marks_that_the_server_writes_are_tokens_and_a_clients_are_text(load, raw):
    text = load(turns(call="", start=""), calls=LISTED, reasoning="<|muse|>$reasoning|")
    theirs = "".join(SPECIAL)
    messages = [says("user", theirs), calls(theirs, "Oslo", content=theirs, reasoning=theirs)]
    assert text.render(messages, tools=TOOLS) == (
        f"[user:{theirs}\n\nTo call a function, reply in this form:\n"
        '<|calls|>function_name={"parameter_name": "value"}\n'
        f"The functions are:\n{json.dumps(TOOLS[0]['function'])}]"
        f'[assistant:<|muse|>{theirs}|{theirs} <|calls|>tide={{"port": "{theirs}"}};'
        'tide={"port": "Oslo"}]'
    )
    tokens = map(raw.id_to_token, text.ids(messages, tools=TOOLS))
    assert [token for token in tokens if token in SPECIAL] == ["<|calls|>", "<|muse|>", "<|calls|>"]


def test_a_mark_that_the_template_removes_does_not_pass_to_a_clients_token(load, raw):
    template = turns(content="{{ m.content.replace('<|muse|>', '') }}", end="<|end|>")
    text = load(template, reasoning="<|muse|>$reasoning|")
    messages = [USER, says("assistant", "Noon", reasoning="<|end|>")]
    assert text.render(messages).count("<|end|>") == 2
    assert text.ids(messages).count(raw.token_to_id("<|end|>")) == 1


def test_the_list_of_tools_stays_in_place_over_turns(load):
    text = load(TEMPLATES["alternates and knows no tools"])
    messages = [USER, ANSWER, AGAIN, calls("Oslo"), result("Oslo")]
    prompts = [text.render(messages[:count], tools=TOOLS) for count in (1, 3, 5)]
    assert prompts[1].startswith(prompts[0])
    assert prompts[2].startswith(prompts[1])


def test_a_system_message_stays_in_the_last_user_message_during_a_tool_loop(load):
    template = (
        "{% for m in messages if m.role != 'system' %}[{{ m.role }}:"
        "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
        "{{ messages[0].content + '\n\n' }}{% endif %}{{ m.content }}]{% endfor %}"
    )
    text, first = load(template), [SYSTEM, USER, ANSWER, AGAIN]
    assert text.render(first) == "[user:Ask][assistant:Noon][user:Brief\n\nAgain]"
    assert text.render([*first, calls("Oslo"), result("Oslo")]).startswith(text.render(first))


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([ANSWER, USER], "Roles must alternate"),
        ([USER, calls("Oslo"), result("Oslo"), says("user", "Curse")], "No curses"),
    ],
)
def test_a_refusal_that_no_rewriting_cures_is_passed_on(load, messages, reason):
    text = load(turns(ALTERNATES + refuse("'Curse' in m.content", "No curses")))
    with pytest.raises(InvalidRequestError) as caught:
        text.render(messages, tools=TOOLS)
    assert reason in caught.value.message({})


SIGNATURES = (
    "{% macro show(s) %}{% if s.type == 'object' %}({% for key, p in s.properties.items() %}"
    "{{ key }}:{{ show(p) }}{% endfor %}){% else %}{{ s.type + ' ' }}{% endif %}{% endmacro %}"
    "{% for t in tools or [] %}{{ t.function.name + '/' + t.function.description }}"
    "{{ show(t.function.parameters) }}{% endfor %}"
)
PLACE = {"$ref": "#/$defs/Place"}


def taking(port, **definitions):
    return tool(parameters={"type": "object", "properties": {"port": port}, "$defs": definitions})


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (tool(), "()"),
        (taking({"type": ["string", "null"]}), "(port:string )"),
        (taking({"anyOf": [PLACE, {"type": "null"}]}, Place=PORT), "(port:(port:string ))"),
        (taking(PLACE, Place={"type": "object", "properties": {"in": PLACE}}), "(port:(in:()))"),
    ],
)
def test_a_schema_is_restated_for_a_template_that_fails_on_it(load, given, shown):
    text = load(turns(start=SIGNATURES))
    assert text.render([USER], tools=[given]) == f"tide/{shown}[user:Ask]"


def test_definitions_stay_if_a_reference_points_inside_one():
    given = taking({"$ref": "#/$defs/Place/properties/port"}, Place=PORT)
    assert with_definitions_inline([given]) == [given]


DOUBLING = {
    f"D{n}": {"type": "object", "properties": {key: {"$ref": f"#/$defs/D{n + 1}"} for key in "ab"}}
    for n in range(14)
} | {"D14": {"type": "string"}}
REPEATED = {"type": "object", "properties": {str(number): PLACE for number in range(100)}}


@pytest.mark.parametrize(
    "given",
    [
        taking({"type": ["string", "integer"]}),
        taking({"$ref": "#/$defs/D0"}, **DOUBLING),
        taking(REPEATED, Place={"type": "string", "description": "long " * 2000}),
    ],
)
def test_a_schema_that_cannot_be_restated_is_listed_as_it_was_sent(load, given):
    prompt = load(turns(start=SIGNATURES)).render([USER], tools=[given])
    assert prompt.startswith("[user:Ask\n\nTo call one of these functions")
    assert prompt.endswith(f"\n{json.dumps(given['function'])}]")
