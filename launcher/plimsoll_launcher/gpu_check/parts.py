"""The parts of the check, the most telling first, and the stages that start servers."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module

from plimsoll_launcher.gpu_check import models, reference, traffic
from plimsoll_launcher.gpu_check.checkpoint import checkpoint
from plimsoll_launcher.gpu_check.models import Model
from plimsoll_launcher.gpu_check.scale import Scale
from plimsoll_launcher.gpu_check.server import serving
from plimsoll_launcher.gpu_check.stage import Part, Setup, SkippedError, Stage
from plimsoll_shard.spec.workspace import DTYPE_BYTES

_BANDWIDTH_AIM = 0.8
_DROPPED_GRAPH = re.compile(rb"The graphs? for [\w ]+ not fit")


def _on_the_card(function: str, setup: Setup, module: str = "card") -> Iterable[str] | None:
    """Imported only now, so that the check's first process does not load torch."""
    stage: Stage = getattr(import_module(f"plimsoll_launcher.gpu_check.{module}"), function)
    return stage(setup)


def _check_graphs(setup: Setup) -> Iterator[str]:
    if setup.settings.cuda_graphs == () or setup.settings.kernels == "reference":
        raise SkippedError("CUDA_GRAPHS=0 and PLIMSOLL_KERNELS=reference turn graphs off.")
    log_start = setup.log.stat().st_size
    with serving(setup, models.llama(setup.scale)) as url:
        # A batch whose graph was dropped runs eagerly, and would be compared with itself.
        has_dropped = _DROPPED_GRAPH.search(setup.log.read_bytes(), log_start)
        assert not has_dropped, "warmup dropped a graph for lack of memory"
        decoded = traffic.decode(url, setup.scale)
        prefilled = traffic.score_as_prompts(url, decoded)
    with serving(setup, models.llama(setup.scale), "--cuda-graphs", "0") as url:
        yield f"decodes: {traffic.compare_with_prompts(url, decoded)}"
        yield f"prompts: {traffic.compare_with_prompts(url, prefilled)}"


def _check_memory(setup: Setup) -> Iterator[str]:
    with serving(setup, models.llama(setup.scale, setup.scale.layers)) as url:
        yield traffic.check_memory(url, setup.scale)


def _measure_speed(setup: Setup) -> Iterator[str]:
    from plimsoll_launcher.gpu_check.card import measure_limits
    from plimsoll_launcher.gpu_check.speed import measure_speeds

    scale, settings = setup.scale, setup.settings
    with serving(setup, models.llama(scale, scale.layers)) as url:
        speeds = measure_speeds(url, scale)
        yield from speeds.lines()
    # Only after the server has stopped, since each of the two needs the card's memory.
    limits = measure_limits(setup)
    yield (
        f"the card reads {limits.bytes_per_second / 1e9:,.0f} GB/s, and does "
        f"{limits.operations_per_second / 1e12:,.1f} TFLOP/s in {setup.dtype}"
    )
    if settings.quantize or settings.draft_tokens:
        return  # the limits below are for unquantized weights, read once for each token
    layers = scale.layers * scale.layer_parameters
    # A token reads every layer and the output matrix. A prompt's tokens skip the latter.
    read = DTYPE_BYTES[setup.dtype] * (layers + scale.vocabulary_parameters)
    decode, prefill = limits.bytes_per_second / read, limits.operations_per_second / (2 * layers)
    yield (
        f"one stream reaches {speeds.one_stream / decode:.0%} of the bandwidth limit of "
        f"{decode:,.1f} tokens/s (the aim is {_BANDWIDTH_AIM:.0%})"
    )
    yield (
        f"prompts reach {speeds.prompts / prefill:.0%} of the arithmetic limit of "
        f"{prefill:,.0f} tokens/s"
    )


def _check_whole_experts(setup: Setup) -> Iterator[str]:
    from plimsoll_launcher.gpu_check.speed import measure_speeds

    scale = setup.scale
    with serving(setup, models.qwen3_moe(scale, scale.expert_layers)) as url:
        yield from measure_speeds(url, scale).lines()
        yield traffic.check_memory(url, scale)


