"""Whatever a chat request holds reaches the prompt, or is refused by name."""

import json

import pytest
from transformers import PreTrainedTokenizerFast

from plimsoll_router.errors import InvalidRequestError
from tests.support.checkpoints import byte_level_tokenizer
from tests.support.text import Text, save_text_files

TURN = "[{{ m.role }}:{{ m.content }}]"
TEXT_PARTS = "{% for p in m.content | selectattr('type', 'eq', 'text') %}{{ p.text }}|{% endfor %}"
CALLS = "{% for c in m.tool_calls %}({{ c.function.name }}{{ c.function.arguments }}){% endfor %}"
ALTERNATING = (
    "{% if loop.previtem and loop.previtem.role == m.role %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}"
)
CALL = {"id": "1", "function": {"name": "tide", "arguments": '{"port": "Oslo"}'}}
CALL_TEXT = '{"name": "tide", "arguments": {"port": "Oslo"}}'
FUNCTION = {"name": "tide", "description": "When", "parameters": {"properties": {"port": {}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]


def each(turn=TURN, roles=None):
    only = f" if m.role in {roles.split()}" if roles else ""
    return f"{{% for m in messages{only} %}}{turn}{{% endfor %}}"


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.fixture(scope="module")
def raw():
    return byte_level_tokenizer()


@pytest.fixture
def render(tmp_path, raw):
    def render(template, *messages, **fields):
        text = Text(save_text_files(tmp_path / "model", raw, template), tmp_path / "private")
        return text.render(list(messages), **fields)

    return render


def refusal(render, *arguments, **fields):
    with pytest.raises(InvalidRequestError) as caught:
        render(*arguments, **fields)
    return caught.value.message({})


@pytest.mark.parametrize("content", ["Hi", parts("Hi"), parts("Hi", "there")])
def test_a_template_that_reads_only_parts_renders_as_in_transformers(render, raw, content):
    template = each("[{{ m.role }}:" + TEXT_PARTS + "]")
    as_parts = [says("user", parts(content) if isinstance(content, str) else content)]
    expected = PreTrainedTokenizerFast(tokenizer_object=raw).apply_chat_template(
        as_parts, chat_template=template, tokenize=False
    )
    assert "Hi" in expected
    assert render(template, says("user", content)) == expected


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ("{{ m.content }};", "S;a\nb;"),
        ("{{ m.content[0].text }};", "S;a\nb;"),
        ("{{ m.content[0]['text'].strip() }};", "S;a\nb;"),  # which raises on a string
        (
            "{% if m.role == 'system' %}{{ m.content }}{% else %}" + TEXT_PARTS + "{% endif %}",
            "Sa|b|",
        ),
    ],
)
def test_each_role_gets_its_content_in_the_shape_that_is_read(render, turn, expected):
    assert render(each(turn), says("system", "S"), says("user", parts("a", "b"))) == expected


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (each(), [says("developer", "D"), says("user", "U")], "[system:D][user:U]"),
        (each(roles="developer user"), [says("developer", "D")], "[developer:D]"),
        (
            each(ALTERNATING + TURN),
            [says("system", "S"), says("developer", "D")],
            "[system:S\n\nD]",
        ),
        (
            each(roles="system user"),
            [says("System", "S"), says(" USER", "U")],
            "[system:S][user:U]",
        ),
        (each(), [says("Narrator", "N")], "[Narrator:N]"),
        (
            each(ALTERNATING + TURN, "user assistant"),
            [says("system", "S"), says("system", "T"), says("user", "U")],
            "[user:S\n\nT\n\nU]",
        ),
        (
            each("{% if loop.first or m.role != 'system' %}" + TURN + "{% endif %}"),
            [says("system", "S"), says("user", "U"), says("assistant", "A"), says("system", "T")],
            "[system:S][user:U][assistant:A][user:T]",
        ),
        (
            each(ALTERNATING + TURN, "user assistant"),
            [says("assistant", None, tool_calls=[CALL] * 2), says("tool", "1"), says("tool", "2")],
            f"[assistant:{CALL_TEXT}\n{CALL_TEXT}]"
            "[user:The function returned:\n1\n\nThe function returned:\n2]",
        ),
        (
            each("{% if 'tool_calls' in m %}" + CALLS + "{% else %}" + TURN + "{% endif %}"),
            [says("assistant", "Wait", tool_calls=[CALL]), says("assistant", "A", tool_calls=[])],
            '[assistant:Wait](tide{"port": "Oslo"})[assistant:A]',
        ),
        (
            each(CALLS),
            [says("assistant", None, function_call=CALL["function"])],
            '(tide{"port": "Oslo"})',
        ),
        (each(), [says("assistant", None, refusal="No")], "[assistant:No]"),
        (each(), [says("assistant", [{"type": "refusal", "refusal": "No"}])], "[assistant:No]"),
        (
            each("{{ m.reasoning_content }}" + TURN),
            [says("assistant", "A", reasoning="R")],
            "R[assistant:A]",
        ),
        (
            each("{{ m.reasoning }}" + TURN),
            [says("assistant", "A", reasoning_content="R")],
            "R[assistant:A]",
        ),
    ],
)
def test_what_a_template_would_drop_is_put_where_it_is_rendered(
    render, template, messages, expected
):
    assert render(template, *messages) == expected


