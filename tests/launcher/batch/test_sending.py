"""What is retried, what is recorded and what stops a run, against a server that fails on cue."""

import asyncio
import json
import re
import threading
from collections import Counter

import pytest

from plimsoll_launcher.batch.responses import LARGEST_PARSED
from plimsoll_launcher.batch.throttle import MOST_BYTES_IN_FLIGHT, Throttle
from tests.support.batches import (
    Batch,
    ForkedBatch,
    echo,
    prompt_of,
    results_of,
    run_batch,
    write_lines,
)
from tests.support.server import PATIENCE, free_port, wait_until
from tests.support.terminal import Terminal

STOPPING = 424, {"error": {"message": "The server stopped: it was shut down"}}
PASSING_FAILURES = {
    "overloaded": (429, {"error": "busy"}, {"Retry-After": "soon"}),
    "loading": (503, b""),
    "proxy": (502, b"<html>Bad Gateway</html>"),
    "hang-up": None,
    "cut short": (200, b'{"echo"', {"Content-Length": 99}),
    "stopping": STOPPING,
    "bug": (500, b"Internal Server Error"),
}


def test_a_failure_that_passes_is_retried_and_never_recorded(endpoint, source, output):
    def fail_twice(body):
        prompt = prompt_of(body)
        is_early = endpoint.prompts.count(prompt) <= 2
        return PASSING_FAILURES.get(prompt, echo(body)) if is_early else echo(body)

    endpoint.respond = fail_twice
    run_batch(write_lines(source, PASSING_FAILURES), output, url=endpoint.url)
    echoes = [result["response"]["body"]["echo"] for result in results_of(output).values()]
    assert sorted(echoes) == sorted(PASSING_FAILURES)


@pytest.mark.parametrize("failure", ["overloaded", "hang-up", "stopping"])
def test_a_failure_that_lasts_stops_the_run_with_nothing_recorded(
    endpoint, source, output, failure
):
    endpoint.respond = lambda b: echo(b) if prompt_of(b) == "a" else PASSING_FAILURES[failure]
    log = run_batch(source, output, url=endpoint.url, concurrency=1, retry_timeout=0.3, expect=3)
    assert f"Gave up on {endpoint.url} after 0.3 s" in log
    assert list(results_of(output)) == ["line-1"]
    endpoint.respond = echo
    run_batch(source, output, url=endpoint.url)
    assert len(results_of(output)) == 3


def test_a_server_that_hangs_stops_the_run(endpoint, source, output):
    endpoint.respond = lambda body: endpoint.is_running.clear() or echo(body)
    assert "does not respond" in run_batch(
        source, output, url=endpoint.url, retry_timeout=1, expect=3
    )
    assert output.read_bytes() == b""


@pytest.mark.soak
def test_a_slow_response_is_waited_for_while_the_server_is_alive(endpoint, source, output):
    class CountedPages(dict):
        def get(self, path):
            asked.append(path)
            return super().get(path)

    asked, endpoint.pages = [], CountedPages(endpoint.pages)
    endpoint.respond = lambda body: wait_until(lambda: asked.count("/v1/models") > 2) and echo(body)
    run_batch(source, output, url=endpoint.url, retry_timeout=1)


def test_no_server_at_the_address(source, output):
    log = run_batch(source, output, url=f"127.0.0.1:{free_port()}", retry_timeout=0, expect=3)
    assert "Cannot connect" in log


def test_a_request_that_is_at_fault_gets_an_error_line(endpoint, source, output):
    failures = {"a": (424, {"error": {"message": "Grammar\x1b[2J\nfailed"}}), "b": (413, b"<p>Big")}
    endpoint.respond = lambda body: failures.get(prompt_of(body)) or echo(body)
    log = run_batch(source, output, url=endpoint.url, expect=1)
    a, b, c = (results_of(output)[f"line-{number}"] for number in (1, 2, 3))
    assert (a["response"]["status_code"], a["response"]["body"]) == failures["a"]
    assert b["error"] == {"code": "request_failed", "message": "HTTP 413 <p>Big", "line": 2}
    assert c["error"] is None
    assert [endpoint.prompts.count(prompt) for prompt in "abc"] == [3, 1, 1]
    assert "Line 1 failed with HTTP 424: Grammar [2J failed" in log


