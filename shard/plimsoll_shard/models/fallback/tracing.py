"""Finds what a model asks of attention by running it on shapes alone, before any weights exist."""

import inspect
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from plimsoll_proto.errors import StartError, describe
from plimsoll_shard.models.fallback import interface
from plimsoll_shard.models.fallback.interface import Call, Mask
from plimsoll_shard.spec import unsupported
from plimsoll_shard.spec.config_file import Config
from plimsoll_shard.spec.model import Fallback, ModelOptions, ModelSpec

_LAYER_TYPES = {"full_attention", "sliding_attention"}
# What a layer may pass to attention: honoured, or without effect on the result.
_KNOWN_OPTIONS = {"scaling", "softcap", "sliding_window", "is_causal"}
_IDLE_OPTIONS = {"position_ids", "cache_position", "return_dict"}
_OWN_ATTENTION = "it does not use transformers' attention interface"


class _UnservableError(Exception):
    """Its message ends the sentence "... cannot be served:"."""


def trace(folder: Path, stored: Config, options: ModelOptions) -> ModelSpec:
    try:
        return _describe(folder, stored, options)
    except StartError:
        raise
    except _UnservableError as error:
        reason = str(error)
    except Exception as error:
        reason = f"transformers fails on it ({_one_line(error)})"
    raise StartError(f"This {stored['model_type']} model cannot be served: {reason}.")


def _describe(folder: Path, stored: Config, options: ModelOptions) -> ModelSpec:
    if stored["model_type"] in transformers.CONFIG_MAPPING:
        # Phi-3 and others still ship their first code, which bypasses the attention interface.
        options = replace(options, trusts_remote_code=False)
    elif "auto_map" not in stored:
        raise _UnservableError(f"transformers {transformers.__version__} does not know it")
    elif not options.trusts_remote_code:
        raise _UnservableError("it runs code of its own, which needs --trust-remote-code")
    is_trusted = options.trusts_remote_code
    config = interface.read_config(folder, is_trusted)
    if config.is_encoder_decoder:
        raise _UnservableError("it is an encoder-decoder, and only decoders are served")
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and "auto_map" not in stored:
        raise _UnservableError("it is not a decoder that generates text")
    text = config.get_text_config()
    max_positions = _max_positions(text)
    model = _build(config, is_trusted)
    calls = _record_calls(model)
    windows = tuple(map(_window, calls))

    shapes = {(*c.query.shape[1::2], *c.key.shape[1::2], *c.value.shape[1::2]) for c in calls}
    softcaps = {call.options.get("softcap") or 0 for call in calls}
    if len(shapes) > 1 or len(softcaps) > 1:
        raise _UnservableError("its layers differ in their heads")
    query_heads, head_size, kv_heads, key_size, value_heads, value_size = shapes.pop()
    if not (head_size == key_size == value_size and kv_heads == value_heads) or head_size % 2:
        raise _UnservableError("its queries, keys and values are not of one even size")
    if not is_trusted:  # otherwise the model's own code is what runs
        _require_stock_model(stored, model, max_positions)
    scales = tuple(float(call.options.get("scaling") or head_size**-0.5) for call in calls)
    intermediate_size = getattr(text, "intermediate_size", None)
    return ModelSpec(
        model_type=stored["model_type"],
        vocab_size=model.get_output_embeddings().weight.shape[0],
        hidden_size=text.hidden_size,
        intermediate_size=(
            intermediate_size if isinstance(intermediate_size, int) else 4 * text.hidden_size
        ),
        layers=len(calls),
        query_heads=query_heads,
        kv_heads=kv_heads,
        head_size=head_size,
        max_positions=max_positions,
        dtype=str(config.dtype or "float32").removeprefix("torch."),
        options=options,
        windows=windows,
        softcap=softcaps.pop(),
        fallback=Fallback(sum(weight.numel() for weight in model.parameters()), scales),
    )


