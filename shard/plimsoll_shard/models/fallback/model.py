"""A model of transformers', which takes all of a step's rows as one sequence."""

import logging
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from plimsoll_proto.errors import StartError
from plimsoll_shard.kernels.backend import Backend, Batch, Heads
from plimsoll_shard.models.fallback import interface
from plimsoll_shard.models.fallback.interface import Call
from plimsoll_shard.spec.model import ModelSpec
from plimsoll_shard.weights.checkpoint import Checkpoint
from plimsoll_shard.weights.stored import DTYPES

log = logging.getLogger(__name__)

_TRIAL_ROWS = 8


class FallbackModel:
    is_capturable = False

    def __init__(
        self, folder: Path, shape: ModelSpec, checkpoint: Checkpoint, backend: Backend
    ) -> None:
        assert shape.fallback
        log.info(
            f"{shape.model_type} is not one of Plimsoll's own families: transformers runs its "
            "layers, with Plimsoll's paged attention and batching, on one shard."
        )
        self._model = _load(folder, shape, checkpoint, backend)
        self._qkv_dtype = backend.qkv_dtype
        heads = shape.query_heads, shape.kv_heads, shape.head_size
        self._attention = [
            backend.attention(Heads(*heads, scale, window, shape.softcap))
            for scale, window in zip(shape.fallback.scales, shape.windows, strict=True)
        ]
        # The model has dealt with positions by the time it attends.
        cosines_and_sines = torch.tensor([1.0, 0.0], device=backend.device)
        self._no_rotation = cosines_and_sines.repeat_interleave(shape.head_size // 2)
        self._split_off_the_head(shape, backend.device)

    def rotary(self, positions: Tensor) -> Tensor:
        return self._no_rotation.repeat(len(positions), 1)

    def __call__(self, token_ids: Tensor, batch: Batch, caches: list[Tensor]) -> Tensor:
        layers = zip(self._attention, caches, strict=True)

        def attend(call: Call) -> Tensor:
            attention, cache = next(layers)
            by_head = torch.cat([part[0].transpose(0, 1) for part in call[:3]], dim=1)
            qkv = by_head.flatten(1).to(self._qkv_dtype).contiguous()
            mixed = attention(qkv, batch, cache).to(call.query.dtype, copy=True)
            if batch.crowds_experts:
                mixed[1:] = mixed[0]
            return mixed.view(1, len(qkv), call.query.shape[1], -1)

        positions = batch.positions
        if batch.crowds_experts:  # rows that are all alike go to the same experts
            token_ids, positions = torch.zeros_like(token_ids), torch.zeros_like(positions)
        with interface.attending(attend):
            hidden: Tensor = self._decode(**_inputs(token_ids, positions)).last_hidden_state
        return hidden[0]

    def logits(self, residual: Tensor, out: Tensor) -> None:
        self._decoded = self._output_type(last_hidden_state=residual[None])
        unused = torch.zeros(len(residual), dtype=torch.long, device=residual.device)
        out.copy_(self._model(**_inputs(unused, unused)).logits[0])

    @torch.inference_mode()
    def _split_off_the_head(self, shape: ModelSpec, device: torch.device) -> None:
        """Models scale and cap their logits in their own ways, after their decoder has run.

        So `logits` calls the whole model, with a decoder that hands back the rows it is given.
        A trial shows that this changes nothing, and that no row depends on its place in a step.
        """
        positions = torch.arange(_TRIAL_ROWS, device=device) % shape.max_positions
        token_ids = positions * (shape.vocab_size // _TRIAL_ROWS)
        decoder = self._model.get_decoder()
        self._decode = decoder.forward
        with interface.attending(_attend_to_nothing):
            expected = self._model(**_inputs(token_ids, positions)).logits[0].float()
            backwards = self._decode(**_inputs(token_ids.flip(0), positions.flip(0)))
        self._output_type = type(backwards)
        decoder.forward = lambda *_, **__: self._decoded
        found = torch.empty_like(expected)
        self.logits(backwards.last_hidden_state[0].flip(0), found)
        if (found - expected).norm() > 0.02 * (expected - expected.mean(dim=0)).norm():
            raise StartError(
                f"This {shape.model_type} model cannot be served: outside attention, it mixes "
                "tokens or counts their positions itself, so requests could not share a step."
            )


def _inputs(token_ids: Tensor, positions: Tensor) -> dict[str, Any]:
    return {
        "input_ids": token_ids[None].long(),
        "position_ids": positions[None].long(),
        "use_cache": False,
    }


def _attend_to_nothing(call: Call) -> Tensor:
    """Each row's result depends on its own query, key and value, and on no other row's."""
    group = call.query.shape[1] // call.key.shape[1]
    key, value = (part.repeat_interleave(group, dim=1) for part in (call.key, call.value))
    return (value * (call.query + key).sigmoid()).transpose(1, 2).contiguous()


def _load(folder: Path, shape: ModelSpec, checkpoint: Checkpoint, backend: Backend) -> Any:
    # One tensor at a time.
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    is_trusted = shape.options.trusts_remote_code
    kind = type(interface.build_on_meta(interface.read_config(folder, is_trusted), is_trusted))
    # transformers reads each with [...], as it would a slice of safetensors. Given the files, it
    # would keep them mapped beside the weights.
    tensors = {
        name: checkpoint.claim(name, stored.shape, DTYPES)
        for name, stored in checkpoint.tensors.items()
    }
    model, report = kind.from_pretrained(
        None,
        config=interface.read_config(folder, is_trusted),
        state_dict=tensors,
        dtype=backend.dtype,
        attn_implementation=interface.SERVING,
        experts_implementation="eager",  # whose memory is greatest when one expert gets all rows
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    for name, found, wanted in sorted(report["mismatched_keys"]):
        raise checkpoint.misshapen(name, tuple(found), tuple(wanted))
    if report["missing_keys"]:
        raise checkpoint.missing(min(report["missing_keys"]))
    if report["unexpected_keys"]:
        raise checkpoint.unknown(report["unexpected_keys"])
    return model.to(backend.device)
