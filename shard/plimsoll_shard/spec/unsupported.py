"""Refuses a `config.json` that asks for more than the stock model does.

Most keys that a model's class does not read are notes left by some tool, so an unknown key alone
refuses nothing. The keys listed here change the output wherever they are implemented, and most
add no tensor whose presence would stop the loader. A family that has a field for a key reads it,
and is not checked for it.
"""

import json
import re
import textwrap
from collections.abc import Callable, Collection, Mapping
from typing import Any

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.config_file import UnsupportedError, bad_value, with_text_keys
from plimsoll_shard.spec.schema import Schema

# Each key, with the values at which it changes nothing.
NeutralValues = Mapping[str, Collection[object]]

ANY_MODEL: NeutralValues = {
    # Attention.
    "dual_chunk_attention_config": ({},),
    "attention_chunk_size": (0,),
    "attention_multiplier": (),
    "attention_sinks": (False,),
    "attn_logit_softcapping": (0,),
    "attn_temperature_tuning": (False,),
    "clip_qkv": (0,),
    "llama_4_scaling": ({},),
    "use_bidirectional_attention": (False,),
    # Positions.
    "alibi": (False,),
    "use_alibi": (False,),
    "layer_rope_theta": ([],),
    "no_rope_layer_interval": (0,),
    "partial_rotary_factor": (1,),
    "rope_ratio": (1,),
    # The residual stream and the logits.
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "final_logit_softcapping": (0,),
}

# Another of transformers' models may have one of these built in, and state it in a key that it
# never reads. So they are checked only for the families, whose arithmetic is known.
FAMILIES_ONLY: NeutralValues = {
    "hidden_act": ("silu", "swish"),
    "hidden_activation": ("silu", "swish"),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "add_cross_attention": (False,),
    "per_layer_config": ({},),
    "position_embedding_type": ("rope", "rotary"),
    "rope_interleave": (False,),
    "rope_traditional": (False,),
    "rope_local_base_freq": (),
    "rope_pct": (1,),
    "rotary_pct": (1,),
    "layer_scale": (False,),
    "parallel_attn": (False,),
    "use_parallel_residual": (False,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "scale_embedding": (False,),
    "swiglu_limit": (0,),
    "scoring_func": ("softmax",),
    "routed_scaling_factor": (1,),
    "shared_expert_intermediate_size": (0,),
    "sliding_window": (),
    "interleaved_sliding_window": (),
}

# What Plimsoll has neither in a family nor in the fallback, by a key that only such models set.
_MISSING_MECHANISMS = {
    "index_topk": "sparse attention over the tokens that an indexer picks",
    "compress_ratios": "compressed attention",
    "sparse_attention_config": "sparse attention over selected blocks",
    "swa_v_head_dim": "attention whose keys and values differ in size",
    "hc_mult": "hyper-connections",
    "linear_attn_config": "Kimi delta attention",
    "attention_chunk_size": "chunked local attention",
    "block_configs": "layers whose shapes come from an architecture search",
}

# The families read these, and not all of transformers' models do.
FALLBACK_ONLY: NeutralValues = {"attn_factor": (1,), "no_rope_layers": ([],)}

# These have transformers load other files than Plimsoll does.
OTHER_FILES: NeutralValues = {
    "configuration_files": ([],),
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
}


class _Classes(Schema):
    architectures: list[Any] = []


def refuse_unread_keys(
    config: Mapping[str, Any], keys: NeutralValues, is_read: Callable[[str], bool] = lambda _: False
) -> None:
    for key, neutral in keys.items():
        if config.get(key) not in (None, *neutral) and not is_read(key):
            problem = "which changes the output, and which Plimsoll does not implement here"
            raise UnsupportedError(bad_value(key, config[key], problem))


def refuse_missing_mechanisms(config: Mapping[str, Any]) -> None:
    keys = with_text_keys(config)
    # A small Llama 4 has the key, and no layer that uses it.
    if "chunked_attention" not in str(keys.get("layer_types", "chunked_attention")):
        keys.pop("attention_chunk_size", None)
    if found := [key for key in _MISSING_MECHANISMS if keys.get(key)]:
        value = textwrap.shorten(json.dumps(keys[found[0]]), 40)
        raise UnsupportedError(
            f"config.json sets {found[0]} to {value}. This {config['model_type']} model needs "
            f"{' and '.join(map(_MISSING_MECHANISMS.__getitem__, found))}, "
            "which Plimsoll does not implement."
        )


def refuse_other_classes(config: Mapping[str, Any], stock_classes: Collection[str]) -> None:
    """A class of the model's own may compute anything from the stock model's tensors."""
    stock, names = set(map(_plain_name, stock_classes)), _Classes.read(config).architectures
    for name in names:
        if _plain_name(str(name)) not in stock:
            problem = (
                f"but Plimsoll runs a {config['model_type']} model only as "
                f"{next(iter(stock_classes))}. {name} may compute something else"
            )
            raise StartError(bad_value("architectures", names, problem))


def _plain_name(name: str) -> str:
    """Spellings have changed, as from LLaMAForCausalLM, and FSDP prefixes a class that it wraps."""
    return re.sub("^fsdp|_", "", name.lower())
