"""The front end and the router never hold more memory for requests than they have charged.

The bodies come from the server's own description of its routes, so new routes and fields are tested
without a change here.
"""

import socket
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import grpc
import orjson
import psutil
import pytest
import uvloop

from plimsoll_launcher.bench.client import connect
from plimsoll_launcher.bench.costly_requests import CostlyRequests
from plimsoll_launcher.bench.fillers import bounded_integers, token_ids
from plimsoll_launcher.bench.routes import Route, http_routes, rpc_routes
from plimsoll_launcher.bench.search import Search
from plimsoll_launcher.bench.target import Target
from plimsoll_proto.process_memory import process_memory, read_figures
from plimsoll_proto.sizes import MIB
from plimsoll_router.memory import grammar_bytes
from tests.support.checkpoints import REAL_VOCAB_SIZE, save_tiny_llama, save_with_real_tokenizer
from tests.support.memory_watch import MemoryWatch, shared_with_other_programs
from tests.support.server import PATIENCE, Server, greedy, http_request, wait_until

# Python frees its objects' memory in arenas of 1 MiB, and one live object keeps a whole arena.
ALLOCATOR_SLACK = 2 * MIB
# For the same reason, this much of what finished requests were charged may stay until it is reused.
UNRETURNED_SHARE = 1 / 2
COMPLETIONS = Route("POST", "/v1/completions")


@pytest.fixture(scope="module")
def model(real_model, tmp_path_factory):
    return save_with_real_tokenizer(tmp_path_factory.mktemp("charged"), real_model)


class Audit:
    """Compares what a server's processes hold with what it says that it has charged."""

    def __init__(self, server, sockets):
        self.server, self._sockets = server, sockets
        self._processes = [
            *server.children("plimsoll_router.frontend"),
            *server.children("plimsoll_router.engine"),
        ]
        (self._shard,) = server.children("plimsoll_shard")
        self._budget = server.metric("plimsoll_request_memory_bytes", state="limit")
        info = server.info
        # The buffers of the last body may stay with the allocator too.
        self._slack = ALLOCATOR_SLACK + 2 * info["payload_limit"]
        grammars = grammar_bytes(REAL_VOCAB_SIZE, info["max_batch_size"])
        self._workspace = info["memory"]["requests"] - self._budget - grammars

    def excesses(self, name, route, make_body, seconds, max_copies=128):
        """Hold copies of a request, first in the queue and then with their responses unread.

        Copies are added until the server has spent about `seconds` of processor time on them.
        """
        self.server.wait_until_idle()
        self._most_charged = 0
        self._wait_until_still()
        at_rest = self._held()
        for process in self._processes:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")
        checks, copies, wave_bytes = {}, 0, 0
        with ExitStack() as clients:
            self._shard.suspend()
            try:
                deadline = self._processor_seconds() + seconds
                while copies < max_copies and self._processor_seconds() < deadline:
                    bodies = [make_body(copies + index) for index in range(max(2, copies))]
                    self._send(clients, route, bodies)
                    copies, wave_bytes = copies + len(bodies), sum(map(len, bodies))
                    if self._wait_until_still() > self._budget / 2:
                        break
                queued = self._charged()
                checks["queued"] = self._held() - at_rest, queued + self._slack
            finally:
                self._shard.resume()
            charged = self._wait_until_still()
            unreturned = UNRETURNED_SHARE * max(0, queued - charged)
            checks["unread"] = self._held() - at_rest, charged + unreturned + self._slack
        # A body is charged until it has been parsed, which the gauge's readings can miss.
        most_charged = min(self._most_charged + wave_bytes, self._budget)
        checks["peak"] = self._peak() - at_rest, most_charged + self._workspace
        figures = {k: f"{k} {a / MIB:.1f} MiB of {b / MIB:.1f}" for k, (a, b) in checks.items()}
        print(f"{copies} × {name}: {', '.join(figures.values())}")
        return [f"{name}: {figures[k]}" for k, (held, allowed) in checks.items() if held > allowed]

    def _send(self, clients, route, bodies):
        if route.is_rpc:
            # Without its probes, gRPC keeps a small window, so an unread response stays unsent.
            channel = grpc.insecure_channel(self.server.grpc_address, [("grpc.http2.bdp_probe", 0)])
            clients.enter_context(channel)
            grpc.channel_ready_future(channel).result(PATIENCE)
            for body in bodies:
                clients.callback(channel.unary_stream(route.path)(body).cancel)
            return
        for body in bodies:
            connection = clients.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.connect(self.server.address)
            with suppress(ConnectionError):  # it may be refused before all of it is sent
                connection.sendall(http_request(route.path, body))

    def _wait_until_still(self):
        """Until none of the server's processes has anything to do. Returns the charge."""

        def is_still():
            self._charged()
            before = self._processor_seconds()
            for _ in range(4):
                time.sleep(0.01)
                if any(map(is_runnable, self.server.children())):
                    return False
            return self._processor_seconds() == before

        wait_until(is_still, "the server to go quiet")
        return self._charged()

    def _processor_seconds(self):
        total = 0
        for child in self.server.children():
            with suppress(psutil.NoSuchProcess):  # grammar workers come and go
                total += sum(child.cpu_times()[:4])
        return total

    def _charged(self):
        charged = self.server.metric("plimsoll_request_memory_bytes", state="used")
        self._most_charged = max(self._most_charged, charged)
        return charged

    def _held(self):
        for process in self._processes:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(f"{self._sockets}/{process.pid}")
                connection.recv(1)
        return sum(process_memory(process.pid).anonymous for process in self._processes)

    def _peak(self):
        statuses = [read_figures(Path(f"/proc/{p.pid}/status")) for p in self._processes]
        return sum(status["VmHWM"] - status["RssFile"] for status in statuses)


