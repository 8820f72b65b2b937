"""Starting, stopping and failing: nothing is left behind, and the last line says why."""

import os
import re
import select
import signal
import socket
import subprocess
import sys
from contextlib import closing

import httpx
import pytest

from tests.support.checkpoints import edit_json, save_tiny_llama
from tests.support.server import COMMAND, ForkedServer, Server, free_port, greedy, wait_until

SMALL = {"max_batch_total_tokens": 2048}
ENDLESS = greedy([5], 2000, stream=True, n=16)


def test_ctrl_c_ends_streams_with_an_error_and_leaves_nothing_behind(tiny_model, tmp_path):
    with Server(tiny_model, num_shard=2, env={"TMPDIR": tmp_path}, **SMALL) as server:
        assert len(server.children()) == 5  # the front end, the router, grammars, two shards
        for module, absent in ("frontend", "torch"), ("engine", "torch|tokenizers"):
            (process,) = server.children(f"plimsoll_router.{module}")
            assert not any(re.search(absent, mapped.path) for mapped in process.memory_maps())
        with server.http.stream("POST", "/v1/completions", json=ENDLESS) as response:
            os.killpg(server.process.pid, signal.SIGINT)
            *_, error, done = filter(None, response.iter_lines())
        assert ("The server stopped" in error, done) == (True, "data: [DONE]")
        assert server.process.wait() == 0
        assert server.survivors() == []
        assert "Traceback" not in server.log
        assert not list(tmp_path.glob("plimsoll-*"))


def test_it_listens_before_the_model_is_ready_and_can_be_stopped_then(tiny_model):
    server = Server(tiny_model, **SMALL)
    url = server.wait_for_log(r"Listening on (\S+)\. ")[1]
    (shard,) = wait_until(lambda: server.children("plimsoll_shard"))
    shard.suspend()
    assert httpx.get(f"{url}/health").status_code == 503
    assert httpx.post(f"{url}/v1/completions", json=ENDLESS).status_code == 503
    server.close()
    assert (server.process.returncode, server.survivors()) == (0, [])


def test_a_containers_first_process_obeys_an_early_sigterm():
    as_first = "unshare", "--user", "--pid", "--fork"
    if subprocess.run([*as_first, "true"]).returncode:
        pytest.skip("this machine allows no namespaces")
    program = "import signal, plimsoll_launcher; signal.raise_signal(signal.SIGTERM); exit(3)"
    assert subprocess.run([*as_first, sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("frontend", "plimsoll_router.frontend"),
        ("router", "plimsoll_router.engine"),
        ("download", "plimsoll_launcher.hub.fetch"),
    ],
)
def test_a_process_that_stops_before_the_shards_start_is_named(tiny_model, name, module):
    server = Server(tiny_model, startup_timeout=2, **SMALL)
    wait_until(lambda: server.children(module))[0].suspend()
    symptom = "no progress in" if name == "download" else "silent for"
    assert f"The {name} process is stuck: {symptom} 2 s (--startup-timeout)" in server.failure()
    assert server.survivors() == []


def test_sigterm_lets_a_running_stream_finish(tiny_model):
    with ForkedServer(tiny_model, **SMALL) as server:
        with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"n": 1}) as response:
            server.process.terminate()
            assert len(list(filter(None, response.iter_lines()))) == 2001
        assert (server.process.wait(), server.survivors()) == (0, [])


def test_a_drain_of_no_time_logs_no_error(tiny_model):
    with ForkedServer(tiny_model, graceful_termination_timeout=0, max_total_tokens=64) as server:
        server.process.terminate()
        assert (server.process.wait(), "ERROR" in server.log) == (0, False)


