"""A file, however it was saved, gives the right requests or a message that names the cause."""

import gzip
import json
import os
import random
from itertools import groupby

import pytest

from plimsoll_launcher.batch import BatchError
from plimsoll_launcher.batch.index import temporary_index
from plimsoll_launcher.batch.input_file import open_input
from plimsoll_launcher.batch.options import Options
from plimsoll_launcher.batch.requests import LONGEST_LINE, Route, parse

CHAT, COMPLETIONS, RESPONSES = Route
HI = [{"role": "user", "content": "Hi"}]
BRIEF = {"role": "system", "content": "Be brief"}
NO_OPTIONS = Options()


@pytest.fixture
def read(tmp_path):
    """Gives the requests in the order of sending, and the bad lines."""

    def read(content, options=NO_OPTIONS, name="in"):
        if isinstance(content, list):
            content = "".join(json.dumps(value) + "\n" for value in content)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        with open_input(tmp_path / name) as source, temporary_index() as index:
            list(index.build(source, options))
            requests = []
            for entry in index.requests():
                line = source.read_again(entry.number, entry.offset, entry.size)
                request = parse(line, source.is_json, options)
                requests.append((entry.custom_id, request.route, request.body))
            return requests, list(index.bad_lines())

    return read


def prompts(requests):
    return {custom_id: body["messages"][-1]["content"] for custom_id, _, body in requests}


@pytest.mark.parametrize(
    ("line", "route", "body"),
    [
        ("Hi", CHAT, {"messages": HI}),
        (HI, CHAT, {"messages": HI}),
        ({"messages": HI, "n": 2}, CHAT, {"messages": HI, "n": 2}),
        ({"prompt": "Hi"}, CHAT, {"messages": HI}),
        ({"prompt": "Hi", "label": 1, "messages": None}, CHAT, {"messages": HI, "label": 1}),
        ({"prompt": "Hi", "system": "Be brief"}, CHAT, {"messages": [BRIEF, *HI]}),
        ({"prompt": HI}, CHAT, {"messages": HI}),
        ({"prompt": "Hi", "max_tokens": 3}, COMPLETIONS, {"prompt": "Hi", "max_tokens": 3}),
        ({"prompt": [1, 2]}, COMPLETIONS, {"prompt": [1, 2]}),
        ({"input": "Hi", "stream": True, "stream_options": {}}, RESPONSES, {"input": "Hi"}),
        ({"method": "POST", "url": CHAT, "body": {"messages": HI}}, CHAT, {"messages": HI}),
        ({"method": "post", "url": "/chat/completions", "body": {"a": 1}}, CHAT, {"a": 1}),
        ({"url": COMPLETIONS, "body": {"prompt": "Hi"}}, COMPLETIONS, {"prompt": "Hi"}),
        ({"url": RESPONSES, "body": {"input": "Hi"}}, RESPONSES, {"input": "Hi"}),
        ({"body": {"prompt": "Hi"}}, COMPLETIONS, {"prompt": "Hi"}),
    ],
)
def test_each_form_of_line(read, line, route, body):
    assert read([line]) == ([("line-1", route, body)], [])


@pytest.mark.parametrize("form", ["{}", '"{}"', '{{"prompt": "{}"}}'])
@pytest.mark.parametrize(
    ("layout", "numbers"),
    [
        ("{}\n{}\n", (1, 2)),
        ("{}\n{}", (1, 2)),
        ("\ufeff{}\r\n{}\r\n", (1, 2)),
        ("\ufeff{}\n\ufeff{}\n", (1, 2)),
        ("\n{}\n \t\r\n\n{}\n\n", (2, 5)),
    ],
)
def test_byte_order_marks_line_ends_and_blank_lines(read, form, layout, numbers):
    texts = "Où est\u2028la mer?", "潮"
    requests, bad = read(layout.format(*map(form.format, texts)))
    assert prompts(requests) == {f"line-{n}": t for n, t in zip(numbers, texts, strict=True)}
    assert bad == []


