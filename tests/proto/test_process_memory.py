"""Memory is measured and limited alike with Linux's /proc and with gVisor's."""

import json
import subprocess
import sys

import pytest

from plimsoll_proto.process_memory import ProcessMemory, process_memory
from plimsoll_proto.sizes import MIB
from tests.support.server import ROOT, Server, wait_until

both_kernels = pytest.mark.parametrize("kernel", ["linux", "gvisor"])
PREAMBLE = """
import json, mmap
from plimsoll_proto.process_memory import *

def hold(mib):
    pages = mmap.mmap(-1, mib << 20, flags=mmap.MAP_PRIVATE)
    for offset in range(0, len(pages), mmap.PAGESIZE):
        pages[offset] = 1
    return pages
"""


def run(kernel, script):
    """Return the `result` that the script sets, in a process of its own."""
    sandbox = "import tests.support.injected.fake_gvisor" if kernel == "gvisor" else ""
    source = "\n".join([sandbox, PREAMBLE, script, "print(json.dumps(result))"])
    # The shell's own child does not inherit pytest's peak, as the shell does.
    command = ["sh", "-c", '"$0" -c "$1"; exit', sys.executable, source]
    return json.loads(subprocess.check_output(command, cwd=ROOT))


def about(*mebibytes):
    return pytest.approx([size * MIB for size in mebibytes], abs=2 * MIB)


@both_kernels
def test_a_process_own_memory_is_told_from_the_files_that_it_maps(kernel, tmp_path):
    (tmp_path / "library").write_bytes(bytes(10 * MIB))
    script = f"""
before = process_memory()
own = hold(30)
with open({str(tmp_path / "library")!r}, "rb") as file:
    library = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
library.find(b"x")
now = process_memory()
result = [now.anonymous - before.anonymous, now.file_backed - before.file_backed]
"""
    assert run(kernel, script) == about(30, 10)


@both_kernels
def test_the_peak_falls_when_work_is_repeated_beside_a_smaller_pool(kernel):
    script = """
meter, at_rest, result = PeakMeter(), process_memory().resident, []
for pool_size in 10, 60, 30:
    with hold(pool_size):
        meter.start_run()
        hold(20).close()
        result.append(meter.peak() - at_rest)
"""
    assert run(kernel, script) == about(30, 80, 50)


@both_kernels
def test_growth_beyond_the_limit_is_refused(kernel):
    script = """
limit_growth(32 << 20)
result = []
try:
    held = []
    while len(held) < 64:
        held.append(bytearray(1 << 20))
except MemoryError:
    result.append(len(held) << 20)
"""
    assert run(kernel, script) == about(31)


def test_a_zombie_holds_nothing():
    with subprocess.Popen(["true"]) as child:
        wait_until(lambda: process_memory(child.pid) == ProcessMemory(0, 0, 0, 0, 0))


def test_a_server_counts_all_of_its_memory_with_gvisors_proc(tiny_model):
    with Server(tiny_model, inject="fake_gvisor", max_batch_total_tokens=2048) as server:
        response = server.post("/v1/completions", prompt="x", guided_regex="[0-9]{3}")
        assert response["choices"][0]["text"].isdigit()
        limit, headroom = (
            server.metric(f"plimsoll_memory_{name}_bytes") for name in ("limit", "headroom")
        )
        # This process reads the real /proc.
        launcher, frontend, router, grammars, shard = (
            process_memory(process.pid)
            for process in (
                server.process,
                *server.children("plimsoll_router.frontend"),
                *server.children("plimsoll_router.engine"),
                server.children("plimsoll_router.grammar.worker")[0],
                *server.children("plimsoll_shard"),
            )
        )
        others = launcher.anonymous + router.anonymous + grammars.anonymous
        beside_the_shard = frontend.resident + others
        assert server.info["memory"]["router"] == pytest.approx(beside_the_shard, rel=0.1)
        assert limit - headroom == pytest.approx(beside_the_shard + shard.resident, rel=0.03)
