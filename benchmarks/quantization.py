"""What each quantized format costs in accuracy, and gains in speed, on SmolLM2-360M-Instruct.

The weights are rounded to nearest, with no calibration. Arguments choose some of the formats.
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.report import Figure, report
from plimsoll_shard.spec.model import ModelOptions
from tests.support.formats import GROUPED, save_format
from tests.support.real_text import distributions, divergence, download_360m, reference_texts
from tests.support.server import Server

ROUNDS, OUTPUT_TOKENS, CONTEXT = 5, 64, 512
CHECKPOINTS = [
    *("fp8 by tensor", "fp8 by channel", "fp8 by block", "int8 by channel", "int8 packed"),
    *("int4 packed", "nvfp4", "mxfp4", *GROUPED),
]
FLAGS = {
    "--quantize int8": ({"quantize": "int8"}, ModelOptions(quantize="int8")),
    "--quantize int4": ({"quantize": "int4"}, ModelOptions(quantize="int4")),
    "--quantize fp8": ({"quantize": "fp8"}, ModelOptions(quantize="fp8")),
    "--kv-cache-dtype fp8": (
        {"kv_cache_dtype": "fp8"},
        ModelOptions(kv_cache_dtype="float8_e4m3fn"),
    ),
    "--kv-cache-dtype fp8_e5m2": (
        {"kv_cache_dtype": "fp8_e5m2"},
        ModelOptions(kv_cache_dtype="float8_e5m2"),
    ),
}
LIMITS = {
    "max_total_tokens": CONTEXT,
    "max_batch_total_tokens": 2048,
    "max_batch_prefill_tokens": 128,
}


def seconds_for_one_stream(server: Server, prompt: list[int]) -> float:
    began = time.perf_counter()
    server.post(
        "/v1/completions", prompt=prompt, max_tokens=OUTPUT_TOKENS, ignore_eos=True, temperature=0
    )
    return time.perf_counter() - began


def figures(names: list[str], source: Path, plain: Server) -> Iterator[Figure]:
    texts = reference_texts(source)
    exact, prompt = distributions(source, texts), texts[0][:32]
    for name in names:
        flags, options = FLAGS.get(name, ({}, ModelOptions()))
        with tempfile.TemporaryDirectory() as temporary:
            folder = source if name in FLAGS else save_format(source, Path(temporary, "m"), name)
            kl = divergence(exact, distributions(folder, texts, options))
            with Server(folder, no_prefix_caching=True, **LIMITS, **flags) as server:
                ratios = [
                    seconds_for_one_stream(plain, prompt) / seconds_for_one_stream(server, prompt)
                    for _ in range(ROUNDS)
                ]
        least = None if options.kv_cache_dtype else 1
        yield Figure(f"{name}: one stream, median", median(ratios), "{:.2f}", at_least=least)
        yield Figure("  worst round", min(ratios), "{:.2f}")
        yield Figure("  KL divergence, nats a token", kl, "{:.4f}")


def main() -> None:
    source = download_360m()
    with Server(source, no_prefix_caching=True, **LIMITS) as plain:
        names = sys.argv[1:] or [*CHECKPOINTS, *FLAGS]
        report("Quantization, against bfloat16", figures(names, source, plain))


if __name__ == "__main__":
    main()
