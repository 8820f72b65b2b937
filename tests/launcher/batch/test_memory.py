"""The memory of `plimsoll batch` does not grow with its files, and stays within its reserve."""

import json
import threading
from pathlib import Path

import pytest

from plimsoll_launcher.batch.private_server import working_memory
from plimsoll_proto.process_memory import read_figures
from plimsoll_proto.sizes import MIB
from tests.support.batches import Batch, echo, run_batch, write_lines
from tests.support.server import PATIENCE, wait_until


def peak_at_last_request(endpoint, source, output, requests, respond=echo, **flags):
    """Its last response is held back while the peak is read."""
    order, is_measured = iter(range(requests, 0, -1)), threading.Event()
    endpoint.respond = lambda body: (
        (next(order) > 1 or is_measured.wait(PATIENCE)) and respond(body)
    )
    endpoint.bodies.clear()
    with Batch(source, output, url=endpoint.url, **flags) as batch:
        wait_until(lambda: len(endpoint.bodies) == requests or batch.process.poll() is not None)
        peak = read_figures(Path(f"/proc/{batch.process.pid}/status"))["VmHWM"]
        is_measured.set()
        assert batch.status() == 0, batch.log
    return peak


def resumed_peak(endpoint, folder, lines):
    """Of a run that reads all of an input and an output, and has one request left."""
    source, output = folder / f"{lines}.in", folder / f"{lines}.out"
    rows = (
        {"custom_id": f"{n * 7919 % lines:0100}", "prompt": f"{n} {'tide ' * 40}"}
        for n in range(lines)
    )
    write_lines(source, rows)
    first = iter([(200, {})])
    endpoint.respond = lambda _: next(first, (401, b""))
    run_batch(source, output, url=endpoint.url, concurrency=1, expect=2)
    result = json.loads(output.read_text())
    write_lines(output, (result | {"id": f"{result['id'][:-10]}{n:010}"} for n in range(1, lines)))
    return peak_at_last_request(endpoint, source, output, 1)


@pytest.mark.soak
def test_memory_is_flat_in_the_number_of_lines(endpoint, tmp_path):
    short, long = (resumed_peak(endpoint, tmp_path, lines) for lines in (30_000, 1_000_000))
    print(f"Peaks: {short / MIB:.1f} MiB and {long / MIB:.1f} MiB")
    assert long < short + 4 * MIB


@pytest.mark.soak
def test_large_requests_and_responses_stay_within_the_reserve(endpoint, source, tmp_path):
    at_rest = peak_at_last_request(endpoint, source, tmp_path / "small", 3)
    # Nested lists are what takes the most memory to parse.
    write_lines(source, [{"prompt": "a", "extra": [[[]]] * 2000}] * 400)
    longest = len(source.read_bytes()) // 400
    together = threading.Barrier(200, timeout=PATIENCE)
    contents = [json.dumps({"a": [[[]]] * count}).encode() for count in (40_000, 400_000)]

    def respond(_):
        return 200, contents[together.wait() % 2]

    def respond_or_end(body):
        return respond(body) if len(endpoint.bodies) <= 200 else echo(body)

    output = tmp_path / "large"
    peak = peak_at_last_request(endpoint, source, output, 400, respond_or_end, concurrency=200)
    reserve = working_memory(200, longest)
    print(f"Grew by {(peak - at_rest) / MIB:.1f} MiB of {reserve / MIB:.1f} MiB")
    assert peak - at_rest < reserve
