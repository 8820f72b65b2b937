"""What a start shows of its progress, on a real terminal and in a real pipe."""

import json
import logging
import os
import re
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants

from plimsoll_launcher.hub.source import Source
from plimsoll_launcher.progress import display as progress
from plimsoll_launcher.progress import download as download_progress
from plimsoll_launcher.progress.display import ProgressDisplay, slowest
from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.control import Stage, StartProgress
from plimsoll_proto.sizes import MIB, format_size
from plimsoll_shard.devices.capture import GraphShape
from plimsoll_shard.devices.device import open_device
from plimsoll_shard.progress import Progress
from plimsoll_shard.shard import Shard
from plimsoll_shard.weights.stored import list_tensors
from tests.support.checkpoints import save_tiny_llama
from tests.support.hub import MODEL_ID, serve_hub
from tests.support.local_shard import shard_config
from tests.support.server import COMMAND, PATIENCE, Server, free_port, wait_until
from tests.support.terminal import Terminal

LOG_LINE = r"\d{4}-\d\d-\d\dT[\d:.]+Z (INFO|WARNING|ERROR) +[a-z \d]+: "
STATUS = r"so far|s left|\[[#-]+\]"


def weight_bytes(folder):
    return sum(
        stored.nbytes
        for path in folder.glob("*.safetensors")
        for stored in list_tensors(path).values()
    )