def test_a_closing_terminal_lets_a_running_stream_finish(tiny_model):
    port, (master, slave) = free_port(), os.openpty()
    on_terminal = "sh", "-c", 'exec "$@" <>"$0" >&0 2>&0', os.ttyname(slave), COMMAND, "serve"
    server = Server(tiny_model, command=on_terminal, env={"TERM": "xterm"}, port=port, **SMALL)
    with closing(server), httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None) as http:
        shown = b""
        while b"Try it" not in shown:
            assert server.process.poll() is None, shown
            shown += os.read(master, 4096) if select.select([master], [], [], 0.1)[0] else b""
        (shard,) = server.children("plimsoll_shard")
        shard.suspend()  # so that the stream outlasts the signals
        with http.stream("POST", "/v1/completions", json=greedy([5], 200, stream=True)) as response:
            os.close(slave)
            os.close(master)  # the kernel sends SIGHUP, and writing to the terminal now fails
            wait_until(lambda: http.get("/health").status_code == 503)
            os.killpg(server.process.pid, signal.SIGHUP)  # as a shell does for its jobs
            shard.resume()
            assert len(list(filter(None, response.iter_lines()))) == 201
        assert (server.process.wait(), server.survivors()) == (0, [])


@pytest.mark.soak
def test_under_nohup_it_ignores_sighup(tiny_model):
    with Server(tiny_model, command=("nohup", COMMAND, "serve"), **SMALL) as server:
        os.killpg(server.process.pid, signal.SIGHUP)
        server.process.terminate()
        assert server.wait_for_log(r"Stopping on (\w+)")[1] == "SIGTERM"


def test_no_child_outlives_a_killed_launcher(tiny_model, tmp_path):
    with Server(tiny_model, num_shard=2, env={"TMPDIR": tmp_path}, **SMALL) as server:
        server.children("plimsoll_shard")[0].suspend()
        server.process.kill()
        wait_until(lambda: not server.survivors(), "the children to die")


def test_a_dead_shard_fails_the_streams_and_the_server_and_is_named_last(tiny_model):
    with Server(tiny_model, num_shard=2, **SMALL) as server:
        with server.http.stream("POST", "/v1/completions", json=ENDLESS) as response:
            server.children("plimsoll_shard")[1].kill()
            *_, error, _ = filter(None, response.iter_lines())
        assert '"type":"server_error"' in error
        assert (server.process.wait(), server.survivors()) == (1, [])
        assert "shard 1 process was killed by SIGKILL" in server.log.splitlines()[-1]


def test_variables_configure_it_and_the_printed_command_works(tiny_model):
    variables = {
        "MODEL_ID": tiny_model,
        "PORT": 0,
        "GRPC_PORT": 0,
        "MAX_BATCH_TOTAL_TOKENS": 640,
        "REVISION": "",
    }
    with Server(env=variables | {"HOSTNAME": "laptop", "MAX_INPUT_TOKENS": 100}) as server:
        assert (server.info["max_input_tokens"], server.info["max_total_tokens"]) == (100, 640)
        assert "Listening on http://127.0.0.1:" in server.log
        command = server.wait_for_log(r"curl .*")[0]
        assert re.match(
            r'data: \{"index":1,', subprocess.check_output(command, shell=True, text=True)
        )


def test_one_shard_leaves_the_master_port_to_others(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        server = ForkedServer(tiny_model, master_port=taken.getsockname()[1], **SMALL)
        try:
            wait_until(lambda: "in use" in server.log or server.children("plimsoll_shard"))
            assert "in use" not in server.log
        finally:
            server.close()


def test_a_port_that_is_taken(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        failure = Server(tiny_model, port=port).failure()
    assert f"Cannot listen on port {port} of 127.0.0.1: it is in use" in failure


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"model_id": "/no/such/folder"}, "there is no such folder"),
        ({"model_id": "no/such-model", "env": {"HF_HUB_OFFLINE": 1}}, "could not be downloaded"),
        ({"num_shard": 10}, "runs on at most 9 shards"),
        ({"max_total_tokens": 4096}, "the model has 2048 positions"),
        ({"memory_limit": "lots"}, "--memory-limit is 'lots'"),
    ],
)
def test_a_start_that_cannot_work_says_why_in_one_line(tiny_model, flags, complaint):
    server = Server(tiny_model, **flags)
    assert complaint in server.failure()
    assert "Traceback" not in server.log


def test_a_shard_that_cannot_load_says_why(tmp_path):
    edit_json(save_tiny_llama(tmp_path) / "config.json", num_hidden_layers=3)
    assert "has no tensor model.layers.2." in ForkedServer(tmp_path, num_shard=2).failure()
