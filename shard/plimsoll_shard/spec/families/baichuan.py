"""Baichuan-7B: Llama, with the queries, keys and values in one tensor."""

from collections.abc import Mapping
from typing import Any, Self

from plimsoll_shard.spec.config_file import CONFIG_FILE, UnsupportedError
from plimsoll_shard.spec.families.llama import Llama

_BAICHUAN_13B_HIDDEN_SIZE = 5120
_BAICHUAN_2_VOCAB_SIZE = 125_696


class Baichuan(Llama, model_type="baichuan"):
    classes = ("BaiChuanForCausalLM",)
    fused_qkv = "W_pack"

    @classmethod
    def read(cls, values: Mapping[str, Any], file: str = CONFIG_FILE) -> Self:
        """Its relatives have the same type and tensor names, and differ only in their own code."""
        has_rope = values.get("max_position_embeddings") is not None
        if not has_rope or values.get("hidden_size") == _BAICHUAN_13B_HIDDEN_SIZE:
            problem = "a Baichuan-13B, whose ALiBi attention"
        elif (
            values.get("architectures") != list(cls.classes)
            or values.get("vocab_size") == _BAICHUAN_2_VOCAB_SIZE
        ):
            problem = "a Baichuan2, whose normalised output layer"
        else:
            return super().read(values, file)
        raise UnsupportedError(
            f"{file} describes {problem} Plimsoll does not implement. "
            "Of this family it serves Baichuan-7B (BaiChuanForCausalLM)."
        )
