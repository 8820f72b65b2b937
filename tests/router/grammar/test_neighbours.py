"""On a real server, a grammar costs other requests little, and is not blamed for failures."""

import contextlib
import json
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.checkpoints import (
    CHAT_TEMPLATE,
    byte_level_tokenizer,
    save_tiny_llama,
    save_tokenizer,
)
from tests.support.grammars import AMBIGUOUS, slow_schema, tools
from tests.support.server import ForkedServer, greedy, has_halted, http_request, wait_until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
GRAMMAR_PROCESS = "plimsoll_router.grammar.worker"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its template writes little of each tool, so that large sets make short prompts."""
    folder = save_tiny_llama(tmp_path_factory.mktemp("neighbours"), max_position_embeddings=4096)
    brief = "{{ tool.function.name }}{{ tool.function.parameters.properties | list | last }}"
    loop = "{% for tool in tools %}" + brief + "{% endfor %}"
    template = CHAT_TEMPLATE.replace("{{ tools | tojson }}", loop)
    save_tokenizer(folder, byte_level_tokenizer(), template)
    with ForkedServer(folder, max_batch_total_tokens=65_536, inject="prompt_loader_log") as server:
        yield server


def with_tools(listed, max_tokens=100):
    messages = [{"role": "user", "content": "Go."}]
    body = {"messages": messages, "tools": listed, "tool_choice": "required"}
    return body | {"max_tokens": max_tokens, "seed": 0}


def with_schema(schema):
    return {"prompt": "x", "max_tokens": 3, "guided_json": schema}


def many_sequences(**options):
    """128 of them."""
    return {"prompt": list("abcdefgh"), "n": 16, "seed": 0, "logit_bias": {"2": -100}} | options


def loads(server):
    return server.log.count("Loaded a grammar")


@contextlib.contextmanager
def sent(server, bodies):
    """The connections, which hang up at the end."""
    received = server.metric("tgi_request_count")
    with contextlib.ExitStack() as stack:
        connections = [
            stack.enter_context(socket.create_connection(server.address)) for _ in bodies
        ]
        for connection, body in zip(connections, bodies, strict=True):
            connection.sendall(http_request(COMPLETIONS, body))
        wait_until(lambda: server.metric("tgi_request_count") == received + len(bodies))
        yield connections


def test_slow_masks_do_not_set_the_pace_of_other_requests(server):
    with sent(server, [many_sequences(guided_grammar=AMBIGUOUS, max_tokens=150)]) as (slow,):
        wait_until(lambda: server.metric("tgi_batch_current_size") == 128)
        for options in {}, {"guided_regex": "[0-9]{2000}", "ignore_eos": False}:
            response = server.post(COMPLETIONS, **greedy("x", 600, **options))
            assert response["usage"]["completion_tokens"] == 600
        # With a token in each of those steps, the slow sequences would have ended long ago.
        assert select.select([slow], [], [], 0)[0] == []
    server.wait_until_idle()


def test_stopping_the_grammar_processes_stops_no_other_request_and_changes_no_output(server):
    body = many_sequences(guided_regex="[0-9]{2000}", max_tokens=120)
    expected = server.post(COMPLETIONS, **body)["choices"]
    stream = server.http.stream("POST", COMPLETIONS, json=body | {"stream": True})
    with ThreadPoolExecutor() as threads, stream as response:
        lines = response.iter_lines()
        first = next(lines)
        stopped = server.children(GRAMMAR_PROCESS)
        for process in stopped:
            process.suspend()
        wait_until(lambda: has_halted(stopped[0]))
        rest = threads.submit(list, lines)
        server.post(COMPLETIONS, **greedy("x", 20))
        # Had it waited for the masks, the stopped processes would have been replaced first.
        assert stopped[0].status() == psutil.STATUS_STOPPED
        events = [first, *rest.result()]
    texts = [""] * 128
    for event in events:
        for choice in json.loads(event[6:])["choices"] if event.startswith("data: {") else ():
            texts[choice["index"]] += choice["text"]
    assert texts == [choice["text"] for choice in expected]


def test_a_request_that_waits_for_its_grammar_holds_up_no_request_without_one(server):
    process, *_ = server.children(GRAMMAR_PROCESS)
    process.suspend()
    wait_until(lambda: has_halted(process))
    with sent(server, [with_schema({"enum": ["new"]})]) as (waiting,):
        server.post(COMPLETIONS, **greedy("x", 1))
        assert process.status() == psutil.STATUS_STOPPED
        process.resume()
        assert waiting.recv(12) == b"HTTP/1.1 200"


def test_the_grammar_process_is_replaced_after_its_tokenizer_file_is_gone(tmp_path):
    folder = save_tiny_llama(tmp_path)
    with ForkedServer(folder, max_batch_total_tokens=512) as server:
        (process,) = server.children(GRAMMAR_PROCESS)
        (file,) = [each.path for each in process.open_files() if each.path.endswith(".json")]
        Path(file).unlink()
        process.kill()
        response = server.post(COMPLETIONS, prompt="x", guided_regex="aft")
        assert response["choices"][0]["text"] == "aft"


def test_a_grammar_process_that_dies_at_its_start_is_started_again(tiny_model):
    options = {"inject": "dying_grammar_process", "max_batch_total_tokens": 512}
    with ForkedServer(tiny_model, **options) as server:
        server.wait_for_log("The grammar process did not start: it died")
        response = server.post(COMPLETIONS, prompt="x", guided_regex="aft")
        assert response["choices"][0]["text"] == "aft"


def test_clients_with_their_own_large_tool_sets_load_each_once(server):
    before = loads(server)
    bodies = [with_tools(tools(128, 6, salt=f"c{client}"), 200) for client in range(16)]
    for client, (status, response) in enumerate(server.post_all(CHAT, bodies)):
        assert status == 200, response
        (call,) = response["choices"][0]["message"]["tool_calls"]
        assert call["function"]["name"].startswith(f"tc{client}_")
    assert 0 < loads(server) - before <= 16


def test_a_large_tool_set_is_accepted_whatever_came_before_it(server):
    for index in range(18):
        server.post(CHAT, **with_tools(tools(20, 16, salt=f"s{index}"), 1))
    large = with_tools(tools(128, 32), 1)
    assert len(json.dumps(large)) > 230_000
    server.post(CHAT, **large)


def test_slow_schemas_hold_up_no_cheap_one_and_are_dropped_when_their_clients_leave(server):
    before = loads(server)
    with sent(server, [with_schema(slow_schema(salt)) for salt in range(50)]) as slow:
        server.post(COMPLETIONS, **with_schema({"enum": ["cheap"]}))
        assert len(select.select(slow, [], [], 0)[0]) < 10
    server.post(COMPLETIONS, **with_schema(slow_schema(50)))
    assert loads(server) - before < 15