def test_text_that_resembles_json_stays_text(read):
    texts = ["Question, or not", '"C:\\new"', "[INST] Hi", "{name} is", "42", "null", "[1, 2]"]
    texts += ['{"a": 1}', '{"a": 1} as YAML', "  indented "]
    requests, bad = read("\n".join([*texts, '{"prompt": "Hi"}']))
    assert (list(prompts(requests).values()), bad) == ([*texts, "Hi"], [])


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        (b'{"prompt": "cut of', "invalid_json", "column"),
        (b"{'prompt': 'as Python prints it'}", "invalid_json", "double quotes"),
        (b"rest of a line", "invalid_json", "double quotes"),
        ('{"prompt": "é"}'.encode("cp1252"), "invalid_encoding", "UTF-8"),
        (b'{"question": "Hi"}', "invalid_request", "Its keys: 'question'"),
        (b'{"instruction": "Add", "input": "1, 2"}', "invalid_request", "`instruction`"),
        (b'{"prompt": " "}', "invalid_request", "empty"),
        (b'{"prompt": "a", "n": 1, "system": "b"}', "invalid_request", "`system`"),
        (b'[{"prompt": "a"}, {"prompt": "b"}]', "invalid_request", "jq -c"),
        (b"7", "invalid_request", "not a JSON object"),
        (b'{"prompt": "a", "input": "b"}', "invalid_request", "both `input` and `prompt`"),
        (b'{"question": "a", "input": "b"}', "invalid_request", "both `question` and `input`"),
        (b'{"custom_id": [], "prompt": "a"}', "invalid_request", "`custom_id`"),
        (b'{"url": "/v1/embeddings", "body": {}}', "invalid_request", "/v1/embeddings"),
        (b'{"url": "//127.0.0.1/v1/responses", "body": {}}', "invalid_request", "`url`"),
        (b'{"method": "GET", "body": {"input": "a"}}', "invalid_request", "POST"),
        (b'{"body": "{}"}', "invalid_request", "`body`"),
        (b'{"input": %b}' % (b"[" * 300 + b"]" * 300), "invalid_request", "nested"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_named_and_the_others_go_on(read, line, code, words):
    requests, (bad,) = read(b'{"prompt": "a"}\n%b\n{"prompt": "b"}\n' % line)
    assert prompts(requests) == {"line-1": "a", "line-3": "b"}
    assert (bad.custom_id, bad.code) == ("line-2", code)
    assert bad.message.startswith("Line 2 ")
    assert words in bad.message


def test_a_line_that_is_too_long_or_damaged_keeps_its_id(read):
    long = json.dumps({"custom_id": "long", "prompt": "x" * LONGEST_LINE})
    requests, bad = read(f'{long}\n{{"custom_id": "cut", "prompt": "a\n"Hi"')
    assert prompts(requests) == {"line-3": "Hi"}
    assert [each[1:3] for each in bad] == [("long", "line_too_long"), ("cut", "invalid_json")]


def test_a_repeated_id_stays_with_its_first_line(read):
    lines = [{"custom_id": id_, "prompt": p} for id_, p in [(7, "a"), ("7", "b"), (7, "")]]
    requests, bad = read(lines)
    assert prompts(requests) == {"7": "a"}
    assert [each.custom_id for each in bad] == ["line-2", "line-3"]
    assert bad[0].message == "Line 2 repeats the `custom_id` '7' of line 1."


ROWS = [{"prompt": "a"}, {"prompt": "b"}]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("in", '"a"\n"b"\n'.encode("utf-16"), "is UTF-16"),
        ("in", '"a"\n"b"\n'.encode("utf-16-le"), "not UTF-8"),
        ("in", gzip.compress(b'"a"\n', mtime=0), "compressed"),
        ("in", "a\rb\r", "CR alone"),
        ("in", "\ufeff\r\n \n", "is empty"),
        ("in", json.dumps(ROWS, indent=2), "several lines"),
        ("in", json.dumps(ROWS[0], indent=2), "several lines"),
        ("in", json.dumps(ROWS).replace(", ", ",\n"), "several lines"),
        ("in", json.dumps(["a", "b"]).replace(", ", ",\n"), "several lines"),
        ("in.CSV", "a,b\n", "CSV"),
        ("in", "Row ID,Prompt\n1,a\n", "CSV"),
        ("in", '\ufeff"id";"question"\r\n1;a\r\n', "CSV"),
        ("in", "prompt\na\n", "CSV"),
    ],
)
def test_a_file_of_another_kind_is_refused(read, name, content, words):
    with pytest.raises(BatchError, match=words):
        read(content, name=name)