def test_tool_use_becomes_plain_turns_where_nothing_else_keeps_the_words(render):
    turn = "{% if m.tool_calls %}" + CALLS + "{% else %}" + TURN + "{% endif %}"
    messages = says("assistant", "Wait", tool_calls=[CALL]), says("tool", "1"), says("user", "U")
    assert render(each(ALTERNATING + turn), *messages) == (
        '[assistant:Wait\n(tide{"port": "Oslo"})][user:The function returned:\n1\n\nU]'
    )


def test_a_field_of_the_templates_own_reaches_it(render):
    template = each("{{ m.tool_responses | tojson }}" + TURN)
    assert render(template, says("user", "U", tool_responses=[1], other=2)) == "[1][user:U]"


def test_only_past_reasoning_may_be_cut_from_the_start_of_a_message(render):
    cutting, message = each("{{ m.content.split('</think>')[-1] }}"), "<think>R</think>A"
    keeping = each("{{ m.content.split('<think>')[-1] }}")
    going_on = {"continue_final_message": True}
    assert render(keeping, says("assistant", message), **going_on) == "R</think>A"
    for role, fields in ("assistant", going_on), ("user", {}):
        assert "`messages.0.content`" in refusal(render, cutting, says(role, message), **fields)


@pytest.mark.parametrize("document", [{"price": 42}, {"title": "T", "text": ""}, "D", {"a": ["D"]}])
def test_a_document_of_any_shape_is_shown_or_refused(render, document):
    prompt = render("{{ documents | tojson }}" + each(), says("user", "U"), documents=[document])
    assert prompt == f"{json.dumps([document])}[user:U]"
    assert "`documents.0`" in refusal(render, each(), says("user", "U"), documents=[document])


def test_reasoning_and_metadata_may_be_dropped(render):
    message = says("assistant", "<think>R</think>A", name="N", reasoning="R", tool_call_id="1")
    assert render(each("{{ m.content.split('</think>')[-1] }}"), message) == "A"


@pytest.mark.parametrize(
    "start",
    [
        "",
        "{% if messages[0].role == 'system' %}{{ tools | tojson }}{% endif %}",
        "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}",
    ],
)
@pytest.mark.parametrize("choice", ["auto", "tide"])
def test_tools_that_a_template_would_drop_are_described_in_text(render, start, choice):
    tools = [*TOOLS, {"function": {"name": "wind"}}]
    prompt = render(start + each(), says("user", "U"), tools=tools, tool_choice=choice)
    assert prompt.startswith("[user:U\n\nTo call one of these functions")
    assert prompt.endswith(f'\n{json.dumps(FUNCTION)}\n{{"name": "wind"}}]')
    assert render(start + each(), says("user", "U"), tools=tools, tool_choice="none") == "[user:U]"