def is_runnable(process):
    """On a busy machine, a process with work to do may get no processor time for a while."""
    try:
        threads = Path(f"/proc/{process.pid}/task").iterdir()
        return any(
            (thread / "stat").read_text().rpartition(") ")[2][0] == "R" for thread in threads
        )
    except (FileNotFoundError, ProcessLookupError):  # a thread has just ended
        return True


@contextmanager
def audited(model, env=None, **flags):
    limits = {"max_batch_total_tokens": 65536, "client_timeout": PATIENCE, "step_timeout": PATIENCE}
    with tempfile.TemporaryDirectory() as sockets:
        environment = {"TRIMMABLE_HEAP": sockets} | (env or {})
        with Server(model, inject="trimmable_heap", env=environment, **limits | flags) as server:
            yield Audit(server, sockets)


def find_recipes(server, route, count, seed):
    async def search():
        async with connect(Target.parse(server.url), server.grpc_address) as client:

            async def is_accepted(recipe):
                status = await client.send(route, recipe.body())
                assert status.code in (200, 400, 422, 429) or status.is_grammar_failure, str(recipe)
                return status.code == 200

            finder = Search(info, REAL_VOCAB_SIZE, is_accepted, seed, prompt_tokens=32)
            return [recipe async for recipe in finder.recipes(route, count)]

    info = server.info
    return uvloop.run(search())


def excesses_of_every_route(audit, count, seed, seconds):
    description = audit.server.http.get("/api-doc/openapi.json").json()
    for route in *http_routes(description), *rpc_routes():
        if route.schema is not None:
            recipes = find_recipes(audit.server, route, count, seed)
            assert recipes, f"{route} accepted nothing: its description may need an example"
            for recipe in recipes:
                yield from audit.excesses(str(recipe), route, recipe.body, seconds)