def _require_stock_model(stored: Config, model: Any, max_positions: int) -> None:
    """transformers picks its class by `model_type`, and ignores the keys that the class does."""
    module = inspect.getmodule(model)
    generating = [
        name
        for name, kind in inspect.getmembers(module, inspect.isclass)
        if issubclass(kind, transformers.PreTrainedModel) and kind.can_generate()
    ]
    unsupported.refuse_other_classes(stored, [type(model).__name__, *generating])

    # A class cannot read a key that its source never names.
    text = model.config.get_text_config()
    parts = model, model.get_decoder(), model.config, text
    source = "".join(Path(inspect.getfile(type(part))).read_text("utf-8") for part in parts)
    words = set(re.findall(r"\w+", source))
    for section in stored, stored.section("text_config"):
        keys = {**unsupported.ANY_MODEL, **unsupported.FALLBACK_ONLY}
        window = section.get("sliding_window")
        is_narrow = isinstance(window, int) and 0 < window < max_positions
        if is_narrow and section.get("use_sliding_window", True):
            keys["sliding_window"] = ()
        for settings in section, *map(section.section, ("rope_parameters", "rope_scaling")):
            unsupported.refuse_unread_keys(settings, keys, is_read=words.__contains__)


def _max_positions(config: Any) -> int:
    """Some rotary types change with the longest sequence in a batch. They must never do so."""
    positions: int = getattr(config, "max_position_embeddings", None) or 2048
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in rope, *(each for each in rope.values() if isinstance(each, dict)):
        if settings.get("rope_type") == "dynamic":
            raise _UnservableError("its rotary type is 'dynamic'")
        if settings.get("rope_type") == "longrope":
            positions = min(positions, settings["original_max_position_embeddings"])
    return positions


def _build(config: Any, is_trusted: bool) -> Any:
    layer_types = set(getattr(config.get_text_config(), "layer_types", None) or ())
    if others := sorted(layer_types - _LAYER_TYPES):
        raise _UnservableError(
            f"it has state-space or other layers that are not plain attention ({', '.join(others)})"
        )
    try:
        model = interface.build_on_meta(config, is_trusted)
    except KeyError as error:
        if error.args != (interface.TRACING,):
            raise
        raise _UnservableError(_OWN_ATTENTION) from None
    for name, module in model.get_decoder().named_modules():
        if isinstance(module, torch.nn.Conv1d):
            raise _UnservableError(f"it has state-space or convolution layers ({name})")
        if getattr(module, "rope_type", None) == "longrope":
            # transformers 5.17 and older would read the positions, which have no values here.
            module.rope_type = "default"
    return model


def _record_calls(model: Any) -> list[Call]:
    calls = []

    def record(call: Call) -> Tensor:
        calls.append(call)
        _, heads, rows, _ = call.query.shape
        return call.query.new_empty(1, rows, heads, call.value.shape[3])

    ones = torch.ones(1, 5, dtype=torch.long, device="meta")
    try:
        with interface.attending(record), torch.no_grad():
            model.eval()(input_ids=ones, position_ids=ones, attention_mask=ones, use_cache=False)
    except Exception as error:
        if calls:
            raise
        raise _UnservableError(f"{_OWN_ATTENTION} ({_one_line(error)})") from None
    if not calls:
        raise _UnservableError(_OWN_ATTENTION)
    return calls


def _window(call: Call) -> int:
    """The mask has the last word, as in transformers' eager attention."""
    for name, value in call.options.items():
        is_set = isinstance(value, Tensor) or value
        if is_set and name not in _KNOWN_OPTIONS | _IDLE_OPTIONS:
            raise _UnservableError(f"its attention takes {name}, which Plimsoll's does not")
    if not (isinstance(call.mask, Mask) and call.mask.is_causal):
        raise _UnservableError("its attention is not causal, with or without a sliding window")
    return call.mask.window


def _one_line(error: Exception) -> str:
    return " ".join(describe(error).split()).rstrip(".")
