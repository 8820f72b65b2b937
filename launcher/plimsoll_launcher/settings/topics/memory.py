"""Optional caps on memory, context length and batch size. Warmup works out the rest."""

from functools import partial
from typing import Annotated, Self

from pydantic import Field, model_validator

from plimsoll_launcher.settings.fields import Topic, TopicSettings, flag, setting
from plimsoll_launcher.settings.values import (
    BatchSizes,
    ContextLength,
    Fraction,
    Memory,
    Positive,
)

_setting = partial(setting, Topic.MEMORY)
_GPU_STEP_TOKENS = 2048


class MemorySettings(TopicSettings):
    memory_limit: Annotated[Memory, Field(gt=0)] | None = _setting(
        None,
        "The most memory to use, such as 24GiB. It applies to each GPU, or without GPUs to all of "
        "the server's processes on a machine.",
        metavar="SIZE",
    )
    cuda_memory_fraction: Fraction | None = _setting(
        None,
        "Use at most this fraction of each GPU's memory, to leave room for other programs. "
        "It is not needed to avoid running out of memory.",
        variables=("CUDA_MEMORY_FRACTION", "CUDA_PROCESS_MEMORY_FRACTION"),
        with_model_name=("GPU_MEMORY_UTILIZATION",),
        metavar="FRACTION",
    )
    tgi_wiggle_room: Fraction | None = _setting(
        None, "Multiplies --cuda-memory-fraction.", has_flag=False
    )
    cuda_graphs: BatchSizes | None = _setting(
        None,
        "The decode batch sizes to capture as CUDA graphs, as in 1,2,4,8. "
        "0 turns off these and the graphs for steps with prompts.",
        metavar="N,N,...",
    )
    swap_space: Memory = _setting(
        0,
        "Host memory for the KV cache of preempted sequences, such as 4GiB. Without it, they "
        "recompute whatever has been evicted from the prefix cache.",
        metavar="SIZE",
    )
    max_total_tokens: ContextLength | None = _setting(
        None,
        "The most tokens in a prompt and its output together. Default: the model's context "
        "length, or less if that does not fit in memory.",
        variables=("MAX_TOTAL_TOKENS", "MAX_SEQUENCE_LENGTH"),
        with_model_name=("MAX_MODEL_LEN",),
    )
    max_input_tokens: Positive | None = _setting(
        None, "The most tokens in a prompt. Default: --max-total-tokens minus 1."
    )
    max_input_length: Positive | None = _setting(None, "The old name of --max-input-tokens.")
    max_batch_total_tokens: ContextLength | None = _setting(
        None, "A cap on the size of the KV cache, in tokens. Default: what warmup finds room for."
    )
    max_batch_prefill_tokens: Positive = _setting(
        512,
        "The most tokens computed in one step, decodes included. Longer prompts are prefilled in "
        f"chunks. Default: {_GPU_STEP_TOKENS} on GPUs, 512 on CPUs.",
    )
    max_batch_size: Positive = _setting(
        256, "The most sequences that run at once.", with_model_name=("MAX_NUM_SEQS",)
    )
    prefix_caching: bool = _setting(
        True,
        "Reuse the KV cache across prompts that share a prefix.",
        variables=("PREFIX_CACHING", "USE_PREFIX_CACHING"),
        with_model_name=("ENABLE_PREFIX_CACHING",),
    )

    @model_validator(mode="after")
    def _check_token_limits(self) -> Self:
        if self.max_input_tokens and self.max_input_length:
            raise ValueError(
                "--max-input-length is the old name of --max-input-tokens: give only one"
            )
        for smaller, larger, gap in (
            ("max_input_tokens", "max_total_tokens", 1),
            ("max_input_length", "max_total_tokens", 1),
            ("max_input_tokens", "max_batch_total_tokens", 1),
            ("max_input_length", "max_batch_total_tokens", 1),
            ("max_total_tokens", "max_batch_total_tokens", 0),
        ):
            low, high = getattr(self, smaller), getattr(self, larger)
            if low and high and low + gap > high:
                relation = "less than" if gap else "at most"
                raise ValueError(
                    f"{flag(smaller)} ({low}) must be {relation} {flag(larger)} ({high})"
                )
        return self

    def with_gpu_defaults(self) -> Self:
        if "max_batch_prefill_tokens" in self.model_fields_set:
            return self
        return self.model_copy(update={"max_batch_prefill_tokens": _GPU_STEP_TOKENS})

    @property
    def gpu_share(self) -> float:
        return (self.cuda_memory_fraction or 1) * (self.tgi_wiggle_room or 1)

    @property
    def longest_input(self) -> int | None:
        return self.max_input_tokens or self.max_input_length