def excesses_of_known_costs(audit):
    """Long prompts and outputs, which generated bodies never have, and past mistakes."""
    info = audit.server.info
    prompts = 8 * [token_ids(info["max_input_tokens"], REAL_VOCAB_SIZE)]
    scored = CostlyRequests(info, REAL_VOCAB_SIZE).every_option(8, 64) | {"n": 4}
    labelled = scored | CostlyRequests(info, REAL_VOCAB_SIZE).labels()
    wide_text = "🚢" + "1" * 200_000
    for name, copies, make_body in (
        ("long prompts", 16, lambda _: greedy(prompts, 1)),
        ("long outputs", 32, lambda _: scored),
        ("long streams", 32, lambda _: scored | {"stream": True}),
        ("labels", 32, lambda _: labelled),
        ("streamed labels", 32, lambda _: labelled | {"stream": True}),
        ("prompt logprobs", 8, lambda _: greedy(prompts[0], 1, n=4, prompt_logprobs=20)),
        ("a wide regex", 32, lambda n: {"prompt": [5], "guided_regex": f"{n}{wide_text}"}),
    ):
        yield from audit.excesses(
            name, COMPLETIONS, lambda n, f=make_body: orjson.dumps(f(n)), PATIENCE, copies
        )


def test_no_route_holds_more_than_it_has_charged(model):
    with audited(model, payload_limit=250_000) as audit:
        excesses = list(excesses_of_every_route(audit, count=1, seed=0, seconds=0.3))
    assert excesses == []


@pytest.mark.soak
@pytest.mark.parametrize(("payload_limit", "count", "seed"), [(250_000, 12, 1), (2_000_000, 3, 2)])
def test_no_field_holds_more_than_it_has_charged(model, payload_limit, count, seed):
    with audited(model, payload_limit=payload_limit) as audit:
        excesses = [
            *excesses_of_known_costs(audit),
            *excesses_of_every_route(audit, count, seed, seconds=payload_limit / 1e6 + 0.25),
        ]
    assert excesses == []


@pytest.mark.soak
def test_the_audit_notices_bodies_that_are_kept_uncharged(model):
    with audited(model, {"KEEPS_BODIES": 1}, payload_limit=250_000) as audit:
        assert ": queued " in next(excesses_of_every_route(audit, count=1, seed=0, seconds=1), "")


def chat(**fields):
    return {"messages": [{"role": "user", "content": "Ahoy"}], "max_tokens": 2} | fields


def with_schema(number):
    return chat(guided_json=bounded_integers(800, f"name{number}"))


WITH_STOPS = chat(stop_token_ids=token_ids(1024, 2048))
VERTEX_TRAFFIC = {
    # The instances that waited for the first one's grammar were once held without a charge.
    "251 instances": lambda: ([with_schema(n), *250 * [WITH_STOPS]] for n in range(100)),
    "26 instances": lambda: ([with_schema(n), *25 * [WITH_STOPS]] for n in range(100)),
    "one instance": lambda: (
        [each] for each in (*map(with_schema, range(100)), *250 * [WITH_STOPS])
    ),
}


@pytest.mark.parametrize(
    "traffic",
    ["251 instances", *(pytest.param(n, marks=pytest.mark.soak) for n in [*VERTEX_TRAFFIC][1:])],
)
def test_vertex_instances_behind_slow_schemas_stay_under_the_memory_limit(tmp_path, traffic):
    bodies = [orjson.dumps({"instances": instances}) for instances in VERTEX_TRAFFIC[traffic]()]
    save_tiny_llama(tmp_path, vocab_size=2048)
    with Server(tmp_path, memory_limit="800MiB") as server:
        watch = MemoryWatch(server.process)
        statuses = Counter(status for status, _ in server.post_all("/vertex", bodies))
        peak = watch.stop() + shared_with_other_programs(server.process)
        server.wait_until_idle()
        served = server.post("/vertex", instances=[with_schema(0), WITH_STOPS])
    print(f"{peak / MIB:.0f} MiB: {statuses}")
    assert peak < 800 * MIB
    assert {200, 422} & statuses.keys()
    assert statuses.keys() <= {200, 422, 429}
    assert len(served["predictions"]) == 2
