"""Runs one of transformers' models on a step's tokens, as if they were one sequence."""

import copy
import logging
import threading
from functools import partial
from itertools import chain, count
from pathlib import Path
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from plimsoll_proto.errors import StartError
from plimsoll_shard.kernels.batch import Batch
from plimsoll_shard.kernels.operation import Kernels
from plimsoll_shard.models.fallback import interface
from plimsoll_shard.models.fallback.attention import FallbackAttention
from plimsoll_shard.models.fallback.interface import AttentionCall
from plimsoll_shard.spec.fallback import FallbackSpec
from plimsoll_shard.weights.checkpoint import Checkpoint, required
from plimsoll_shard.weights.kv_scales import KvScaleReader
from plimsoll_shard.weights.stored import DTYPES, StoredTensor

log = logging.getLogger(__name__)

_TRIAL_ROWS = 8


class FallbackModel:
    is_capturable = False

    def __init__(
        self,
        folder: Path,
        spec: FallbackSpec,
        checkpoint: Checkpoint,
        kernels: Kernels,
        kv_scales: KvScaleReader,
    ) -> None:
        log.info(
            f"{spec.model_type} is not one of Plimsoll's own families: transformers runs its "
            "layers, with Plimsoll's paged attention and batching, on one shard."
        )
        model = _load(folder, spec, checkpoint, kernels)
        self._decoder = interface.find_decoder(model)
        self._attention = FallbackAttention(spec, kernels, kv_scales.read)
        self._head = _split_off_head(model, spec, kernels.device)

    def __call__(self, batch: Batch) -> Tensor:
        self._attention.begin_step(batch)
        layers = count()

        def attend(call: AttentionCall) -> Tensor:
            return self._attention(next(layers), call.query, call.key, call.value, batch)

        with interface.use_attention(attend):
            output = self._decoder(**_inputs(batch.token_ids, batch.positions))
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        out.copy_(self._head(hidden))


class _Head:
    """From hidden states to logits.

    Each model scales and caps its logits in its own `forward`, after its decoder has run. So this
    calls a copy of the model that shares its weights, and has a stub in place of the decoder.
    """

    def __init__(self, model: Any, output_type: type) -> None:
        decoder = interface.find_decoder(model)
        self._stub = _DecoderStub(decoder, output_type)
        # deepcopy takes what its memo has under an object's id to be the copy of that object.
        memo = {id(each): each for each in chain(model.parameters(), model.buffers())}
        self._model = copy.deepcopy(model, memo | {id(decoder): self._stub})

    def __call__(self, hidden: Tensor) -> Tensor:
        unused = torch.zeros(len(hidden), dtype=torch.long, device=hidden.device)
        self._stub.hidden = hidden
        logits: Tensor = self._model(**_inputs(unused, unused)).logits[0]
        del self._stub.hidden  # it is a view that would keep the whole step's hidden states alive
        return logits


class _DecoderStub(torch.nn.Module):
    """Returns the hidden states that it was given. Its other attributes are the decoder's."""

    hidden: Tensor

    def __init__(self, decoder: torch.nn.Module, output_type: type) -> None:
        super().__init__()
        self._get_attribute = partial(getattr, decoder)
        self._output_type = output_type

    def __getattr__(self, name: str) -> Any:
        return self._get_attribute(name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._output_type(last_hidden_state=self.hidden[None])


@torch.inference_mode()
def _split_off_head(model: Any, spec: FallbackSpec, device: torch.device) -> _Head:
    """Check that decoder and head give the whole model's logits, in any order of the rows."""
    positions = torch.arange(_TRIAL_ROWS, device=device) % spec.max_positions
    token_ids = positions * (spec.vocab_size // _TRIAL_ROWS)
    with interface.use_attention(_attend_to_own_row):
        expected = model(**_inputs(token_ids, positions)).logits[0].float()
        backwards = interface.find_decoder(model)(**_inputs(token_ids.flip(0), positions.flip(0)))
    head = _Head(model, type(backwards))
    found = head(backwards.last_hidden_state[0].flip(0))
    if (found - expected).norm() > 0.02 * (expected - expected.mean(dim=0)).norm():
        raise StartError(
            f"This {spec.model_type} model cannot be served: outside attention, it mixes "
            "tokens or counts their positions itself, so requests could not share a step."
        )
    return head


def _inputs(token_ids: Tensor, positions: Tensor) -> dict[str, Any]:
    return {
        "input_ids": token_ids[None].long(),
        "position_ids": positions[None].long(),
        "use_cache": False,
    }


def _attend_to_own_row(call: AttentionCall) -> Tensor:
    """Each row's result depends on its own query, key and value, and on no other row's."""
    group = call.query.shape[1] // call.key.shape[1]
    key, value = (part.repeat_interleave(group, dim=1) for part in (call.key, call.value))
    return (value * (call.query + key).sigmoid()).transpose(1, 2).contiguous()


class _LazyTensor:
    """transformers reads each tensor with [...], as it does a slice of a safetensors file."""

    # It reads on several threads, and a read briefly takes twice the tensor's size.
    _one_at_a_time = threading.Lock()

    def __init__(self, stored: StoredTensor) -> None:
        self._stored = stored

    def __getitem__(self, index: EllipsisType) -> Tensor:
        with self._one_at_a_time:
            return self._stored[index]


def _load(folder: Path, spec: FallbackSpec, checkpoint: Checkpoint, kernels: Kernels) -> Any:
    is_trusted = spec.options.trusts_remote_code
    on_meta = interface.build_on_meta(interface.read_config(folder, is_trusted), is_trusted)
    # Given the files, transformers would keep them mapped beside the weights.
    tensors = {
        name: _LazyTensor(checkpoint.get(name, stored.shape, DTYPES))
        for name, stored in checkpoint.tensors.items()
    }
    config = interface.read_config(folder, is_trusted)
    # Quantized weights were refused earlier. What is left is a section that quantizes nothing, such
    # as ModelOpt's, which transformers cannot read.
    vars(config).pop("quantization_config", None)
    model, report = type(on_meta).from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=kernels.dtype,
        attn_implementation=interface.SERVING,
        experts_implementation="eager",  # whose memory is greatest when one expert gets all rows
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    for name, found, wanted in sorted(report["mismatched_keys"]):
        raise checkpoint.shape_error(name, tuple(found), tuple(wanted))
    if report["missing_keys"]:
        raise checkpoint.missing_error(min(report["missing_keys"]))
    if unexpected := required(report["unexpected_keys"]):
        raise checkpoint.unexpected_error(unexpected)
    return model.to(kernels.device)
