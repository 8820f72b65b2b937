"""What is learnt from a template, and whether its parser and its grammar agree with it."""

import json
from dataclasses import asdict
from functools import cache
from random import Random
from urllib.parse import urlsplit

import jsonschema
import pytest

from plimsoll_proto.errors import StartError
from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.requests import constraint
from plimsoll_router.frontend.text.replies import known
from plimsoll_router.frontend.text.replies.parser import Kind, ReplyParser
from plimsoll_router.frontend.text.replies.writing import write_calls
from plimsoll_router.reply_format import JSON_CALLS, ReplyFormat
from tests.support.checkpoints import byte_level_tokenizer
from tests.support.replies import Replies, cut, parse, random_message
from tests.support.reply_templates import SAMPLES
from tests.support.text import resolve, save_text_files

PORT = {"properties": {"port": {"type": "string"}}}
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant: "
TAGGED, IN_TAGS, BARE = "function and parameter tags", "JSON in tags", "bare JSON"
MARKED = "strings between marks, and content last"
every_format = pytest.mark.parametrize("name", SAMPLES)
every_tokenizer = pytest.mark.parametrize("marks_are", ["special", "added", "text"])


@pytest.fixture(scope="module")
def replies(tmp_path_factory):
    @cache
    def of(name, marks_are="special"):
        return Replies(tmp_path_factory.mktemp("replies"), *SAMPLES[name], marks_are)

    return of


def called(replies, *arguments):
    calls = [{"id": "a1", "function": {"name": "f", "arguments": each}} for each in arguments]
    return write_calls(calls, replies.format.calls)


@every_format
@every_tokenizer
def test_what_the_template_renders_parses_back_and_the_grammar_accepts_it(replies, name, marks_are):
    learnt = replies(name, marks_are)
    tried = [learnt.check_round_trip(Random(f"{marks_are}{seed}")) for seed in range(12)]
    assert learnt.problem is None
    for part in "content", "calls", *["reasoning"] * ("reasoning" in SAMPLES[name].source):
        assert any(message and message[part] for message in tried)


@every_format
@every_tokenizer
def test_whatever_the_grammar_allows_parses_to_what_was_asked_for(replies, name, marks_are):
    learnt, calls = replies(name, marks_are), 0
    for seed in range(8):
        random = Random(f"{marks_are}{seed}")
        message, schemas = random_message(random)
        message = learnt.rendered_parts(message)
        hints, start = learnt.written(message, schemas)
        answer = constraint.from_schema("answer", {"enum": [{"name": "tide"}, [1], "<"]})
        choice = random.choice([{}, {"mode": "required"}, {"constraint": answer}])
        options, matcher = learnt.rules(schemas, start, is_strict=True, **choice)
        if (text := learnt.walk(matcher, random, hints)) is None:
            continue
        parsed = parse(options, [text])
        assert parse(options, cut(text, random)) == parsed, text
        for tool, arguments in parsed["calls"]:
            jsonschema.validate(arguments, schemas[tool] | {"additionalProperties": False})
        if choice and parsed["calls"]:
            assert not parsed["content"], text
        elif choice:
            assert json.loads(parsed["content"]) in ({"name": "tide"}, [1], "<"), text
        calls += len(parsed["calls"])
    assert calls


@every_format
def test_arguments_come_in_any_order_once_each_and_with_the_required(replies, name):
    learnt, pair = replies(name), {"a": {"type": "integer"}, "b": {"type": "boolean"}}
    inner = {"type": "object", "properties": pair, "required": ["a"], "additionalProperties": False}
    schema = {"properties": pair | {"c": {"$ref": "#/$defs/c"}}, "required": ["a"]}
    _, matcher = learnt.rules({"f": schema | {"$defs": {"c": inner}}}, mode="required")
    good = called(learnt, {"c": {"b": True, "a": 1}, "b": False, "a": 2})
    assert learnt.accepts(matcher, good)
    for bad in {"b": True}, {"a": True}, {"a": 1, "d": 2}, {"a": 1, "c": {"b": True}}:
        assert not learnt.accepts(matcher, called(learnt, bad))
    assert not learnt.accepts(matcher, called(learnt, {"a": 1, "Q": 2}).replace("Q", "a"))


