"""`plimsoll batch` with real servers: one that is running, and those that it starts."""

import json
import random
import re
import shutil
import signal
import socket

import httpx
import psutil
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from plimsoll_launcher.batch.private_server import working_memory
from plimsoll_proto.sizes import MIB
from tests.support.batches import Batch, ForkedBatch, results_of, run_batch, write_lines
from tests.support.server import ForkedServer, greedy, runs_module, wait_until

HI = [{"role": "user", "content": "Hi"}]
SMALL = {"max_batch_total_tokens": 4096}


def numbered(path, count):
    """Each response repeats its prompt, so it shows which line it belongs to."""
    lines = [
        {"custom_id": f"r{n}", "url": "/v1/completions", "body": greedy(f"No. {n}:", 8, echo=True)}
        for n in range(count)
    ]
    return write_lines(path, lines)


def assert_each_once(output, count):
    results = results_of(output)
    assert len(results) == count
    for n in range(count):
        assert results[f"r{n}"]["response"]["body"]["choices"][0]["text"].startswith(f"No. {n}:")


def listeners(batch):
    sockets = [each for child in batch.children() for each in child.net_connections()]
    return [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]


def test_every_kind_of_line_gets_what_the_server_gives_it(tiny_server, tmp_path):
    lines = [
        {"custom_id": "chat", "url": "/v1/chat/completions", "body": {"messages": HI}},
        {"custom_id": "text", "url": "/v1/completions", "body": {"prompt": "Hi", "stream": True}},
        {"custom_id": "response", "url": "/v1/responses", "body": {"input": "Hi"}},
        "Hi",
        {"custom_id": "too long", "prompt": "tide " * 9000},
        {"custom_id": "too large", "prompt": "x" * tiny_server.info["payload_limit"]},
        {"custom_id": "no prompt"},
    ]
    source, output = write_lines(tmp_path / "in", lines), tmp_path / "out"
    log = run_batch(source, output, url=tiny_server.url, max_tokens=5, temperature=0, expect=1)
    assert "7 of 7 results: 4 succeeded, 3 failed." in log
    assert "at priority 100" in log
    results = results_of(output)
    bodies = {name: each["response"]["body"] for name, each in results.items() if not each["error"]}
    direct = tiny_server.post("/v1/chat/completions", messages=HI, max_tokens=5, temperature=0)
    text = direct["choices"][0]["message"]["content"]
    for name in "chat", "line-4":
        assert ChatCompletion.model_validate(bodies[name]).choices[0].message.content == text
    assert Response.model_validate(bodies["response"]).output_text == text
    assert Completion.model_validate(bodies["text"]).usage.completion_tokens == 5
    assert "context_length_exceeded" in results["too long"]["error"]["message"]
    assert results["too large"]["error"]["code"] == "request_too_large"
    in_order = [
        json.loads(line)["custom_id"] for line in sorted(output.read_text().split("\n")[:-1])
    ]
    assert in_order == ["chat", "text", "response", "line-4", "too long", "too large", "no prompt"]

    log = run_batch(source, tmp_path / "other", url=tiny_server.url, max_tokens=10**6, expect=2)
    assert "leaves no room for a prompt" in log


