"""Plimsoll's entries in transformers' attention interface."""

import codecs
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from plimsoll_shard.spec.config_file import read_json

# Values of `attn_implementation`. When serving, a model builds no masks. When tracing, it gets a
# Mask, which describes one, in place of each.
SERVING, TRACING = "plimsoll", "plimsoll_tracing"


class Mask(NamedTuple):
    window: int
    # Whether each token sees just itself and those before it, as far back as the window goes.
    is_causal: bool


class AttentionCall(NamedTuple):
    """What one layer passes to attention. The tensors are [1, heads, rows, head size]."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: object
    options: dict[str, Any]


# Returns [1, rows, heads, head size].
Handler = Callable[[AttentionCall], Tensor]

# A context variable, because not all models pass keyword arguments on to their layers.
_handler: ContextVar[Handler] = ContextVar("handler")


@contextmanager
def use_attention(handler: Handler) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def read_config(folder: Path, trusts_remote_code: bool) -> Any:
    # Plimsoll checks for whatever matters in transformers' warnings, and reports it in one line.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    file = folder / "config.json"
    if file.read_bytes().startswith(codecs.BOM_UTF8) and not trusts_remote_code:
        return transformers.AutoConfig.for_model(**read_json(file))  # its own reader fails on that
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusts_remote_code)


def build_on_meta(config: Any, trusts_remote_code: bool) -> Any:
    """The model on the meta device, where weights have shapes and take no memory."""
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            config,
            trust_remote_code=trusts_remote_code,
            attn_implementation=TRACING,
            experts_implementation="batched_mm",  # the one that does not look at the routing
        )


def find_decoder(model: Any) -> Any:
    """The module that takes token ids to final hidden states."""
    decoder = model.get_decoder()
    # That goes by attribute names, and for some models gives the output layer or the model itself.
    if decoder is model or decoder is model.get_output_embeddings():
        for child in model.children():
            if isinstance(child, transformers.PreTrainedModel):
                return child
    return decoder


def step_inputs(token_ids: Tensor, positions: Tensor) -> dict[str, Any]:
    """The arguments that run a step's tokens as one sequence."""
    return {
        "input_ids": token_ids[None].long(),
        "position_ids": positions[None].long(),
        "use_cache": False,
    }


def _attend(
    module: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    **options: Any,
) -> tuple[Tensor, None]:
    return _handler.get()(AttentionCall(query, key, value, attention_mask, options)), None


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Mask:
    window, zero = local_size or 0, torch.tensor(0)
    last, others = torch.tensor(window + 2), torch.arange(window + 5)
    expected = (others <= last) & (last - others < (window or len(others)))
    return Mask(window, bool((mask_function(zero, zero, last, others) == expected).all()))


transformers.AttentionInterface.register(SERVING, _attend)
transformers.AttentionInterface.register(TRACING, _attend)
transformers.AttentionMaskInterface.register(TRACING, _mask)