def _check_draft_model(setup: Setup) -> Iterator[str]:
    model = models.llama(setup.scale)
    with serving(setup, model, "--draft-model-id", str(checkpoint(setup, model))) as url:
        # The scheduler tries drafts only on few sequences with long outputs.
        one_stream = replace(setup.scale, compared_batches=(1,))
        # Random weights make all tokens about as likely, so rounding would change a random draw.
        length = min(256, setup.scale.context // 2 - 1)
        outputs = traffic.decode(url, one_stream, length, temperature=0)
        yield traffic.compare_with_prompts(url, outputs)
        yield traffic.check_drafts(url)


def _check_nccl(create_model: Callable[[Scale], Model], setup: Setup) -> Iterator[str]:
    if setup.gpu_count < 2:
        raise SkippedError("It needs two GPUs.")
    model, outputs = create_model(setup.scale), {}
    for shards in sorted({2, setup.gpu_count}):
        with serving(setup, model, shards=shards) as url:
            outputs[shards] = traffic.decode(url, setup.scale)
    with serving(setup, model) as url:
        for shards, own in outputs.items():
            yield f"{shards} shards: {traffic.compare_with_prompts(url, own)}"


def _compared(create_model: Callable[[Scale], Model], *flags: str) -> Stage:
    return partial(reference.check_model, create_model, flags)


def _llama_in(quantized: str) -> Stage:
    return _compared(partial(models.llama, quantized=quantized))


def _timed(function: str) -> Stage:
    return partial(_on_the_card, function, module="timing")


PARTS: dict[str, Part] = {
    "kernels": {
        "attention kernels": partial(_on_the_card, "check_attention"),
        "wide and latent attention kernels": partial(_on_the_card, "check_wide_attention"),
        "recurrent kernels": partial(_on_the_card, "check_recurrent"),
        "embedding and MLP kernels": partial(_on_the_card, "check_dense"),
        "sampling kernels": partial(_on_the_card, "check_sampling"),
        "quantized kernels": partial(_on_the_card, "check_quantized"),
        "expert kernels": partial(_on_the_card, "check_experts"),
        "LoRA kernels": partial(_on_the_card, "check_lora"),
        "swapping": partial(_on_the_card, "check_swapping"),
        "vision tower": partial(_on_the_card, "check_vision"),
    },
    "graphs": {
        "graphs against eager": _check_graphs,
        "NCCL with one rank, in a graph too": partial(_on_the_card, "check_collectives"),
    },
    "memory": {"the worst traffic on a full card": _check_memory},
    "speed": {"speed": _measure_speed},
    "nccl": {
        "NCCL against one shard": partial(_check_nccl, models.llama),
        "NCCL with experts": partial(_check_nccl, models.unrouted_experts),
    },
    "timing": {
        "the time of attention": _timed("time_attention"),
        "the time of matmuls": _timed("time_matmuls"),
        "the time of experts": _timed("time_experts"),
        "the time of recurrent kernels": _timed("time_recurrent"),
        "the time of the other kernels": _timed("time_others"),
    },
    "experts": {"Qwen3-30B-A3B in FP8, whole": _check_whole_experts},
    "attention": {
        "windows and sinks, with MXFP4 experts": _compared(models.gpt_oss),
        "a latent cache": _compared(models.deepseek_v3),
        "wide heads and a shared cache": _compared(models.gemma4),
        "a long context": reference.check_long_context,
    },
    "states": {
        "a gated delta net, with images": _compared(models.qwen3_5),
        "Mamba-2": _compared(models.nemotron3),
    },
    "formats": {
        "FP8 experts": _compared(partial(models.unrouted_experts, quantized="fp8")),
        "GPTQ": _llama_in("gptq"),
        "AWQ": _llama_in("awq"),
        "compressed-tensors": _llama_in("compressed-tensors"),
        "NVFP4": _llama_in("nvfp4"),
    },
    "options": {
        "--quantize int8, with an FP8 cache": _compared(
            models.llama, "--quantize", "int8", "--kv-cache-dtype", "fp8"
        ),
        "LoRA adapters, with --quantize int4": reference.check_adapters,
        "a draft model": _check_draft_model,
        "the fallback to transformers": _compared(models.olmoe),
    },
}
