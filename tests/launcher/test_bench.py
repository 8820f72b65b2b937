"""`plimsoll bench`, against a real server and against ones that stream oddly or misbehave."""

import asyncio
import json
import re
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from plimsoll_launcher.bench import neighbours
from plimsoll_launcher.bench.bad_neighbours import NEIGHBOURS
from plimsoll_launcher.bench.client import connect
from plimsoll_launcher.bench.measure import Watcher, measure
from plimsoll_launcher.bench.neighbours import CHAT_TOKENS, NeighbourOptions, measure_neighbours
from plimsoll_launcher.bench.recipes import Growth, Recipe, Step
from plimsoll_launcher.bench.routes import Route, http_routes
from plimsoll_launcher.bench.search import Search
from plimsoll_launcher.bench.streams import Stream
from plimsoll_launcher.bench.target import OUT_OF_TIME, Target
from plimsoll_launcher.bench.workloads import WORKLOADS, Job, RequestOptions, Workload
from plimsoll_launcher.bench.worst_case import WorstCaseOptions, send_worst_case
from plimsoll_launcher.cli import main
from plimsoll_proto import generation_pb2
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.server import ForkedServer

SMALL = Workload("small", 2, 4, (5, 9), (6, 6))
TINY = RequestOptions(vocab_size=VOCAB_SIZE)


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


def token(text="a"):
    return event(choices=[{"text": text}])


def usage(body, **changes):
    counts = {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"]}
    return event(choices=[], usage=counts | changes) + b"data: [DONE]\n\n"


def obedient(body):
    return 200, body["max_tokens"] * token() + usage(body)


@contextmanager
def fake_server(answer=obedient, pages=None):
    """`answer` gives the status and content for each body. Yields its target, and what it got."""
    pages = pages or {"/v1/models": {"data": [{"id": "fake"}]}}
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            page = pages.get(self.path)
            content = page if isinstance(page, str) else json.dumps(page)
            self._respond(404 if page is None else 200, content.encode())

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            received.append(body | {"key": self.headers["authorization"]})
            self._respond(*answer(body))

        def _respond(self, status, content):
            with suppress(ConnectionError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield Target.parse(f"127.0.0.1:{server.server_port}"), received
        finally:
            server.shutdown()


def bench(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["bench", *map(str, arguments)])
    return stop.value.code, *capsys.readouterr()


def test_a_sweep_of_two_servers_gives_a_table_json_and_a_plot(tiny_server, tmp_path, capsys):
    files = "--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg"
    flags = "--sweep", "2,1", "--rounds", 2, "--vocab-size", VOCAB_SIZE, *files
    generated = tiny_server.metric("plimsoll_generated_tokens_total")
    with fake_server() as (fake, _):
        status, out, err = bench(capsys, f"real={tiny_server.url}/v1/", f"fake={fake.url}", *flags)
    assert status == 0
    assert "real: chat, 2 at once, round 2" in err
    real, fake, *wider = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [result["workload"]["requests"] for result in (real, fake, *wider)] == [3, 3, 6, 6]
    speeds = [result["medians"]["output_tokens_per_second"] for result in (real, fake)]
    assert (real["model"], real["ratio"], fake["ratio"]) == ("tiny", None, speeds[0] / speeds[1])
    assert f"{speeds[0]:,.1f} out" in out
    assert "…" not in out
    counted = sum(figures["output_tokens"] for r in (real, wider[0]) for figures in r["rounds"])
    assert tiny_server.metric("plimsoll_generated_tokens_total") - generated == counted + 8
    assert "Output tokens a second" in (tmp_path / "out.svg").read_text()


def test_a_cache_helps_only_within_a_round_of_the_prefix_workload(tiny_server):
    workloads = [Workload("plain", 2, 4, (70, 70), (2, 2)), WORKLOADS["prefix"].with_clients(2)]
    for _ in range(2):
        plain, prefix = measure([Target.parse(tiny_server.url)], workloads, TINY, rounds=2)
        assert [figures.cached_tokens for figures in plain.rounds] == [0, 0]
        assert [figures.cached_tokens for figures in prefix.rounds] == [3 * 1024, 3 * 1024]


def test_sampling_under_a_schema_may_end_early(tiny_server):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
    options = RequestOptions("tiny", 0.7, 0.9, schema | {"additionalProperties": False}, VOCAB_SIZE)
    workload = Workload("json", 2, 4, (5, 9), (200, 200))
    (result,) = measure([Target.parse(tiny_server.url)], [workload], options, rounds=1)
    assert result.failures == {}
    assert 4 < result.medians.output_tokens < 4 * 200


def test_servers_take_turns_at_the_same_lengths_and_at_going_first():
    class Turns(Watcher, list):
        def turn_begins(self, target, what):
            self.append(target)

    turns = Turns(["begun"])
    with fake_server() as (one, to_one), fake_server() as (two, to_two):
        two = Target.parse(two.url, "secret")
        measure([one, two], [SMALL], rounds=2, watcher=turns)
    assert turns[3:] == [one, two, two, one]
    assert sorted(len(b["prompt"]) for b in to_one) == sorted(len(b["prompt"]) for b in to_two)
    assert [{body["key"] for body in got} for got in (to_one, to_two)] == [
        {None},
        {"Bearer secret"},
    ]


def test_tokens_are_counted_however_events_and_writes_divide_them():
    def response(count, *pieces):
        stream = Stream(Job([1], count), {"ignore_eos": True})
        ending = usage({"prompt": [1], "max_tokens": count})
        stream._pieces, stream._failure = [*pieces, (9, ending)], None
        return stream.response()

    shared = response(
        5, (1, b": ping\r\n\r\n" + token("abc")), (2, token()[:9]), (4, token("de")[9:])
    )
    assert (shared.output_tokens, shared.first_token, shared.gaps) == (5, 1, [3, 0, 0, 0])
    closed = response(3, (1, token() + token("")), (3, token()), (7, token("")))
    assert (closed.latency, closed.gaps) == (3, [0, 2])


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda body: (500, b"it\nbroke"), "HTTP 500 it broke"),
        (lambda body: (429, b""), "HTTP 429"),
        (lambda body: (200, token()), "without its tokens and their `usage`"),
        (lambda body: (200, token() + event(error={"message": "no room"})), "no room"),
        (lambda body: (200, token() + usage(body, completion_tokens=1)), "`ignore_eos`"),
        (lambda body: (200, token() + usage(body, prompt_tokens=1)), "truncated"),
        (lambda body: (200, b"data: [oops\n\n"), "not an OpenAI stream"),
    ],
)
def test_failures_are_reported_and_give_no_figures(capsys, answer, cause):
    with fake_server(lambda b: (obedient if b["max_tokens"] == 8 else answer)(b)) as (target, _):
        status, out, _ = bench(capsys, target.url, "--workload", "single", "--rounds", 2)
    assert status == 1
    assert "8 failed" in out
    assert cause in out
    assert not re.search(r"\d out", out)


