"""The scales that a checkpoint has for an FP8 KV cache."""

import re

import torch
from torch import Tensor

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.decoder import layer_scope
from plimsoll_shard.spec.model import ModelSpec
from plimsoll_shard.weights.checkpoint import Checkpoint

# Tools put them in the attention layer or in its projections. Early ones had one for both.
_NAME = re.compile(r"\.(\d+)\.(?:\w+\.)+(k|v|kv)(?:_scale|_proj\.output_scale)$")


class KvScaleReader:
    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec) -> None:
        self._checkpoint = checkpoint
        # e5m2 has the range of float16, and needs none.
        is_e4m3 = spec.options.kv_cache_dtype == "float8_e4m3fn"
        names = checkpoint.tensors if is_e4m3 and spec.quantization.kv_scales_are_for_fp8 else ()
        self._names = {
            (layer_scope(int(match[1])), kind): name
            for name in names
            if (match := _NAME.search(name))
            for kind in match[2]
        }
        self.are_missing = is_e4m3 and not self._names

    def read(self, scope: str, heads: int) -> Tensor:
        """float32 [2, KV heads], for one layer's keys and its values. The default is 1."""
        scales = torch.ones(2, heads)
        for row, kind in zip(scales, "kv", strict=True):
            if name := self._names.get((scope, kind)):
                stored = self._checkpoint.read_any(name).float().flatten()
                if len(stored) not in (1, heads) or not (stored.isfinite() & (stored > 0)).all():
                    raise StartError(
                        f"{name} is neither one positive number nor one for each KV head. "
                        "Leave out --kv-cache-dtype, or use fp8_e5m2, which needs no scales."
                    )
                row.copy_(stored)
        return scales