def test_tgis_name_for_a_tools_parameters(render):
    tools = [{"function": {"name": "tide", "arguments": FUNCTION["parameters"]}}]
    template = (
        "{% for t in tools %}{{ t.function.name }}{{ t.function.parameters | tojson }}{% endfor %}"
    )
    prompt = render(template + each(), says("user", "U"), tools=tools)
    assert prompt == 'tide{"properties": {"port": {}}}[user:U]'


@pytest.mark.parametrize("place", ["body", "chat_template_kwargs"])
def test_documents(render, place):
    fields = {"documents": [{"title": "T", "doc_id": 1, "text": "D"}]}
    fields = fields if place == "body" else {place: fields}
    template = "{% for d in documents or [] %}{{ d.text }}{% endfor %}" + each()
    assert render(template, says("user", "U"), **fields) == "D[user:U]"
    for other in each(), template.replace("d.text", "d.title"):
        assert "`documents.0` would not reach" in refusal(
            render, other, says("user", "U"), **fields
        )


def test_reasoning_effort_reaches_the_template(render):
    template = "{{ reasoning_effort }} {{ enable_thinking }}" + each()
    assert render(template, says("user", "U"), reasoning_effort="low") == "low True[user:U]"
    assert render(template, says("user", "U"), reasoning_effort="none") == "none False[user:U]"


@pytest.mark.parametrize(
    ("template", "messages", "fields", "complaint"),
    [
        (each(roles="user"), [says("user", "U"), says("critic", "C")], {}, "`messages.1.content`"),
        (
            "{{ messages[-1].content }}",
            [says("user", "U"), says("assistant", "A"), says("user", "U")],
            {},
            "`messages.0.content`",
        ),
        (each("{{ m.content[:5] }}"), [says("user", "A long text")], {}, "`messages.0.content`"),
        (
            each(roles="assistant"),
            [says("system", "S"), says("assistant", "A")],
            {},
            "`messages.0.content`",
        ),
        (
            "{{ messages[1].content }}{{ messages[0].content }}",  # which continuing cuts off
            [says("user", "U"), says("assistant", "A")],
            {"continue_final_message": True},
            "`messages.0.content`",
        ),
        (each(), [says("assistant", "A", audio={"id": "1"})], {}, "`messages.0.audio`"),
        (each(), [says("user", "U")], {"tool_prompt": "Call"}, "`tool_prompt` needs `tools`"),
        (each(), [says("user", "U")], {"function_call": {"name": "f"}}, "`function_call`"),
        (
            each(),
            [says("user", "U")],
            {"tools": TOOLS, "chat_template_kwargs": {"tools": TOOLS}},
            "`tools` cannot also be in `chat_template_kwargs`",
        ),
        (
            each("{{ raise_exception('Not ' + m.content + '.') }}"),
            [says("user", "U")],
            {},
            "refused by the model's chat template: Not U.",
        ),
    ],
)
def test_what_has_no_place_is_refused_by_name(render, template, messages, fields, complaint):
    assert complaint in refusal(render, template, *messages, **fields)


@pytest.mark.parametrize("turn", [TURN, "[{{ m.content | trim }}]", "[" + TEXT_PARTS + "]"])
def test_a_final_message_is_continued_as_in_transformers(render, raw, turn):
    content = parts("The tide ") if "selectattr" in turn else "The tide "
    expected = PreTrainedTokenizerFast(tokenizer_object=raw).apply_chat_template(
        [says("assistant", content)],
        chat_template=each(turn),
        tokenize=False,
        continue_final_message=True,
    )
    assert render(each(turn), says("assistant", content), continue_final_message=True) == expected
