"""The order of the checks, and their report. One that fails does not stop the others."""

import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from typing import TypeVar

from plimsoll_launcher import placement
from plimsoll_launcher.gpu_check import card, traffic
from plimsoll_launcher.gpu_check.checkpoint import describe_model, write_weights
from plimsoll_launcher.gpu_check.scale import Scale
from plimsoll_launcher.gpu_check.server import serving
from plimsoll_launcher.settings import Settings
from plimsoll_proto.errors import StartError, describe
from plimsoll_proto.sizes import format_size
from plimsoll_shard.models.architecture import read_architecture

T = TypeVar("T")

_WEIGHT_BYTES = 2
# A card too small for the whole model gets as many layers as leave it the rest for a pool.
_SHARE_FOR_WEIGHTS = 0.7
_BANDWIDTH_AIM = 0.8


def check_gpus(scale: Scale) -> int:
    """Return the exit status."""
    try:
        where = placement.place(Settings(device="cuda"), {})
    except StartError as error:
        print(f"This check needs a GPU: {str(error).removeprefix('--device is cuda, but ')}")
        return 1
    gpu = where.gpus[0]
    vocabulary, layer = 2 * scale.vocabulary_parameters, scale.layer_parameters
    room = int(_SHARE_FOR_WEIGHTS * gpu.memory / _WEIGHT_BYTES - vocabulary) // layer
    scale = replace(scale, layers=max(2, min(scale.layers, room)))
    size = _WEIGHT_BYTES * (vocabulary + scale.layers * layer)
    print(
        f"{len(where.gpus)} x {gpu.name}, torch {version('torch')}, Triton {version('triton')}. "
        f"Random weights: {scale.layers} layers, {format_size(size)}."
    )
    with tempfile.TemporaryDirectory(prefix="plimsoll-") as folder:
        if shutil.disk_usage(folder).free < 1.05 * size:
            print(f"{folder} has no room for them. Set TMPDIR to a folder that has.")
            return 1
        return _Check(Path(folder), scale, where).run()


class _Check:
    def __init__(self, folder: Path, scale: Scale, where: placement.Placement) -> None:
        self._began, self._failures = time.monotonic(), 0
        self._scale, self._gpu_count = scale, len(where.gpus)
        write_weights(folder, scale)
        self._whole = describe_model(folder / "whole", folder, scale)
        # Rounding grows with depth, and in many random layers would hide a mistake.
        self._shallow = describe_model(folder / "shallow", folder, replace(scale, layers=2))
        self._dtype = where.choose_dtype(read_architecture(self._whole))

    def run(self) -> int:
        with self._stage("kernels against the reference"):
            self._on_the_card(card.check_kernels)
        with self._stage("swapping"):
            self._on_the_card(card.check_swapping)
        self._check_graphs_and_nccl()
        with self._stage("the whole model"):
            limits = self._on_the_card(card.measure_limits)
            with serving(self._whole, self._flags(1)) as url:
                with self._stage("speed") as notes:
                    notes += self._describe(traffic.measure_speeds(url, self._scale), limits)
                with self._stage("the worst traffic on a full card") as notes:
                    notes.append(traffic.check_memory(url, self._scale))
        print(f"{self._failures} failed." if self._failures else "All passed.")
        return 1 if self._failures else 0

    def _check_graphs_and_nccl(self) -> None:
        sharded = []
        if self._gpu_count > 1:
            with self._stage("two shards"), serving(self._shallow, self._flags(2)) as url:
                sharded = traffic.decode(url, self._scale)
        else:
            print("skipped  NCCL, which needs two GPUs")
        with self._stage("one shard"), serving(self._shallow, self._flags(1)) as url:
            with self._stage("graphs against eager") as notes:
                notes.append(traffic.compare_with_eager(url, traffic.decode(url, self._scale)))
            if sharded:
                with self._stage("NCCL against one shard") as notes:
                    notes.append(traffic.compare_with_eager(url, sharded))

    def _describe(self, speeds: traffic.Speeds, limits: card.Limits) -> list[str]:
        layers = self._scale.layers * self._scale.layer_parameters
        # A token reads every layer and the output matrix. A prompt's tokens skip the latter.
        read = _WEIGHT_BYTES * (layers + self._scale.vocabulary_parameters)
        decode, prefill = (
            limits.bytes_per_second / read,
            limits.operations_per_second / (2 * layers),
        )
        return [
            f"the card reads {limits.bytes_per_second / 1e9:,.0f} GB/s, and does "
            f"{limits.operations_per_second / 1e12:,.1f} TFLOP/s in {self._dtype}",
            f"one stream: {speeds.one_stream:,.1f} tokens/s, {speeds.one_stream / decode:.0%} of "
            f"the bandwidth limit of {decode:,.1f} (the aim is {_BANDWIDTH_AIM:.0%})",
            f"one stream with top-p: {speeds.one_sampled_stream:,.1f} tokens/s",
            f"many streams: {speeds.many_streams:,.0f} tokens/s",
            f"prompts: {speeds.prompts:,.0f} tokens/s, {speeds.prompts / prefill:.0%} of the "
            f"arithmetic limit of {prefill:,.0f}",
        ]

    def _flags(self, shards: int) -> list[str]:
        step = "--max-batch-prefill-tokens", str(self._scale.step_tokens)
        return ["--num-shard", str(shards), *step, *self._scale.server_flags]

    def _on_the_card(self, work: Callable[[Path, str, Scale], T]) -> T:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            return process.submit(work, self._whole, self._dtype, self._scale).result()

    @contextmanager
    def _stage(self, name: str) -> Iterator[list[str]]:
        notes: list[str] = []
        verdict = "passed"
        try:
            yield notes
        except Exception as error:
            verdict, self._failures = "FAILED", self._failures + 1
            notes += describe(error).splitlines()
        lines = [f"{verdict:9}{name} (at {time.monotonic() - self._began:.0f} s)", *notes]
        print("\n           ".join(lines), flush=True)
