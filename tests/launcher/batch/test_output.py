"""The output is the only state: it is resumed exactly, and nothing in it is ever overwritten."""

import json
import os
import resource
import threading
from contextlib import contextmanager

import pytest

from plimsoll_launcher.batch import BatchError
from plimsoll_launcher.batch.input_file import open_input
from plimsoll_launcher.batch.options import Options
from plimsoll_launcher.batch.output_file import OutputFile, lock_output
from plimsoll_launcher.batch.private_server import model_identity
from plimsoll_launcher.batch.responses import LARGEST_PARSED
from plimsoll_launcher.batch.result_ids import Origin
from plimsoll_launcher.settings import Settings
from tests.support.batches import ForkedBatch, echo, results_of, run_batch
from tests.support.server import PATIENCE, wait_until

ORIGIN = Origin("0" * 16, "1" * 8, "2" * 8)


def result(number, **body):
    response = {"status_code": 200, "request_id": "", "body": body}
    fields = {"id": ORIGIN.result_id(number), "custom_id": "é", "response": response, "error": None}
    return json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode() + b"\n"


@pytest.fixture
def resume(source, output):
    def resume(content):
        output.write_bytes(content)
        with open_input(source) as opened, lock_output(output, opened) as file:
            return [each.line_number for each in OutputFile(output, file, ORIGIN).resume()]

    return resume


def test_an_output_of_the_first_format_is_resumed(endpoint, source, output):
    """Users have such files. These ids must never change, whatever later releases write."""
    prefix = "batch_req_v1_b417f45aab5f1b5d_e84d694d_a4fcd10c_"
    stored = (
        f'{{"id":"{prefix}0000000003","custom_id":"line-3","response":{{"status_code":200,'
        '"request_id":"r","body":{}},"error":null}\n'
        f'{{"id":"{prefix}0000000001","custom_id":"line-1","response":null,'
        '"error":{"code":"request_too_large","message":"m","line":1}}\n'
    )
    output.write_text(stored)
    flags = {
        "max_tokens": 8,
        "temperature": 0,
        "top_p": 0.5,
        "seed": 1,
        "system": "Sé",
        "raw": True,
    }
    log = run_batch(source, output, url=endpoint.url, extra_body='{"n": 2}', expect=1, **flags)
    assert endpoint.prompts == ["b"]
    assert output.read_text() == stored + (
        f'{{"id":"{prefix}0000000002","custom_id":"line-2","response":{{"status_code":200,'
        '"request_id":"","body":{"echo": "b"}},"error":null}\n'
    )
    assert "3 of 3 results: 2 succeeded, 1 failed." in log


def test_the_digests_of_no_options_and_of_a_started_model_stay_the_same():
    model = model_identity(Settings(model_id="org/name", revision="v2", quantize="int8"))
    origin = Origin.of("f" * 64, Options().identity(), model)
    assert (origin.options, origin.model) == ("44136fa3", "9b62f631")
    assert model_identity(Settings(model_id="org/name")) == {"model": "org/name"}


@pytest.mark.parametrize("before", [b"", result(1)])
def test_a_kill_at_any_byte_of_a_line_loses_only_that_line(resume, output, before):
    line, kept = result(2, text="潮}"), [1] if before else []
    for size in range(len(line) - 1):
        assert resume(before + line[:size]) == kept
        assert output.read_bytes() == before
    assert resume(before + line[:-1]) == [*kept, 2]
    assert output.read_bytes() == before + line


def test_lines_too_long_to_parse_and_the_zeros_of_a_power_cut(resume, output):
    long = result(2, text="x" * 2 * LARGEST_PARSED)
    for tail in long[:-9], bytes(4096), result(3)[:20] + bytes(99):
        assert resume(result(1) + long + tail) == [1, 2]
        assert output.read_bytes() == result(1) + long