@pytest.mark.parametrize("name", [IN_TAGS, TAGGED])
def test_more_arguments_than_a_rule_has_bits(replies, name):
    learnt, keys = replies(name), [f"k{index}" for index in range(140)]
    schema = {"properties": {key: {"const": 1} for key in keys}, "required": keys[:66]}
    _, matcher = learnt.rules({"f": schema}, mode="required")
    given = [*keys[64:66], keys[139], *keys[63::-1]]
    assert learnt.accepts(matcher, called(learnt, dict.fromkeys(given, 1)))
    assert not learnt.accepts(matcher, called(learnt, dict.fromkeys(given[1:], 1)))


@every_format
def test_arguments_stream_before_the_call_ends(replies, name):
    learnt = replies(name)
    options, _ = learnt.rules({"f": PORT})
    text = called(learnt, {"port": "Oslo and Bergen"})
    parts = ReplyParser(options).feed(text[: text.index("Bergen")])
    streamed = "".join(part.text for part in parts if part.kind is Kind.ARGUMENTS)
    assert streamed == ("" if "name last" in name else '{"port": "Oslo and ')


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '\n  {"a": 1} \n', '\n  {"a": 1} \n'),
        ({"type": "string"}, "a</parameter><em>", "a</parameter><em>"),
        ({"type": "integer"}, "12", 12),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "Nonesuch", "Nonesuch"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "array"]}, "[TODO] mend", "[TODO] mend"),
        ({"type": ["string", "array"]}, '["a"]', ["a"]),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"type": "string", "format": "date"}, "2026-02-28", "2026-02-28"),
        ({}, '{"a": [null]}', {"a": [None]}),
        ({}, "12 knots", "12 knots"),
        ({}, r"['\U0000d800']", r"['\U0000d800']"),
        ({"anyOf": [{"type": "string"}, {"enum": [1, True]}]}, "3", "3"),
        ({"anyOf": [{"type": "string"}, {"const": True}]}, "false", "false"),
        ({"anyOf": [{"enum": ["a"]}, {"type": "integer"}]}, "9" * 30, int("9" * 30)),
        ({"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 2}]}, "1 Quay", "1 Quay"),
        ({"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 2}]}, "1", "1"),
        ({"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 2}]}, "2", 2),
    ],
)
def test_a_value_in_tags_takes_its_type_from_the_schema(replies, schema, written, value):
    learnt = replies(TAGGED)
    options, matcher = learnt.rules({"f": {"properties": {"a": schema}}}, mode="required")
    text = called(learnt, {"a": written})
    assert learnt.accepts(matcher, text)
    assert parse(options, text)["calls"] == [("f", {"a": value})]


@pytest.mark.parametrize("name", [TAGGED, MARKED, "key and value tags"])
@every_tokenizer
def test_a_string_in_tags_keeps_to_its_length_and_its_pattern(replies, name, marks_are):
    learnt, string = (
        replies(name, marks_are),
        {"minLength": 30, "maxLength": 5000, "pattern": "tide"},
    )
    schemas = {"f": {"properties": {"a": {"type": "string", **string}}}}
    options, matcher = learnt.rules(schemas, mode="required")
    value = "é < tide </par\n</val <| 船 " * 9
    assert learnt.accepts(matcher, called(learnt, {"a": value}))
    assert parse(options, called(learnt, {"a": value}))["calls"] == [("f", {"a": value})]
    for bad in "tide", value.replace("tide", "ebb"):
        assert not learnt.accepts(matcher, called(learnt, {"a": bad}, {"a": value}))


@pytest.mark.parametrize("name", [IN_TAGS, TAGGED, MARKED])
@pytest.mark.parametrize(
    "odd",
    [
        {"type": "string", "pattern": "(?<!a)b"},
        {"type": "string", "pattern": "("},
        {"type": "array", "uniqueItems": True},
        {"type": "object", "not": {"required": ["z"]}},
        {"type": "str"},
        {"const": 2**60},
        {"$ref": "#/nowhere"},
        {"type": "integer", "minimum": 2, "maximum": 1},
    ],
    ids=str,
)
def test_what_cannot_be_enforced_is_skipped_only_where_calling_is_optional(replies, name, odd):
    learnt = replies(name)
    schemas = {"f": {"properties": {"a": odd, "n": {"type": "integer"}}, "required": ["a"]}}
    _, matcher = learnt.rules(schemas)
    value = {"array": [1], "object": {}, "integer": 1}.get(odd.get("type"), "b")
    assert learnt.accepts(matcher, called(learnt, {"n": 1, "a": value}))
    assert not learnt.accepts(matcher, called(learnt, {"n": "one", "a": value}))
    for strictly in {"is_strict": True}, {"mode": "required"}:
        try:
            assert learnt.rules(schemas, **strictly)[1].is_error()
        except InvalidRequestError as error:
            assert error.field == "tools"  # noqa: PT017


@pytest.mark.parametrize("name", ["channels", BARE, TAGGED])
def test_the_most_tools_and_a_long_list_of_constants(replies, name):
    learnt = replies(name)
    schemas = {f"tool_{n}": {"properties": {f"p{n}": {"type": "string"}}} for n in range(127)}
    schemas["f"] = {"properties": {"a": {"anyOf": [{"const": f"v{n}"} for n in range(3000)]}}}
    _, matcher = learnt.rules(schemas)
    assert learnt.accepts(matcher, called(learnt, {"a": "v2999"}))
    assert not learnt.accepts(matcher, called(learnt, {"a": "v3000"}))


@pytest.mark.parametrize("name", [BARE, MARKED])
def test_odd_keys_and_references(replies, name):
    learnt, keys = replies(name), dict.fromkeys(["a", "x:y", "}", " b", ""], 1)
    inner = {"properties": dict.fromkeys(keys, True), "additionalProperties": False}
    named = {"o": inner, "c": {"const": {"$ref": "#"}}, "self": {"$ref": "#"}}
    options, matcher = learnt.rules({"f": {"properties": named}}, mode="required")
    arguments = {"self": {"c": {"$ref": "#"}}, "o": keys}
    text = called(learnt, arguments)
    if name == MARKED:
        text = text.replace("a:1,x:y:1,}:1, b:1,:1", "a:1,@x:y@:1,@}@:1,@ b@:1,@@:1")
    text = text.replace("@", "<|q|>")
    assert learnt.accepts(matcher, text)
    assert parse(options, text)["calls"] == [("f", arguments)]


def test_a_json_answer_that_looks_like_a_call_has_to_be_one(replies):
    learnt = replies(BARE)
    options, matcher = learnt.rules({"f": PORT}, constraint=constraint.any_object("answer"))
    for rest in '{"other": 1}}', "3}", '{}, "b": 2}':
        assert not learnt.accepts(matcher, '{"name": "f", "parameters": ' + rest)
    for answer in '{"name": "f", "age": 3}', '{"name": " f", "parameters": 3}':
        assert learnt.accepts(matcher, answer)
        assert parse(options, answer)["content"] == answer


@pytest.mark.parametrize(
    ("name", "written", "answer"),
    [
        ("a list after a token, with ids", "[THINK]Hm[/THINK]a[THINK]b", "a[THINK]b"),
        ("Python calls, and content in tags", "<|say|>a<|said|>b<|said|>", "a<|said|>b"),
        (IN_TAGS, "<think>\nHm\n</think>\n\n\nab", "\nab"),
    ],
)
def test_a_constrained_answer_comes_whole(replies, name, written, answer):
    only = constraint.from_choices("answer", [answer])
    assert parse(replies(name).rules({}, constraint=only)[0], written)["content"] == answer
    assert replies(name, "text").accepts(
        replies(name, "text").rules({}, constraint=only)[1], written
    )


def test_a_special_token_that_marks_nothing_is_dropped_unless_it_is_spelled_out(replies):
    options, _ = replies(IN_TAGS).rules({})
    assert parse(options, ["a", "</think>", "b"])["content"] == "ab"
    assert parse(options, ["a</", "think>", "b"])["content"] == "a</think>b"


def test_a_model_that_has_to_open_its_own_turn_may_still_speak(tmp_path):
    learnt = Replies(tmp_path, PLAIN.removesuffix("assistant: "))
    options, matcher = learnt.rules({"f": PORT})
    for text, content in ("assistant: hi", "hi"), ("assistant: " + called(learnt, {}), ""):
        assert learnt.accepts(matcher, text)
        assert parse(options, text)["content"] == content


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": ["b"]}]} for n in range(40)]},
        {"required": [f"a{n}" for n in range(9000)], "anyOf": [{"required": ["b"]}] * 900},
        {"allOf": [{"properties": {"a": {"minimum": n}}} for n in range(150)]},
        {
            "properties": {"a": {"anyOf": [{"$ref": "#/$defs/e"}] * 900}},
            "$defs": {"e": {"enum": ["a" * 99_999]}},
        },
    ],
    ids=range(4),
)
def test_schemas_that_multiply_each_other_are_refused(replies, schema):
    with pytest.raises(InvalidRequestError, match="too complex"):
        replies(IN_TAGS).rules({"f": schema})


def test_a_long_id_is_not_kept_by_urllib(replies):
    urlsplit.cache_clear()
    replies(IN_TAGS).rules({"f": {"$id": "http://h/" + "a" * 9999}})
    assert urlsplit.cache_info().currsize == 0


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        (BARE, 'No. {"name": "f"', 'No. {"name": "f"'),
        (BARE, '{"name": "Ada", "age": 36}', '{"name": "Ada", "age": 36}'),
        (BARE, '{"nam', '{"nam'),
        (BARE, "  ", "  "),
        (BARE, ' {"name":"f","arguments":{}}', ""),
        (BARE, '{\n  "name": "f",\n  "parameters": {}\n}', ""),
        (BARE, '{"type": "function", "name": "f", "parameters": {}}', ""),
        (BARE, '{"type": "function", "name": "f", "parameters": {"oops": 1}}', None),
        (BARE, ' {"name": "f", "arguments": {oops}}', None),
        (IN_TAGS, "A <tool_cal", "A <tool_cal"),
        (IN_TAGS, 'Aye. <tool_call>{"name": "f", "parameters": {}}</tool_call>\n', "Aye. "),
        (IN_TAGS, 'Aye. <tool_call>{"name": "row", "arguments": {}}</tool_call>', None),
        ("channels", "<|channel|>final<|message|>Aye.", "Aye."),
    ],
)
@every_tokenizer
def test_content_is_never_misread_as_a_call(replies, name, text, content, marks_are):
    learnt = replies(name, marks_are)
    options, matcher = learnt.rules({"f": PORT})
    assert learnt.accepts(matcher, text, Random(0)) == (content is not None)
    assert content is None or parse(options, text)["content"] == content


