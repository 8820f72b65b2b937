"""`make gpu-check`: its rehearsal, and what it does about stages that fail, crash or hang."""

import json
import math
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from plimsoll_launcher.gpu_check import models
from plimsoll_launcher.gpu_check.environment import server_environment
from plimsoll_launcher.gpu_check.parts import PARTS
from plimsoll_launcher.gpu_check.report import Report
from plimsoll_launcher.gpu_check.scale import Scale
from plimsoll_launcher.gpu_check.stage import Outcome, Setup, SkippedError, Verdict
from plimsoll_launcher.gpu_check.weights import tensor_shapes
from tests.support.server import ROOT, clean_environment, is_alive, wait_until

CHECK = "-m", "plimsoll_launcher.gpu_check"
REHEARSAL = "-m", "tests.cuda.rehearsal"
QUICK = "kernels", "graphs", "memory", "speed", "timing"
TROUBLED = "-c", "from tests.cuda.troubled_parts import check; check()"


class Run:
    def __init__(self, folder, *arguments, **variables):
        self._folder = folder
        environment = {"PYTHONPATH": str(ROOT), "FAKE_CUDA": "{}", "TMPDIR": str(folder)}
        environment = clean_environment() | {"TRITON_INTERPRET": "0"} | environment | variables
        self.process = subprocess.Popen(
            [sys.executable, *arguments, "--report", folder / "report"],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def finish(self):
        self.output = self.process.communicate()[0]
        self.status = self.process.returncode
        return self

    def read(self, name):
        return (self._folder / "report" / name).read_text()

    @property
    def verdicts(self):
        line = r"^(passed|rehearsed|FAILED|skipped) +(.*) \(\d+ s\)$"
        found = re.findall(line, self.read("report.txt"), re.MULTILINE)
        return {stage: verdict for verdict, stage in found}


def is_running(pid):
    try:
        return is_alive(psutil.Process(int(pid)))
    except psutil.NoSuchProcess:
        return False


def test_the_rehearsal_reaches_its_stages_and_says_that_no_gpu_was_checked(tmp_path):
    # With any of these, the check could not use its servers.
    harmful = {"API_KEY": "a secret", "LOG_LEVEL": "error", "NUM_NODES": "2"}
    run = Run(tmp_path, *REHEARSAL, *QUICK, JSON_OUTPUT="true", **harmful)
    assert run.finish().status == 0, run.output
    assert run.verdicts == {stage: "rehearsed" for part in QUICK for stage in PARTS[part]}
    assert run.verdicts.keys() >= {
        "attention kernels",
        "wide and latent attention kernels",
        "recurrent kernels",
        "embedding and MLP kernels",
        "sampling kernels",
        "quantized kernels",
        "expert kernels",
        "LoRA kernels",
        "swapping",
        "graphs against eager",
        "speed",
        "the worst traffic on a full card",
    }
    assert re.search(r"one stream: [\d.]+ tokens/s", run.output)
    assert re.search(r"one stream reaches \d+% of the bandwidth limit", run.output)
    assert "TFLOP/s in float16" in run.output  # as a T4 gets
    assert re.search(r"w8a8, 8 rows: [\d,.]+ µs, which is [\d.]+ times the speed of ", run.output)
    assert "does not run here" not in run.output

    report, log = run.read("report.txt"), run.read("log.txt")
    for text in run.output, report:
        assert "REHEARSAL: NO GPU IS CHECKED" in text.partition("Part:")[0]
        assert text.endswith("REHEARSAL: NO GPU WAS CHECKED.\n")
        assert not re.search(r"^passed|Passed", text, re.MULTILINE)
    assert log.count('"message": "Ready after') == 4  # JSON_OUTPUT reached every server
    assert "a secret" not in report + log


@pytest.mark.soak
@pytest.mark.parametrize("part", [name for name in PARTS if name not in QUICK])
def test_the_rehearsal_reaches_the_other_stages(tmp_path, part):
    run = Run(tmp_path, *REHEARSAL, part, FAKE_CUDA='{"count": 2}').finish()
    print(run.output)
    assert run.verdicts == dict.fromkeys(PARTS[part], "rehearsed")


@pytest.mark.soak
def test_a_fault_fails_the_comparisons_with_plain_torch(tmp_path):
    card = json.dumps({"has_stale_graphs": True})
    run = Run(tmp_path, *REHEARSAL, "states", FAKE_CUDA=card).finish()
    assert run.verdicts == dict.fromkeys(PARTS["states"], "FAILED")
    assert len(re.findall(r"^ +AssertionError: request \d is off by", run.output, re.M)) == 2


@pytest.mark.parametrize(("model", "gibibytes"), [(models.llama, 15), (models.qwen3_moe, 29)])
def test_the_whole_models_have_their_published_sizes(model, gibibytes):
    scale = Scale()
    whole = model(scale, scale.layers if model is models.llama else scale.expert_layers)
    elements = sum(map(math.prod, tensor_shapes(whole).values()))
    assert elements * (1 if whole.format else 2) / 2**30 == pytest.approx(gibibytes, abs=1)


def test_a_fault_fails_its_stage_and_the_whole(tmp_path):
    card = json.dumps({"has_stale_graphs": True})
    run = Run(tmp_path, *REHEARSAL, "graphs", "nccl", "kernels", FAKE_CUDA=card).finish()
    assert run.status == 1
    assert run.verdicts == dict.fromkeys(PARTS["kernels"], "rehearsed") | {
        **dict.fromkeys(PARTS["graphs"], "FAILED"),
    } | dict.fromkeys(PARTS["nccl"], "skipped")
    assert "logprobs are off by" in run.output
    assert (
        "Rehearsed: kernels. FAILED: graphs. Skipped: nccl. Not run: memory, speed," in run.output
    )


def test_graphs_that_warmup_dropped_do_not_pass(tmp_path):
    run = Run(tmp_path, *REHEARSAL, "graphs", FAKE_CUDA=json.dumps({"graph_bytes": 2**30})).finish()
    assert run.verdicts["graphs against eager"] == "FAILED"
    assert "warmup dropped a graph" in run.output


def test_it_goes_on_after_a_failure_a_crash_and_a_hang(tmp_path):
    parts = "failing", "crashing", "hanging", "sound"
    run = Run(tmp_path, *TROUBLED, *parts, NCCL_DEBUG="INFO", DTYPE="float32").finish()
    assert run.status == 1
    assert run.verdicts == {
        "fails": "FAILED",
        "follows a failure": "passed",
        "crashes": "FAILED",
        "follows a crash": "passed",
        "hangs": "FAILED",
        "follows a hang": "FAILED",
        "succeeds": "passed",
    }
    for line in (
        "RuntimeError: an illegal memory access",
        "| the last words of a kernel",
        "Its process was killed by SIGKILL",
        "The part timed out after 450 s.",
        "in hang_beside_a_daemon",
        "It did not run: the part had no time left.",
        "float32, NCCL_DEBUG=INFO",
        "Passed: sound. FAILED: failing, crashing, hanging. Not run: waiting.",
    ):
        assert line in run.read("report.txt")
    assert not is_running(re.search(r"out of time, beside (\d+)", run.output)[1])
    assert list(tmp_path.iterdir()) == [tmp_path / "report"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_run_leaves_what_it_found_and_no_process(tmp_path, number):
    run = Run(tmp_path, *TROUBLED, "sound", "waiting")
    pids = re.findall(r"\d+", next(line for line in run.process.stdout if "waiting in" in line))
    assert list(map(is_running, pids)) == [True, True]
    run.process.send_signal(number)
    assert run.finish().status != 0
    wait_until(lambda: not any(map(is_running, pids)), "the check's processes to die")
    assert run.verdicts == {"succeeds": "passed"}
    assert "started    waits" in run.read("report.txt")
    if number == signal.SIGTERM:
        assert "Passed: sound. Interrupted: waiting." in run.read("report.txt")
        assert list(tmp_path.iterdir()) == [tmp_path / "report"]


@pytest.mark.parametrize(
    ("arguments", "variables", "status", "complaint"),
    [
        (
            CHECK,
            {"CUDA_VISIBLE_DEVICES": ""},
            1,
            "^This check needs a GPU: no NVIDIA GPU is visible",
        ),
        (CHECK, {"TRITON_INTERPRET": "1"}, 1, "^TRITON_INTERPRET is set"),
        ((*CHECK, "sped"), {}, 2, "no part 'sped'. The parts are kernels, graphs, memory, speed"),
        (TROUBLED, {"DTYPE": "int3"}, 1, "^DTYPE is 'int3'"),
    ],
)
def test_a_check_that_cannot_start_says_why_and_fails(
    tmp_path, arguments, variables, status, complaint
):
    run = Run(tmp_path, *arguments, **variables).finish()
    assert run.status == status
    assert re.search(complaint, run.output)


@pytest.mark.parametrize(
    ("verdict", "is_success"), [(Verdict.PASSED, True), (Verdict.SKIPPED, False)]
)
def test_a_run_succeeds_only_if_it_checked_something(tmp_path, verdict, is_success):
    report = Report(tmp_path, ["nccl"], is_rehearsal=False)
    report.begin_part("nccl")
    report.begin_stage("two shards")
    report.end_stage(Outcome(verdict))
    assert report.conclude() == is_success


def test_a_later_run_adds_to_the_report(tmp_path):
    for finding in "first", "second":
        Report(tmp_path, [], is_rehearsal=False).write(finding)
    assert re.search("first\n==== GPU check, .*\nsecond", Path(tmp_path, "report.txt").read_text())


@pytest.mark.parametrize("variables", [{"CUDA_GRAPHS": "0"}, {"PLIMSOLL_KERNELS": "reference"}])
def test_graphs_that_are_turned_off_do_not_pass(tmp_path, variables):
    setup = Setup(Scale(), server_environment(variables).settings, "float16", 1, tmp_path, tmp_path)
    with pytest.raises(SkippedError, match="turn graphs off"):
        list(PARTS["graphs"]["graphs against eager"](setup))


def test_only_settings_that_the_check_must_control_are_withheld():
    kept = {
        "NCCL_DEBUG": "INFO",
        "CUDA_GRAPHS": "0",
        "LOG_LEVEL": "debug",
        "OTLP_ENDPOINT": "http://me:secret@localhost:4317",
        # Read only beside MODEL_NAME.
        "TENSOR_PARALLEL_SIZE": "8",
    }
    withheld = {"MODEL_NAME": "other", "NUM_GPUS": "8", "HF_TOKEN": "secret", "PORT": "80"}
    environment = server_environment(kept | withheld)
    assert environment.variables == kept
    assert (environment.settings.cuda_graphs, environment.settings.num_shard) == ((), 1)
    assert environment.notes == [
        "Settings from the environment: CUDA_GRAPHS='0', OTLP_ENDPOINT, LOG_LEVEL",
        "Not passed to the servers: MODEL_NAME, NUM_GPUS, HF_TOKEN, PORT",
    ]