def test_an_output_that_was_saved_by_another_program_is_resumed(resume):
    lines = [json.dumps(json.loads(result(number)), sort_keys=True) for number in (2, 1)]
    assert resume(("\ufeff" + "\r\n\r\n".join(lines)).encode()) == [2, 1]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"my notes", "line 1 is not a result"),
        (b"\0\0", "line 1 is not a result"),
        (b'{"id": "batch_req_6f1", "custom_id": "a"}\n', "line 1 is not a result"),
        (result(1).replace(b"v1", b"v2"), "later release"),
        (result(1).replace(b"_00", b"_ff", 1)[:-9], "line 1 is not a result"),
        (result(1) + result(2)[:40] + b"\n" + result(3)[:40], "line 2 is not .* delete it"),
    ],
)
def test_anything_else_is_refused_and_left_alone(resume, output, content, words):
    with pytest.raises(BatchError, match=words):
        resume(content)
    assert output.read_bytes() == content


def test_only_the_same_command_resumes(endpoint, source, output):
    run_batch(source, output, url=endpoint.url)
    results = output.read_bytes()
    log = run_batch(source, output, url=endpoint.url, concurrency=1, priority=3)
    assert "Kept from earlier runs: 3." in log
    assert "other values" in run_batch(source, output, url=endpoint.url, temperature=0, expect=2)
    assert "another model" in run_batch(source, output, "--model=b", url=endpoint.url, expect=2)
    assert "No line of" in run_batch(output, source, url=endpoint.url, expect=2)
    source.write_text(source.read_text().replace("c", "d"))
    assert "before it was edited" in run_batch(source, output, url=endpoint.url, expect=2)
    assert (output.read_bytes(), len(endpoint.bodies)) == (results, 3)


def test_a_deleted_result_is_run_again(endpoint, source, output):
    run_batch(source, output, url=endpoint.url)
    first, _, last = sorted(output.read_text().splitlines(True))
    output.write_text(last + first)
    run_batch(source, output, url=endpoint.url)
    assert (endpoint.prompts[3:], len(results_of(output))) == (["b"], 3)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_the_input_is_not_an_output_under_any_name(source, output, link):
    link(source, output)
    with open_input(source) as opened, pytest.raises(BatchError, match="the same file"):
        lock_output(output, opened).__enter__()


@contextmanager
def held_at_b(endpoint, source, output):
    """A run with one result, whose second response comes at the end of the block."""
    released = threading.Event()
    endpoint.respond = lambda body: (
        (endpoint.prompts[-1] == "a" or released.wait(PATIENCE)) and echo(body)
    )
    with ForkedBatch(source, output, url=endpoint.url, concurrency=1) as batch:
        wait_until(lambda: len(endpoint.bodies) == 2)
        yield batch
        released.set()
        batch.status()


def test_a_second_run_on_one_output_is_refused(endpoint, source, output):
    with held_at_b(endpoint, source, output) as first:
        assert "Another `plimsoll batch`" in run_batch(source, output, url=endpoint.url, expect=2)
    assert (first.status(), len(results_of(output))) == (0, 3)


def test_an_edit_of_the_input_stops_the_run(endpoint, source, output):
    with held_at_b(endpoint, source, output) as batch:
        source.write_text('"x"\n"y"\n"z"\n\n')
    assert (batch.status(), endpoint.prompts) == (2, ["a", "b"])
    assert "was changed during the run" in batch.log


def test_results_are_not_written_to_a_deleted_file(endpoint, source, output):
    with held_at_b(endpoint, source, output) as batch:
        output.unlink()
    assert batch.status() == 3
    assert "was deleted or replaced" in batch.log


def test_a_write_that_fails_halfway_leaves_whole_lines(endpoint, source, output):
    source.write_text(f'"a"\n"{"b" * 9000}"\n')
    with held_at_b(endpoint, source, output) as batch:
        batch.process.rlimit(resource.RLIMIT_FSIZE, (4000, 4000))
    assert batch.status() == 3
    assert f"Cannot write {output}: File too large." in batch.log
    assert list(results_of(output)) == ["line-1"]
    run_batch(source, output, url=endpoint.url)
    assert len(results_of(output)) == 2
