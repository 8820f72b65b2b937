"""FP8 and MXFP4, as transformers and vLLM describe them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

from plimsoll_shard.spec.quant_methods.base import ANY_LAYER, Lower, Method, module_rules
from plimsoll_shard.spec.quantization import FP8, MXFP4, Rule
from plimsoll_shard.spec.schema import Count, only


class Fp8(Method):
    names = ("fp8", "fbgemm_fp8")

    fmt: Annotated[Any, Lower, only("e4m3", "float8_e4m3fn")] = "e4m3"
    expert_dtype: Annotated[Any, only("fp8")] = "fp8"
    store_dtype: Annotated[Any, only("fp8")] = "fp8"
    # Without it, the shape of a layer's scales tells whether there is one for each row, or one.
    weight_block_size: tuple[Count, Count] = (1, 0)
    ignored_layers: list[str] = []
    modules_to_not_convert: list[str] = []

    def rules(self) -> Iterator[Rule]:
        yield from module_rules([*self.ignored_layers, *self.modules_to_not_convert], None)
        rows, columns = self.weight_block_size
        yield Rule(ANY_LAYER, replace(FP8, group_size=columns, block_rows=rows))


class Mxfp4(Method):
    """As gpt-oss has it: the experts alone are quantized."""

    names = ("mxfp4",)

    modules_to_not_convert: list[str] = []

    def rules(self) -> Iterator[Rule]:
        yield from module_rules(self.modules_to_not_convert, None)
        yield Rule(frozenset(["experts"]), MXFP4)