def test_a_small_server_with_a_key_and_no_chat_template(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    pick = random.Random(0)
    documents = [pick.choices(range(10, 200), k=256) for _ in range(12)]
    lines = [
        greedy([*document, question], 2) for question in range(10, 14) for document in documents
    ]
    source, output = write_lines(tmp_path / "in", lines), tmp_path / "out"
    limits = {"max_batch_total_tokens": 1024, "max_concurrent_requests": 4}
    with ForkedServer(model, api_key="sesame", **limits) as server:
        flags = {"url": server.url, "api_key": "sesame"}
        assert "Give a key with --api-key" in run_batch(source, output, url=server.url, expect=2)

        # The pool holds under four documents, so in the file's order nothing would be cached.
        log = run_batch(source, output, **flags)
        assert f"({3 * 12 * 256:,} cached)" in log

        # More at once than the server takes: the surplus gets 429, and is sent again.
        run_batch(numbered(source, 60), output := tmp_path / "second", concurrency=32, **flags)
        assert_each_once(output, 60)

        write_lines(source, ["Hi"])
        output = tmp_path / "third"
        assert "Add --raw" in run_batch(source, output, expect=2, **flags)
        run_batch(source, output, raw=True, max_tokens=2, **flags)

        # A server that is shut down fails its running requests. Those are not results.
        write_lines(source, [greedy([5], 1000)] * 99)
        with ForkedBatch(
            source, output := tmp_path / "fourth", retry_timeout=0.5, **flags
        ) as batch:
            wait_until(lambda: server.metric("vllm:kv_cache_usage_perc"))
            server.process.send_signal(signal.SIGINT)
            assert batch.status() == 3
        assert not any(result["error"] for result in results_of(output).values())


def kill_twice_and_finish(start, source, output, count, **flags):
    for number, status, share in (signal.SIGKILL, -9, 0.2), (signal.SIGINT, 130, 0.5):
        with start(source, output, **flags) as batch:
            batch.wait_for_results(share * count)
            batch.children()
            batch.process.send_signal(number)
            assert batch.status() == status
            wait_until(lambda: not batch.survivors(), "the private server to end")
        assert output.read_bytes().count(b"\n") < count
    with start(source, output, **flags) as batch:
        assert batch.status() == 0
    assert_each_once(output, count)
    return batch.log


def test_killed_twice_it_gives_each_result_once(tiny_server, tmp_path):
    source = numbered(tmp_path / "in", 300)
    kill_twice_and_finish(
        ForkedBatch, source, tmp_path / "out", 300, url=tiny_server.url, concurrency=8
    )


@pytest.mark.soak
def test_ten_thousand_prompts_killed_twice(tiny_model, tmp_path):
    source, flags = numbered(tmp_path / "in", 10_000), {"model_id": tiny_model, **SMALL}
    print(kill_twice_and_finish(Batch, source, tmp_path / "out", 10_000, **flags))


def test_a_server_that_it_starts_is_private_and_dies_with_it(tiny_model, tmp_path):
    source, output = numbered(tmp_path / "in", 5000), tmp_path / "out"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        env = {"PORT": port, "GRPC_PORT": port, "HOSTNAME": "0.0.0.0", "VLLM_API_KEY": ""}
        env |= {"API_KEY": "theirs", "API_KEYS_FILE": "missing", "TMPDIR": tmp_path}
        with Batch(source, output, "--model", tiny_model, env=env, port=port, **SMALL) as batch:
            batch.wait_for_results(1)
            assert {each.ip.removeprefix("::ffff:") for each in listeners(batch)} == {"127.0.0.1"}
            url = batch.wait_for_log(r"at once to (\S+)")[1]
            theirs = {"Authorization": "Bearer theirs"}
            assert httpx.get(f"{url}/info", headers=theirs, trust_env=False).status_code == 401
            assert len(batch.children()) >= 4
            batch.process.kill()
            wait_until(lambda: not batch.survivors(), "the private server to end")


@pytest.mark.soak
def test_a_private_server_that_fails_stops_the_run(tiny_model, tmp_path):
    source, output = numbered(tmp_path / "in", 20_000), tmp_path / "out"
    with Batch(source, output, model_id=tmp_path / "missing") as batch:
        assert batch.status() == 2
        assert re.match(r"Error: .*missing", batch.last_line)
    with Batch(source, output, model_id=tiny_model, num_shard=2, **SMALL) as batch:
        batch.wait_for_results(1)
        [each for each in batch.children() if runs_module(each, "plimsoll_shard")][1].kill()
        assert batch.status() == 3
        assert "The server failed: The shard 1 process was killed by SIGKILL" in batch.log
        assert not batch.survivors()
    assert not any(result["error"] for result in results_of(output).values())


@pytest.mark.soak
def test_the_memory_limit_covers_batch_too(real_model, tmp_path):
    """The real model's pool is large enough to fill the limit."""
    limit, output = 1792 * MIB, tmp_path / "out"
    source = write_lines(tmp_path / "in", [greedy([n], 8, logprobs=20) for n in range(640)])
    flags = {"model_id": real_model, "memory_limit": limit, "log_level": "info"}
    with Batch(source, output, **flags) as batch:
        batch.wait_for_results(1)
        own, (launcher,) = batch.process.memory_info().rss, batch.process.children()
        launcher_bytes = launcher.memory_info().rss
        held = own + sum(child.memory_info().rss for child in batch.children())
        assert batch.status() == 0
    terms = {name: int(n) * MIB for name, n in re.findall(r"\n  (\w+) +(\d+) MiB", batch.log)}
    print(f"Held {held / MIB:.0f} MiB, of which batch {own / MIB:.0f}", batch.log[:2500])
    assert held < limit
    assert terms["router"] > launcher_bytes + own + working_memory(320, 0) + 64 * MIB