def test_no_header_of_a_channel_leaks_into_the_content(replies):
    options, _ = replies("channels").rules({"f": PORT})
    channels = {"commentary": "Aye. ", "analysis": "Hm.", "final": "Noon."}
    text = "<|end|><|start|>assistant".join(
        f"<|channel|>{c}<|message|>{t}" for c, t in channels.items()
    )
    assert parse(options, [text]) == {"reasoning": "Hm.", "content": "Aye. Noon.", "calls": []}
    assert parse(options, ["<|channel|>", "comment"])["content"] == ""


def test_a_second_call_is_unfinished_from_its_opening_tag_on(replies):
    learnt = replies(IN_TAGS)
    parser = ReplyParser(learnt.rules({"f": PORT})[0])
    parser.feed(called(learnt, {}) + "\n")
    assert (parser.completed_calls, parser.is_in_call) == (1, False)
    parser.feed('<tool_call>{"na', is_last=True)
    assert (parser.completed_calls, parser.is_in_call) == (1, True)


@pytest.mark.parametrize(
    ("prompt", "tokens", "reasoning", "calls"),
    [
        ("", [], None, JSON_CALLS.summary),
        (
            "",
            ["<think>", "</think>", "<tool_call>"],
            "<think>$reasoning</think>\n\n",
            JSON_CALLS.summary,
        ),
        ("<think>", [], "<think>$reasoning</think>\n\n", JSON_CALLS.summary),
        (
            "Use [THOUGHT] and [/THOUGHT]",
            [],
            "[THOUGHT]$reasoning[/THOUGHT]\n\n",
            JSON_CALLS.summary,
        ),
        ("{{ tools }} Use <tool_call> tags", [], None, known.JSON_IN_TAGS.summary),
        ("{{ tools }} <|tool_call|> and a list", [], None, f"<|tool_call|>[{JSON_CALLS.summary}]"),
        ("{{ tools }} <function=f><parameter=a>", [], None, known.FUNCTION_TAGS.summary),
    ],
    ids=range(7),
)
def test_what_is_not_rendered_is_learnt_from_the_prompt_and_the_tokens(
    tmp_path, prompt, tokens, reasoning, calls
):
    form = Replies(tmp_path, prompt + PLAIN, tokens).format
    assert (form.reasoning, form.calls.summary) == (reasoning, calls)