@pytest.mark.parametrize(
    ("response", "words"),
    [
        ((401, b""), "Check --api-key"),
        ((404, {"error": {"message": "No model gpt-4o"}}), "--model. HTTP 404: No model gpt-4o"),
        ((200, b"<html>Sign in"), "Check --url"),
        ((307, b"", {"Location": "/elsewhere"}), "HTTP 307"),
    ],
)
def test_a_wrong_key_model_or_url_stops_at_once(endpoint, source, output, response, words):
    endpoint.respond = lambda _: response
    source.write_text('{bad\n"a"\n"b"\n')
    flags = {"url": endpoint.url, "concurrency": 1, "env": {"API_KEY": "sesame\n"}}
    log = run_batch(source, output, expect=2, **flags)
    assert words in log
    assert "sesame" not in log
    assert (endpoint.keys, output.read_bytes()) == (["Bearer sesame"], b"")


@pytest.mark.parametrize(
    ("info", "at_once", "priority"),
    [
        ({"router": "plimsoll", "max_batch_size": 6, "max_concurrent_requests": 1024}, 6, 100),
        ({"router": "plimsoll", "max_batch_size": 256, "max_concurrent_requests": 16}, 4, 100),
        ({"max_batch_size": None, "max_concurrent_requests": 12}, 3, None),
        (None, 128, None),
    ],
)
def test_a_shared_server_keeps_room_for_others(endpoint, source, output, info, at_once, priority):
    together = threading.Barrier(at_once, timeout=PATIENCE)
    endpoint.pages["/info"] = info
    endpoint.respond = lambda body: (together.wait(), echo(body))[1]
    run_batch(write_lines(source, ["a"] * 2 * at_once), output, url=endpoint.url)
    assert endpoint.most_in_flight == at_once
    assert {body.get("priority") for body in endpoint.bodies} == {priority}


def test_the_model_is_the_flags_or_the_lines_or_the_servers(endpoint, source, tmp_path):
    write_lines(source, ["a", {"input": "b", "model": "own"}])
    run_batch(source, tmp_path / "first", url=endpoint.url, concurrency=1)
    run_batch(source, tmp_path / "second", "--model", "given", url=endpoint.url + "/v1/")
    assert [body["model"] for body in endpoint.bodies] == ["scripted", "own", "given", "given"]