def test_a_pipe_is_refused_without_waiting_for_its_writer(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(BatchError, match="not a regular file"), open_input(tmp_path / "pipe"):
        pass


def test_options_fill_in_what_a_line_leaves_out(read):
    options = Options.of(9, 0.0, None, None, "Be brief", False, '{"stop": ["."], "top_k": 2}')
    own = {"messages": [BRIEF | {"content": "Own"}, *HI], "max_completion_tokens": 1, "top_k": 5}
    requests, _ = read(["Hi", {"input": "Hi"}, {"prompt": [1], "temperature": 1}, own], options)
    shared = {"temperature": 0, "stop": ["."], "top_k": 2}
    assert [body for _, _, body in sorted(requests)] == [
        shared | {"messages": [BRIEF, *HI], "max_tokens": 9},
        shared | {"input": "Hi", "instructions": "Be brief", "max_output_tokens": 9},
        shared | {"prompt": [1], "max_tokens": 9, "temperature": 1},
        shared | own,
    ]


def test_raw_prompts_skip_the_chat_template(read):
    requests, _ = read(["Hi", {"prompt": "Hi"}, HI], Options({"max_tokens": 2}, is_raw=True))
    assert [route for _, route, _ in requests] == [COMPLETIONS, COMPLETIONS, CHAT]
    assert requests[0][2] == {"prompt": "Hi", "max_tokens": 2}


def test_shared_prefixes_are_sent_together_however_far_apart_they_are(read):
    """Two system prompts, each with 20 documents, each with 5 questions, in a random order."""
    pick = random.Random(0)
    systems, documents = (
        [pick.randbytes(n).hex() for _ in range(k)] for n, k in [(2000, 2), (200, 20)]
    )
    lines = [
        {
            "custom_id": f"{s} {d} {q}",
            "messages": [BRIEF | {"content": system}, HI[0] | {"content": f"{text} Why {q}?"}],
        }
        for s, system in enumerate(systems)
        for d, text in enumerate(documents)
        for q in range(5)
    ]
    pick.shuffle(lines)
    order = [custom_id.split() for custom_id, _, _ in read(lines)[0]]
    assert len(order) == 200
    assert len(list(groupby(order, lambda parts: parts[0]))) == 2
    assert len(list(groupby(order, lambda parts: parts[:2]))) == 40


def test_a_default_id_is_never_one_that_another_line_has_taken(read):
    lines = ["a", {"custom_id": "line-1", "prompt": "b"}, {"custom_id": "line-1+", "prompt": "c"}]
    assert prompts(read(lines)[0]) == {"line-1++": "a", "line-1": "b", "line-1+": "c"}


def test_damaged_lines_of_a_jsonl_file_are_never_prompts(read):
    requests, bad = read('# one\n# two\n{"promt": "a"}\n', name="in.JSONL")
    assert (requests, len(bad)) == ([], 3)


def test_a_system_prompt_column_is_the_system_prompt(read):
    ((_, _, body),), _ = read([{"prompt": "Hi", "system_prompt": "Be brief"}])
    assert body == {"messages": [BRIEF, *HI]}