def test_content_parts_that_a_template_prints_are_not_taken_for_reasoning(tmp_path):
    source = PLAIN.replace("m.content", "m.content if m.content is string else m.content | tojson")
    assert Replies(tmp_path, source).format == ReplyFormat()


def test_calls_that_cannot_be_described_are_reported(tmp_path):
    values = (
        "{% for c in m.tool_calls or [] %}{{ c.function.arguments.values() | join }}{% endfor %}"
    )
    learnt = Replies(tmp_path, PLAIN.replace("</s>", values + "</s>"))
    assert (learnt.format.calls, "leaves out" in learnt.problem) == (JSON_CALLS, True)


@pytest.fixture
def given(tmp_path):
    folder = save_text_files(tmp_path / "model", byte_level_tokenizer(), SAMPLES[TAGGED].source)
    return lambda flag: resolve(folder, tmp_path / "private", reply_format=flag).reply_format


def test_the_flag_overrides_all_of_a_finding_or_a_part(given, tmp_path):
    learnt = given(None)
    assert given(" Hermes") == known.BY_NAME["hermes"] != learnt
    assert given('{"reasoning": null}') == ReplyFormat(None, learnt.content, learnt.calls)
    for form in known.BY_NAME.values():
        (file := tmp_path / "format.json").write_text(json.dumps(asdict(form)), "utf-8-sig")
        assert given(str(file)) == form


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("hermez", "one of json, hermes"),
        ("{oops", "Invalid JSON"),
        ('{"reason": null}', "reason: "),
        ('{"reasoning": "<think>$reasoning"}', "one after it"),
        ('{"calls": {"call": ["<c>$arguments</c>"]}}', r"needs \$name"),
        ('{"calls": {"call": ["$name $arguments"], "closing": "$key"}}', r"cannot have \$key"),
    ],
)
def test_a_bad_flag_stops_the_start_and_says_why(given, flag, complaint):
    with pytest.raises(StartError, match=f"--reply-format cannot be used: .*{complaint}"):
        given(flag)