def test_a_large_response_on_many_lines_becomes_one_line(endpoint, source, output):
    usage = {"prompt_tokens": 2, "completion_tokens": 1000}
    content = {"text": ['"usage": 潮\n'] * (LARGEST_PARSED // 8), "usage": usage, "more": None}
    endpoint.respond = lambda _: (200, json.dumps(content, indent=1, ensure_ascii=False).encode())
    assert "3,000 output tokens" in run_batch(source, output, url=endpoint.url)
    assert [each["response"]["body"] for each in results_of(output).values()] == [content] * 3
    assert "3 succeeded" in run_batch(source, output, url=endpoint.url)
    assert sorted(output.parent.iterdir()) == [source, output]


def test_the_throttle_settles_near_what_the_server_takes_and_recovers():
    async def simulate(capacity, requests):
        """Each request takes 100 turns of the event loop."""

        async def work():
            for _ in unsent:
                is_accepted = False
                while not is_accepted:
                    async with throttle.slot(1) as round_:
                        is_accepted = counts["running"] < capacity
                        counts["running"] += is_accepted
                        counts["most"] = max(counts["most"], counts["running"])
                        for _ in range(100):
                            await asyncio.sleep(0)
                        counts["running"] -= is_accepted
                        counts["refused"] += not is_accepted
                        throttle.speed_up() if is_accepted else throttle.slow_down(round_)

        counts, unsent = Counter(), iter(range(requests))
        await asyncio.gather(*(work() for _ in range(64)))
        return counts

    async def both():
        assert (await simulate(capacity=8, requests=400))["refused"] < 150
        assert (await simulate(capacity=99, requests=700))["most"] == 64

    throttle = Throttle(64)
    asyncio.run(both())


def test_large_requests_are_sent_a_few_at_a_time():
    async def send(size):
        async with throttle.slot(size):
            sizes.append(size)
            totals.append(sum(sizes))
            await asyncio.sleep(0)
            sizes.remove(size)

    async def send_all():
        await asyncio.gather(*map(send, [half, half, half, 3 * half, 1]))

    throttle, sizes, totals, half = Throttle(64), [], [], MOST_BYTES_IN_FLIGHT // 2
    asyncio.run(send_all())
    assert totals == [half, 2 * half, half, 3 * half, 1]


def test_a_terminal_shows_a_bar_and_ctrl_c_keeps_the_results(endpoint, source, output):
    endpoint.respond = lambda b: (
        (prompt_of(b) != "c" or endpoint.is_over.wait(PATIENCE)) and echo(b)
    )
    endpoint.is_over = threading.Event()
    with Terminal(100) as terminal:
        flags = {"url": endpoint.url, "prefix": terminal.prefix, "env": {"TERM": "xterm"}}
        with Batch(source, output, **flags) as batch:
            terminal.wait_for(
                r"^Results \[#{20}-{11}\] 2 of 3, 0 tokens/s, .* left$", batch.process
            )
            terminal.type(b"\x03")
            assert batch.status() == 130
    endpoint.is_over.set()
    assert not any("[#" in line for line in terminal.lines)
    assert re.search(r"2 of 3 results.*\nStopped on SIGINT", "\n".join(terminal.lines))


def test_sigterm_stops_with_its_usual_status(endpoint, source, output):
    endpoint.respond = lambda body: endpoint.is_running.clear() or echo(body)
    with ForkedBatch(source, output, url=endpoint.url) as batch:
        wait_until(lambda: endpoint.bodies)
        batch.process.terminate()
        assert batch.status() == 143


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--url", "127.0.0.1:1", "--num-shard", "2"], "--num-shard is not a flag"),
        (["--max-token", "2"], "--max-token"),
        (["--num-shard", "none"], "--num-shard is 'none'"),
        (["--raw"], "--raw needs --max-tokens"),
        (["--temperature", "inf"], "finite"),
        (["--extra-body", "{stop: 1}"], "not valid JSON"),
        (["--extra-body", '{"prompt": "a"}'], "cannot set `prompt`"),
    ],
)
def test_a_wrong_flag_is_refused_before_anything_is_written(source, output, arguments, words):
    assert words in run_batch(source, output, *arguments, expect=2)
    assert not output.exists()


def test_a_flag_of_serve_is_not_taken_for_a_file(source, output):
    assert "INPUT and OUTPUT first" in run_batch("--num-shard", "2", source, output, expect=2)


def test_a_run_is_not_resumed_on_other_weights_of_the_same_name(endpoint, source, output):
    endpoint.pages["/info"] = {"model_weights_digest": "before"}
    run_batch(source, output, url=endpoint.url)
    kept = "".join(sorted(output.read_text().splitlines(True))[:2])
    assert re.match(r'\{"id":"batch_req_v1_\w+_0000000001_3b0eda85"', kept)
    output.write_text(kept)
    endpoint.pages["/info"] = {"model_weights_digest": "after"}
    assert "weights have changed" in run_batch(source, output, url=endpoint.url, expect=2)
    assert output.read_text() == kept
    endpoint.pages["/info"] = {"model_weights_digest": "before"}
    run_batch(source, output, url=endpoint.url)
    assert len(results_of(output)) == 3


@pytest.mark.parametrize("mistake", ["--api_key=SECRET", "SECRET", "--url=http://me:SECRET@[::1]"])
def test_a_refused_argument_is_not_shown_if_it_may_be_a_secret(endpoint, source, output, mistake):
    assert "SECRET" not in run_batch(source, output, "--url", endpoint.url, mistake, expect=2)