def test_a_server_that_hangs_is_left_at_the_time_limit():
    is_over = threading.Event()

    def answer(body):
        if body["max_tokens"] != 8:
            is_over.wait()
        return obedient(body)

    with fake_server(answer) as (target, _):
        try:
            (result,) = measure([target], [SMALL], rounds=2, time_limit=2)
        finally:
            is_over.set()
    assert (result.failures, result.medians) == ({OUT_OF_TIME: 8}, None)


def test_a_schema_goes_where_each_server_reads_it_and_must_be_obeyed(capsys, tmp_path):
    def answer(body):
        return 200, token('{"a": "b' if "json_schema" in body else "Once upon") + usage(body)

    (tmp_path / "schema.json").write_text('{"type": "object"}')
    flags = "--schema", tmp_path / "schema.json", "--workload", "single"
    llama_cpp = {"/v1/models": {"data": [{"id": "x", "owned_by": "llamacpp"}]}}
    with fake_server(answer, llama_cpp) as (target, _):
        assert bench(capsys, target.url, *flags)[0] == 0
    with fake_server(answer) as (target, _):
        assert "is the schema obeyed?" in bench(capsys, target.url, *flags)[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{closed}"], "Cannot read {closed}/v1/models"),
        (["{real}"], "token ids up to 31999 (--vocab-size)"),
        (["ftp://127.0.0.1"], "is not a URL"),
        (["127.0.0.1:port"], "is not a URL"),
        (["{real}", "{real}"], "NAME=URL"),
        (["{real}", "--workload", "chat,short"], "not 'short'"),
        (["{real}", "--sweep", "1,0"], "numbers of clients"),
        (["{real}", "--top-p", "0.9"], "needs a --temperature"),
        (["{real}", "--schema", "{folder}/none"], "Cannot read a schema"),
        (["{real}", "--json", "{folder}/none/out.json"], "Cannot write"),
        (["{real}", "--plot", "{folder}/plot.txt"], "plot.png"),
        (["{real}", "--worst-case", "--sweep", "1"], "--worst-case takes one URL"),
        (["{real}", "--worst-case", "--neighbours"], "--worst-case takes one URL"),
        (["{real}", "--grpc", "127.0.0.1:1"], "need --worst-case"),
        (["{real}", "--chat-timeout", "1"], "needs --neighbours"),
        (["{real}", "--neighbours", "--sweep", "1"], "--neighbours takes no --sweep"),
        (["{real}", "--neighbours", "--workload", "chat"], "takes many-prompts, "),
        (["{closed}", "--neighbours"], "Cannot read {closed}/v1/models"),
        (["{fake}", "--worst-case"], "is not Plimsoll"),
    ],
)
def test_mistakes_get_a_clear_line(tiny_server, tmp_path, capsys, arguments, message):
    with socket.socket() as closed, fake_server(pages={"/info": {}}) as (fake, _):
        closed.bind(("127.0.0.1", 0))
        places = {"real": tiny_server.url, "fake": fake.url, "folder": tmp_path}
        places["closed"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        status, _, err = bench(capsys, *(argument.format(**places) for argument in arguments))
    assert status == 2
    assert message.format(**places) in err
    assert list(tmp_path.iterdir()) == []


def test_serving_loads_none_of_its_libraries_and_only_a_plot_needs_matplotlib(
    tiny_server, tmp_path
):
    program = (
        "import sys; from plimsoll_launcher.cli import main; assert 'aiohttp' not in sys.modules;"
        "sys.modules['matplotlib'] = None; main()"
    )
    command = [sys.executable, "-c", program, "bench", tiny_server.url, "--plot", "plot.png"]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (ended.returncode, "--plot needs matplotlib" in ended.stderr) == (2, True)


def test_the_worst_case_reaches_every_route_and_is_survived(tiny_model, tmp_path, capsys):
    limits = {"max_concurrent_requests": 12, "max_total_tokens": 600, "max_input_tokens": 500}
    flags = "--vocab-size", VOCAB_SIZE, "--json", tmp_path / "out.json", "--api-key", "key"
    limits |= {"payload_limit": 100_000, "max_client_batch_size": 32}
    with ForkedServer(tiny_model, api_key="key", speculate=4, **limits) as server:
        flags += "--grpc", server.grpc_address, "--rounds", 1
        status, out, _ = bench(capsys, "--worst-case", server.url, *flags)
        key = {"authorization": "Bearer key"}
        paths = server.http.get("/api-doc/openapi.json", headers=key).json()["paths"]
    assert (status, "No failures" in out) == (0, True), out
    outcome = json.loads((tmp_path / "out.json").read_text())
    statuses = outcome["statuses"]
    assert statuses["the longest context"] == {"200": 1}
    assert (
        statuses["the widest batch"]["200"] == statuses["the widest batch, with labels"]["200"] == 8
    )
    assert "200" in statuses["the largest bodies"]
    assert statuses["agents"].keys() <= {"200", "429"}
    assert 0 < outcome["least_headroom"] < outcome["memory_limit"]

    (service,) = generation_pb2.DESCRIPTOR.services_by_name.values()
    routes = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    routes |= {f"RPC /{service.full_name}/{method.name}" for method in service.methods}
    assert {route for route in routes if "200" not in statuses.get(route, {})} == set()
    with_bodies = {route for route in routes if not route.startswith("GET")}
    assert {body.partition(" (")[0] for body in outcome["bodies"]} == with_bodies
    accepted = sum(statuses[route]["200"] for route in with_bodies)
    assert accepted > sum(sum(statuses[route].values()) for route in with_bodies) / 3


def test_the_worst_case_reports_errors_an_exceeded_limit_and_endless_refusals(tiny_server):
    def answer(body):
        return (500, b"out of memory") if "n" in body else (429, b"")

    limits = {"max_concurrent_requests": 3, "payload_limit": 1000, "max_batch_size": 2}
    headroom = "plimsoll_memory_headroom_bytes"
    pages = {
        "/info": tiny_server.info | limits,
        "/api-doc/openapi.json": {"paths": {"/lost": {"get": {}}}},
        "/metrics": f'{headroom}{{of="a"}} 9\n{headroom}{{of="b"}} -5\n',
    }
    with fake_server(answer, pages) as (target, _):
        outcome = send_worst_case(target, WorstCaseOptions(time_limit=4))
    assert outcome.least_headroom == -5
    late = {f"{kind}: HTTP 500 out of memory" for kind in ("large schemas", "agents")}
    late.add("GET /lost: HTTP 404 null")
    assert outcome.failures.keys() - late == {
        "the widest batch: HTTP 500 out of memory",
        "the widest batch, with labels: HTTP 500 out of memory",
        "the memory limit was exceeded",
        f"the traffic: {OUT_OF_TIME}",
    }


def test_the_fields_of_an_unknown_route_are_grown_to_limits_that_it_does_not_publish():
    part = {"properties": {"ids": {"type": "array", "items": {"type": "integer"}}}}
    fields = {
        "parts": {"type": "array", "items": {"$ref": "#/components/schemas/Part"}},
        "format": {"type": "object", "examples": [{"kind": "json", "value": {}}]},
        "max_output_tokens": {"type": "integer"},
    }
    content = {"application/json": {"schema": {"type": "object", "properties": fields}}}
    (route,) = http_routes(
        {
            "paths": {"/new": {"post": {"requestBody": {"content": content}}}},
            "components": {"schemas": {"Part": {"type": "object"} | part}},
        }
    )

    async def is_accepted(recipe):
        body = json.loads(recipe.body())
        parts, kind = body.get("parts", []), body.get("format", {"kind": "json"}).get("kind")
        return (
            kind == "json" and len(parts) <= 7 and all(len(p.get("ids", "")) <= 64 for p in parts)
        )

    async def search(seed):
        info = {"payload_limit": 10_000, "max_parts": 7}
        return [recipe async for recipe in Search(info, 1000, is_accepted, seed).recipes(route, 99)]

    recipes = asyncio.run(search(seed=0))
    contents = [recipe.body() for recipe in recipes]
    assert contents == [recipe.body() for recipe in asyncio.run(search(seed=0))]
    assert contents != [recipe.body() for recipe in asyncio.run(search(seed=1))]
    assert 9_000 < max(map(len, contents)) <= 10_000
    bodies = list(map(json.loads, contents))
    assert {body["max_output_tokens"] for body in bodies} == {2}
    assert 7 * [64] in [[len(p.get("ids", "")) for p in body.get("parts", [])] for body in bodies]
    with_schema = next(r for r in recipes if "format.value: bounded integers" in str(r))
    first, second = (json.loads(with_schema.body(copy))["format"]["value"] for copy in (0, 1))
    assert first["properties"].keys() != second["properties"].keys()


def test_a_chat_is_timed_beside_every_neighbour(tiny_model):
    options = NeighbourOptions(vocab_size=VOCAB_SIZE, chats=1, chat_timeout=600, head_start=0)
    with ForkedServer(tiny_model, max_total_tokens=128, max_batch_total_tokens=16_384) as server:
        results = measure_neighbours([Target.parse(server.url)], NEIGHBOURS.values(), options)
    assert [result.neighbour for result in results] == ["alone", *NEIGHBOURS]
    for result in results:
        assert result.failures == {}
        # That request is past Plimsoll's limit. Its refusal shows only if the chat outlasts it.
        expected = "too many JSON values" if result.neighbour == "past-calls" else "HTTP 429"
        assert [cause for cause in result.refused if expected not in cause] == []
        assert (result.sent > 0) == (result.neighbour != "alone")
        assert result.figures.first_token_max_steps >= 1
        assert 1 <= len(result.chats[0].token_seconds) <= CHAT_TOKENS


def test_a_refused_neighbour_and_a_chat_that_times_out_are_reported(capsys, tmp_path):
    is_blocked, is_over = threading.Event(), threading.Event()

    def fair(body):
        if "messages" not in body:
            return 400, b"too many prompts"
        role, text = ({"delta": delta} for delta in ({"role": "assistant"}, {"content": "a"}))
        return 200, event(choices=[role]) + 3 * event(choices=[text]) + b"data: [DONE]\n\n"

    def unfair(body):
        if "messages" not in body:
            is_blocked.set()
        if is_blocked.is_set():
            is_over.wait()
        return fair(body)

    flags = "--workload", "many-prompts", "--chat-timeout", 1, "--json", tmp_path / "out.json"
    with fake_server(fair) as (one, _), fake_server(unfair) as (two, _):
        try:
            status, out, _ = bench(capsys, f"a={one.url}", f"b={two.url}", "--neighbours", *flags)
        finally:
            is_over.set()
    assert status == 1
    assert "Neighbour refused: a, many-prompts: HTTP 400 too many prompts" in out
    assert "1 failed: b, many-prompts: the chat timed out, with no token in 1 s" in out
    alone, _, refused, blocked = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [len(chat["token_seconds"]) for chat in alone["chats"]] == [3, 3, 3]
    assert alone["figures"]["first_token_max_steps"] is None
    assert (refused["accepted"], refused["failures"]) == (0, {})
    assert (blocked["server"], blocked["figures"], blocked["refused"]) == ("b", None, {})


def test_a_filler_that_stops_growing_is_not_asked_for_more_than_a_body_holds():
    asked = []
    growth = Growth((Step("", 0),), "at most 400", lambda n: asked.append(n) or "x" * min(n, 400))
    route = SimpleNamespace(schema={"type": "string"}, encode=str.encode)
    Search({"payload_limit": 10**6}, 400, None)._sizes(Recipe(route, 2, 2), growth, share=1)
    assert max(asked) == 10**6


@pytest.mark.parametrize(
    ("ending", "code", "is_grammar_failure"),
    [
        (token('\ndata: {"error": "only quoted"}'), 200, False),
        (event(error="A shard failed", error_type="generation"), 424, False),
        (event(error={"message": "The grammar failed"}) + b"data: [DONE]\n\n", 424, True),
        (b"event: error\n" + event(type="error", error={"message": "A grammar"}), 424, True),
    ],
    ids=["served", "TGI", "OpenAI", "named events"],
)
@pytest.mark.parametrize("tokens", [0, 20_000])
def test_the_worst_case_sees_an_error_that_ends_a_stream(ending, code, is_grammar_failure, tokens):
    async def send(target):
        async with connect(target, None) as client:
            return await client.send(Route("POST", "/stream"), b"{}")

    with fake_server(lambda _: (200, tokens * token() + ending)) as (target, _):
        status = asyncio.run(send(target))
    assert (status.code, status.is_grammar_failure) == (code, is_grammar_failure)


def chat_response(_):
    return 200, event(choices=[{"delta": {"content": "a"}}]) + b"data: [DONE]\n\n"


def test_a_chat_that_the_time_limit_cuts_off_has_failed(monkeypatch):
    limits, plain_timeout, plain_chat = [], asyncio.timeout, neighbours._Server._chat

    def timeout(seconds):
        limits.append(plain_timeout(seconds))
        return limits[-1]

    async def chat(server, *args, **kwargs):
        if len(received) == 2:  # the chat that warms up, and the first that is timed
            limits[0].reschedule(0)
        return await plain_chat(server, *args, **kwargs)

    monkeypatch.setattr(asyncio, "timeout", timeout)
    monkeypatch.setattr(neighbours._Server, "_chat", chat)
    with fake_server(chat_response) as (target, received):
        (alone,) = measure_neighbours([target], [], NeighbourOptions(chats=3, chat_timeout=600))
    assert alone.chats[0].token_seconds
    assert (alone.failures, alone.figures) == ({OUT_OF_TIME: 1}, None)


def test_a_stall_that_begins_before_the_step_count_is_read_counts_as_the_chats_wait(monkeypatch):
    clock = SimpleNamespace(seconds=0)

    class Pages(dict):
        def get(self, path):
            clock.seconds += 5 * (path == "/metrics")
            return super().get(path)

    monkeypatch.setattr(neighbours, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    pages = {"/v1/models": {"data": [{"id": "fake"}]}, "/metrics": "tgi_batch_inference_count 1\n"}
    with fake_server(chat_response, Pages(pages)) as (target, _):
        (alone,) = measure_neighbours([target], [], NeighbourOptions(chats=1, chat_timeout=600))
    assert alone.chats[0].token_seconds == [5]


@pytest.mark.parametrize("content", [b'data: "ping"\n\n', event(choices=[{"delta": None}])])
def test_a_chat_stream_of_another_shape_gets_a_clear_line(capsys, content):
    with fake_server(lambda _: (200, content)) as (target, _):
        status, _, err = bench(capsys, target.url, "--neighbours")
    assert (status, "not an OpenAI stream" in err) == (2, True)


def test_a_key_or_a_schema_that_cannot_be_sent_gets_a_clear_line(capsys, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps({"maximum": 10**23}))
    with fake_server() as (target, _):
        status, _, err = bench(capsys, target.url, "--api-key", "secret\r")
        assert (status, "--api-key" in err, "secret" in err) == (2, True, False)
        status, _, err = bench(capsys, target.url, "--schema", tmp_path / "schema.json")
        assert (status, "Cannot read a schema" in err) == (2, True)
