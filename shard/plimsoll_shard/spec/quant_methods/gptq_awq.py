"""GPTQ and AWQ, as AutoGPTQ, GPTQModel, AutoAWQ and AutoRound describe them."""

from abc import abstractmethod
from collections.abc import Iterator
from itertools import filterfalse
from typing import Annotated, Any, Literal

from pydantic import field_validator, model_validator

from plimsoll_shard.spec.quant_methods.base import (
    ANY_LAYER,
    Lower,
    Method,
    compile_pattern,
    module_rules,
)
from plimsoll_shard.spec.quantization import Code, QuantizedFormat, Rule
from plimsoll_shard.spec.schema import Count, Switch, only

_EXCLUDE = "-:"
_AUTOAWQ_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}


class _Grouped(Method):
    group_size: Count | Literal[-1]  # -1 is a whole row
    modules_to_not_convert: list[str] = []
    modules_in_block_to_quantize: list[list[str] | str] = []
    # By a pattern: "-:" leaves the layers that match in floats, and "+:" changes their settings.
    dynamic: dict[str, Any] = {}

    @abstractmethod
    def quantized(self) -> QuantizedFormat: ...

    def rules(self) -> Iterator[Rule]:
        yield from module_rules(self.modules_to_not_convert, None)
        # GPTQModel applies the exclusions first, but transformers saves the keys sorted.
        for key in filter(_is_exclusion, self.dynamic):
            yield Rule(compile_pattern(key.removeprefix(_EXCLUDE)), None)
        for key in filterfalse(_is_exclusion, self.dynamic):
            overrides = self.dynamic[key] if isinstance(self.dynamic[key], dict) else {}
            own = self.read(dict(self) | {"dynamic": {}} | overrides, f"The dynamic rule {key!r}")
            yield Rule(compile_pattern(key.removeprefix("+:")), own.quantized())
        if listed := self.modules_in_block_to_quantize:
            names = [name for x in listed for name in ([x] if isinstance(x, str) else x)]
            yield from module_rules(names, self.quantized())
        else:
            yield Rule(ANY_LAYER, self.quantized())


def _is_exclusion(key: str) -> bool:
    return key.startswith(_EXCLUDE)


class Gptq(_Grouped):
    names = ("gptq", "marlin", "gptq_marlin")

    bits: Annotated[Count, only(4, 8)]
    pack_dtype: Annotated[Any, only("int32")] = "int32"
    is_marlin_format: Annotated[Any, only(False)] = False
    checkpoint_format: Annotated[Any, Lower, only("gptq", "gptq_v2")] = None
    format: Annotated[Any, Lower, only("gptq", "gptq_v2")] = "gptq"
    desc_act: Switch = False

    @model_validator(mode="before")
    @classmethod
    def _prefer_checkpoint_format(cls, values: dict[str, Any]) -> dict[str, Any]:
        """The two keys mean the same, and where both are there the other one is not checked."""
        return values | {"format": "gptq"} if values.get("checkpoint_format") else values

    def quantized(self) -> QuantizedFormat:
        return QuantizedFormat(
            Code.INT4 if self.bits == 4 else Code.INT8,
            max(self.group_size, 0),
            scale_bytes=2,
            has_zero_points=True,
            is_reordered=self.desc_act and self.group_size > 0,
            zero_offset=0 if (self.checkpoint_format or self.format) == "gptq_v2" else 1,
        )


class Awq(_Grouped):
    names = ("awq", "awq_marlin")

    bits: Annotated[Count, only(4)]
    version: Annotated[Any, Lower, only("gemm")] = "gemm"
    format: Annotated[Any, Lower, only("gemm")] = "gemm"
    backend: Any = None

    @model_validator(mode="before")
    @classmethod
    def _take_autoawq_names(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {new: values[old] for old, new in _AUTOAWQ_NAMES.items() if old in values} | values

    @field_validator("backend")
    @classmethod
    def _is_autoawq(cls, backend: Any) -> Any:
        if backend == "llm-awq":
            raise ValueError("but Plimsoll reads only AutoAWQ's layout")
        return backend

    def quantized(self) -> QuantizedFormat:
        group_size = max(self.group_size, 0)
        return QuantizedFormat(Code.INT4, group_size, scale_bytes=2, has_zero_points=True)