def online(hub):
    return {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": 0, "HF_HUB_DOWNLOAD_TIMEOUT": PATIENCE}


def test_a_leader_logs_each_stage_and_a_worker_shows_it_on_its_terminal(tiny_model, tmp_path):
    file_bytes = (tiny_model / "model.safetensors").stat().st_size
    with ExitStack() as stack:
        hub = stack.enter_context(serve_hub(main=tiny_model))
        terminal = stack.enter_context(Terminal(columns=100))
        group = {"GROUP_SECRET": "s" * 16, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}

        def node(index, **options):
            (home := tmp_path / str(index)).mkdir()
            own = {"HF_HOME": home, "HELD_START": home, "TERM": "xterm"}
            flags = {"num_nodes": 2, "node_index": index, "max_batch_total_tokens": 2048}
            server = Server(
                MODEL_ID, env=online(hub) | group | own, inject="held_start", **flags, **options
            )
            return stack.enter_context(closing(server))

        def logged(at_least=1, **fields):
            def found():
                assert leader.process.poll() is None, leader.log
                lines = leader.log.split("\n")[:-1]
                records = [json.loads(line) for line in lines if line.startswith("{")]
                matches = [each for each in records if fields.items() <= each.items()]
                return next((each for each in matches if each["done"] >= at_least), None)

            return wait_until(found, str(fields))

        hub.stalling.add("model.safetensors")  # half of it arrives at each node
        leader = node(0, json_output=True)
        worker = node(1, command=(*terminal.prefix, COMMAND, "serve"))
        for stage in "load", "warmup":  # only the worker's shard stops partway
            (tmp_path / "0" / stage).touch()
        status = rf"^Downloading \[#+-+\] \d+ KiB of {format_size(file_bytes)}, .+B/s"
        terminal.wait_for(status, worker.process)
        record = logged(at_least=file_bytes // 2, stage="download", total=file_bytes)
        assert record["done"] < 0.6 * file_bytes
        assert record["message"].startswith("Downloading")
        assert "bytes_per_second" in record
        hub.resumes.set()

        total = weight_bytes(tiny_model)
        terminal.wait_for(
            rf"^Loading the weights \[#+-+\] .+ of {format_size(total)}", worker.process
        )
        record = logged(stage="load", total=total, node=1)
        assert record["done"] < total
        assert record["message"].startswith("Loading the weights on node 1: ")
        (tmp_path / "1/load").touch()

        terminal.wait_for(r"^Warming up \[#+-+\] 2 of 11 steps", worker.process)
        logged(stage="warmup", done=2, total=11)
        (tmp_path / "1/warmup").touch()

        terminal.wait_for(r"Ready after .*\n$", worker.process, line=slice(None))
        leader.wait_for_log("Ready after")
        terminal.type(b"\x03")
        assert (worker.process.wait(PATIENCE), leader.process.wait(PATIENCE)) == (0, 0)
        log = leader.log

    *lines, last = terminal.lines
    assert last == ""
    assert lines.count("from C") == 2
    assert not [line for line in lines if re.search(STATUS, line)]
    assert [line for line in lines if re.match(LOG_LINE + "Loaded in", line)]
    assert "Stopping, because the leader has stopped" in lines[-1]
    assert not re.search(r"[\x1b\r]", log)
    assert '"stage"' not in log.partition("Stopping on")[2]


@pytest.mark.parametrize("ending", ["Ctrl-C", "failure"])
def test_a_start_that_ends_early_leaves_only_the_log_on_the_terminal(tiny_model, tmp_path, ending):
    with serve_hub(main=tiny_model) as hub, Terminal() as terminal:
        hub.stalling.add("model.safetensors")
        environment = online(hub) | {"HF_HOME": tmp_path, "TERM": "xterm"}
        command = *terminal.prefix, COMMAND, "serve"
        with closing(Server(MODEL_ID, env=environment, command=command)) as server:
            terminal.wait_for(r"^Downloading \[", server.process)
            if ending == "Ctrl-C":
                terminal.type(b"\x03")
            else:
                server.children("plimsoll_launcher.hub.fetch")[0].kill()
            assert server.process.wait(PATIENCE) == (ending == "failure")
    *lines, last = terminal.lines
    assert last == ""
    # If the status line was erased just before Ctrl-C, the terminal's echo of it stays.
    assert all(re.match(rf"(\^C)?{LOG_LINE}", line) for line in lines), lines
    assert not re.search(STATUS, "\n".join(lines))
    cause = "Stopping on SIGINT" if ending == "Ctrl-C" else "download process was killed by SIGKILL"
    assert cause in lines[-1]


# A launcher in small. It shows a stage, runs the statement that it is given, and fails.
LAUNCHER = """
import logging, os, sys, time
from plimsoll_launcher.progress import display as progress
from plimsoll_proto.control import Stage, StartProgress
from plimsoll_proto.logs import LogConfig, configure_logging

progress.FIRST_LINE_SECONDS, progress.LINE_INTERVAL_SECONDS = 0, 0.01
logs = LogConfig(as_json="JSON_OUTPUT" in os.environ)
configure_logging("launcher", logs)
with progress.show_progress(logs) as display:
    display.update(StartProgress(Stage.WARMUP, 1, 4))
    exec(sys.argv[1])
logging.error("The cause")
"""


@contextmanager
def launch(statement, prefix=(), environment=None, **options):
    command = [*prefix, sys.executable, "-c", LAUNCHER, statement]
    environment = os.environ | {"TERM": "xterm"} | (environment or {})
    with subprocess.Popen(command, env=environment, start_new_session=True, **options) as process:
        try:
            yield process
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()


@pytest.mark.parametrize("environment", [{"TERM": "dumb"}, {"JSON_OUTPUT": "1"}])
def test_a_dumb_terminal_and_json_get_log_lines(environment):
    with Terminal() as terminal, launch("input()", terminal.prefix, environment) as process:
        terminal.wait_for("launcher.*Warming up: 1 of 4 steps", process, line=slice(None))
        terminal.type(b"\n")
    assert not re.search(rb"\x1b|\r(?!\n)", terminal.output)
    assert "The cause" in terminal.lines[-2]


def test_long_and_unfinished_lines_stay_whole_on_a_narrow_terminal():
    statement = "input(); os.write(2, b'x' * 200_000); time.sleep(0.3); os.write(1, b'y\\nz')"
    with Terminal(columns=20) as terminal, launch(statement, terminal.prefix) as process:
        terminal.wait_for("^Warming up: 1 of $", process)
        terminal.type(b"\n")
    assert terminal.lines[-4:-2] == ["x" * 200_000 + "y", "z"]
    assert re.fullmatch(LOG_LINE + "The cause", terminal.lines[-2])


def test_a_job_that_is_sent_to_the_background_leaves_the_shells_line_alone():
    # A background job cannot read the terminal, so the test paces it through a pipe.
    reader, writer = os.pipe()
    statement = (
        "import subprocess; input()\n"
        "shell = subprocess.Popen(['cat'], stdin=subprocess.PIPE, process_group=0)\n"
        f"os.tcsetpgrp(0, shell.pid); os.write(2, b'\\nbackground\\n'); os.read({reader}, 1)\n"
        "os.write(0, b'$ typing'); os.write(2, b'\\na log line\\n'); shell.communicate()"
    )
    with Terminal() as terminal, launch(statement, terminal.prefix, pass_fds=[reader]) as process:
        terminal.wait_for("^Warming up", process)
        terminal.type(b"\n")
        terminal.wait_for("background\n", process, line=slice(None))
        os.close(writer)
    os.close(reader)
    assert terminal.lines[-5:-2] == ["background", "$ typing", "a log line"]


def test_a_full_log_pipe_holds_up_only_the_progress_lines():
    statement = (
        "os.set_blocking(2, False); os.write(2, b'.' * 2**20); os.set_blocking(2, True)\n"
        "for done in range(20): display.update(StartProgress(Stage.LOAD, done, 20)); "
        "time.sleep(0.01)\n"
        "display.finish(); print('supervised', flush=True)"
    )
    with launch(statement, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "supervised\n"
        assert process.stderr.read().endswith("The cause\n")


def test_a_quick_stage_logs_nothing_and_a_slow_one_a_line_every_ten_seconds(monkeypatch, caplog):
    clock, display = SimpleNamespace(now=0), ProgressDisplay()
    stages = [Stage.DOWNLOAD] * 4 + [Stage.LOAD] * 28 + [Stage.WARMUP] * 4

    def one_second_later(_):
        clock.now += 1
        if stages:
            display.update(StartProgress(stages.pop(0), clock.now * MIB, 100 * MIB))
        return not stages

    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(display._is_finished, "wait", one_second_later)
    with caplog.at_level(logging.INFO, progress.log.name):
        display.log_until_finished()
    assert caplog.messages == [
        f"Loading the weights: {second} MiB of 100 MiB, {second - 5} s so far"
        for second in (10, 20, 30)
    ]


def test_the_slowest_process_is_shown_with_its_node():
    download = StartProgress(Stage.DOWNLOAD, 900 * MIB, 1000 * MIB, 20 * MIB, node=2)
    behind, ahead = StartProgress(Stage.LOAD, 1, 10), StartProgress(Stage.LOAD, 5, 10)
    assert slowest([ahead, None, behind, StartProgress(Stage.WARMUP, 0, 7)]) == behind
    assert slowest([None]) is None
    display = ProgressDisplay()
    display.update(slowest([behind, download]))
    assert display.status_text(76) == (
        "Downloading on node 2 [#########-] 900 MiB of 1,000 MiB, 20 MiB/s, 5 s left"
    )


def test_another_servers_download_into_the_cache_is_counted(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(download_progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(download_progress, "_bytes_received", lambda _: {})
    (cache := tmp_path / "model").mkdir()
    (cache / "tokenizer.json").write_bytes(bytes(50))
    download = download_progress.DownloadProgress(os.getpid())
    download.count_from_now(cache)
    assert download.report().stage is Stage.PREPARE
    download.begin_download(1000)
    # A finished file, which huggingface_hub has moved to its shared store, and a partial one.
    (tmp_path / "shared").write_bytes(bytes(300))
    for name in "blob", "model.safetensors":
        (cache / name).symlink_to(tmp_path / "shared")
    (cache / "abc.incomplete").write_bytes(bytes(100))
    clock.now = 2
    download.has_advanced()
    assert download.report() == StartProgress(Stage.DOWNLOAD, 400, 1000, 200)


def test_the_total_is_of_the_weights_that_the_cache_lacks(tmp_path, monkeypatch):
    model = save_tiny_llama(tmp_path / "model", max_shard_size="200KB")
    files, totals = sorted(model.glob("*.safetensors")), []
    with serve_hub(main=model) as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        source = Source(MODEL_ID, None, tmp_path / "cache", "none", False)
        folder = source.locate_config()
        source.download_weights(folder, False, totals.append)
        source.download_weights(folder, False, totals.append)
        (folder / files[0].name).unlink()
        # As with a huggingface_hub that keeps no list of the files.
        monkeypatch.setattr(Source, "_cached_listing", lambda *_: None)
        source.download_weights(folder, False, totals.append)
    assert totals == [sum(file.stat().st_size for file in files), files[0].stat().st_size]


@pytest.mark.parametrize(("is_host", "draft_tokens"), [(True, 0), (False, 2)])
def test_loading_and_warmup_count_up_to_their_totals_across_a_retry(
    tiny_model, monkeypatch, is_host, draft_tokens
):
    seen, advance = {Stage.LOAD: [], Stage.WARMUP: []}, Progress.advance

    def record(self, *amount):
        advance(self, *amount)
        seen[self.start.stage].append((self.start.done, self.start.total))

    monkeypatch.setattr(Progress, "advance", record)
    config = shard_config(tiny_model, step_tokens=8, context=64)
    config = replace(config, demand=replace(config.demand, draft_tokens=draft_tokens))
    device = open_device(config)
    shard, pools = Shard(config, device), []
    assert seen[Stage.LOAD][0][0] < seen[Stage.LOAD][-1][0] == weight_bytes(tiny_model)
    assert {total for _, total in seen[Stage.LOAD]} == {weight_bytes(tiny_model)}

    def fail_on_the_first_full_pool(*arguments, run=shard.runner.run):
        if shard.runner.pool not in pools:
            pools.append(shard.runner.pool)
            if len(pools) == 2:
                raise torch.OutOfMemoryError("out of memory")
        return run(*arguments)

    monkeypatch.setattr(shard.runner, "run", fail_on_the_first_full_pool)
    monkeypatch.setattr(device.memory, "is_host", is_host)
    monkeypatch.setattr(
        device, "graph_shapes", [] if is_host else [GraphShape(1, 1), GraphShape(3, 3)]
    )
    assert shard.warm_up(pb.WarmupRequest()).HasField("capacity")
    done, totals = zip(*seen[Stage.WARMUP], strict=True)
    assert done == tuple(range(1, totals[-1] + 1))
    # The first pool was allocated, which is one step, and then had to be given up.
    assert sorted(set(totals)) == [totals[-1] - 1, totals[-1]]
