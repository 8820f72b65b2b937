"""How long a step of SmolLM2-360M-Instruct takes with each way of holding its weights on a CPU.

An argument chooses the instruction set.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator

import torch

from benchmarks.report import Figure, report
from plimsoll_launcher.gpu_check.batches import batch_of
from plimsoll_shard.distributed.group import Group
from plimsoll_shard.kernels.cpu import _kernels
from plimsoll_shard.kernels.cpu.huge_pages import map_pages
from plimsoll_shard.kernels.cpu.tuned import CpuKernels
from plimsoll_shard.memory.pool import Pool
from plimsoll_shard.models.loading import load_model
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.model import ModelOptions
from plimsoll_shard.spec.workspace import logit_rows
from tests.support.real_text import download_360m

ROWS, ROUNDS = (1, 2, 4, 6, 8, 16, 32, 128, 512), 5


def load(instruction_set: str, quantize: str | None, compresses: bool) -> Callable[[int], float]:
    """Return a function that times a step of so many tokens."""
    folder, tokens = download_360m(), max(ROWS)
    spec = read_spec(folder, ModelOptions(quantize=quantize))
    kernels = CpuKernels(torch.bfloat16, instruction_set, tokens)
    kernels.packer.compresses &= compresses
    model = load_model(folder, spec, kernels, Group(kernels.device))
    (layout,) = spec.page_layouts(1, "bfloat16")
    pages = layout.table_bytes(1, tokens) // 4
    pool = Pool(layout, map_pages(pages * layout.page_bytes), 1, tokens)
    pool.entries.copy_(torch.arange(pages))
    logits = torch.zeros(logit_rows(on_gpu=False), spec.vocab_size)

    def time_step(rows: int) -> float:
        batch = batch_of([(0, 0, rows)], kernels.device)
        batch = batch._replace(token_ids=torch.arange(1000, 1000 + rows).int(), caches=pool.caches)
        sampled, began = min(rows, logit_rows(on_gpu=False)), time.perf_counter()
        model.logits(model(batch)[:sampled], logits[:sampled])
        return time.perf_counter() - began

    return time_step


def figures(instruction_set: str) -> Iterator[Figure]:
    steps = {
        "16 bits": load(instruction_set, None, compresses=False),
        "12 bits": load(instruction_set, None, compresses=True),
        "int8": load(instruction_set, "int8", compresses=True),
        "int4": load(instruction_set, "int4", compresses=True),
    }
    for rows in ROWS:
        rounds = [[step(rows) for step in steps.values()] for _ in range(ROUNDS)]
        plain, compressed, int8, int4 = map(min, zip(*rounds, strict=True))
        yield Figure(f"{rows} tokens in 12 bits, ms", 1e3 * compressed, "{:.1f}")
        yield Figure("  speed over 16 bits", plain / compressed, "{:.2f}")
        yield Figure("  int8's speed over that", compressed / int8, "{:.2f}", at_least=1)
        yield Figure("  int4's", compressed / int4, "{:.2f}", at_least=1)


@torch.inference_mode()
def main() -> None:
    torch.set_num_threads(1)
    _kernels.set_thread_count(len(os.sched_getaffinity(0)))
    instruction_set = (sys.argv[1:] or _kernels.instruction_sets())[0]
    report(f"A step's time, with the {instruction_set} kernels", figures(instruction_set))


if __name__ == "__main__":
    main()
