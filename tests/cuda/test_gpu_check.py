"""`make gpu-check` at a tiny size, on a GPU that is faked beneath real servers."""

import json
import re
import subprocess
import sys

from tests.support.server import ROOT, clean_environment

TINY = """
import sys
from plimsoll_launcher.gpu_check.check import check_gpus
from plimsoll_launcher.gpu_check.scale import Scale
from tests.support.injected.fake_cuda import patch_launcher

patch_launcher()
flags = "--max-batch-size 4 --max-concurrent-requests 6 --max-client-batch-size 11"
flags += " --max-best-of 1 --payload-limit 20000 --cuda-graphs 1,4"
sys.exit(check_gpus(Scale(2, 32, 64, 2, 1, 300, 72, 8, tuple(flags.split()), 2**16, 32, 1200)))
"""


def check(**card):
    injection = {
        "PYTHONPATH": f"{ROOT / 'tests/support/injected'}:{ROOT}",
        "INJECTED_MODULE": "fake_cuda",
        "FAKE_CUDA": json.dumps(card),
    }
    command, environment = [sys.executable, "-c", TINY], clean_environment() | injection
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    verdicts = re.findall(r"^(passed|FAILED|skipped) +([^(,\n]*\w)", run.stdout, re.MULTILINE)
    return run, {stage: verdict for verdict, stage in verdicts}


def test_every_stage_passes_on_two_gpus():
    run, verdicts = check(count=2)
    assert run.returncode == 0, run.stdout + run.stderr
    assert set(verdicts.values()) == {"passed"}
    assert verdicts.keys() >= {
        "kernels against the reference",
        "swapping",
        "graphs against eager",
        "NCCL against one shard",
        "speed",
        "the worst traffic on a full card",
    }
    assert re.search(r"one stream: [\d.]+ tokens/s, \d+% of the bandwidth limit", run.stdout)
    assert "TFLOP/s in float16" in run.stdout  # as a T4 gets


def test_a_fault_fails_its_stage_and_the_whole():
    run, verdicts = check(has_stale_graphs=True)
    assert run.returncode == 1
    assert (verdicts["graphs against eager"], verdicts["NCCL"]) == ("FAILED", "skipped")
    assert verdicts["kernels against the reference"] == "passed"


def test_without_a_gpu_it_says_so_and_fails():
    command = [sys.executable, "-m", "plimsoll_launcher.gpu_check"]
    environment = clean_environment() | {"CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 1
    assert run.stdout.startswith("This check needs a GPU: no NVIDIA GPU is visible")
