"""Describes a model by running it on shapes alone, before any weights exist."""

import copy
import inspect
import re
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from plimsoll_proto.errors import StartError, describe
from plimsoll_shard.models.fallback import interface, splitting, survey
from plimsoll_shard.models.fallback.interface import AttentionCall, Mask
from plimsoll_shard.models.fallback.survey import ModuleCall
from plimsoll_shard.spec import unsupported
from plimsoll_shard.spec.config_file import read_json
from plimsoll_shard.spec.fallback import FallbackLayer, FallbackSpec
from plimsoll_shard.spec.model import ModelOptions
from plimsoll_shard.spec.quantization import UNQUANTIZED, QuantizationConfig

_LAYER_TYPES = {"full_attention", "sliding_attention"}
# What a layer may pass to attention: honoured, or without effect on the result.
_KNOWN_OPTIONS = {"scaling", "softcap", "sliding_window", "is_causal"}
_IGNORED_OPTIONS = {"position_ids", "cache_position", "return_dict"}
_OWN_ATTENTION = "it does not use transformers' attention interface"
# Their activations pass float16's largest value, 65,504. vLLM bars the same model types.
_OVERFLOW_FLOAT16 = {"gemma2", "gemma3", "gemma3_text", "glm4"}
# Routers have less than this share of a model's matrices, and one thread is enough for them.
_SMALL_SHARE = 0.02

_Call = AttentionCall | ModuleCall


class _UnservableError(Exception):
    """Its message ends the sentence "... cannot be served:"."""


def trace(
    folder: Path, options: ModelOptions, quantization: QuantizationConfig = UNQUANTIZED
) -> FallbackSpec:
    stored = read_json(folder / "config.json")
    try:
        return _describe(folder, stored, options, quantization)
    except StartError:
        raise
    except _UnservableError as error:
        reason = str(error)
    except Exception as error:
        reason = f"transformers fails on it ({_one_line(error)})"
    raise StartError(f"This {stored['model_type']} model cannot be served: {reason}.")


def _describe(
    folder: Path, stored: dict[str, Any], options: ModelOptions, quantization: QuantizationConfig
) -> FallbackSpec:
    if stored["model_type"] in transformers.CONFIG_MAPPING:
        # Phi-3 and others still ship their first code, which bypasses the attention interface.
        options = replace(options, trusts_remote_code=False)
    elif not stored.get("auto_map"):
        raise _UnservableError(f"transformers {transformers.__version__} does not know it")
    elif not options.trusts_remote_code:
        raise _UnservableError("it runs code of its own, which needs --trust-remote-code")
    is_trusted = options.trusts_remote_code
    config = interface.read_config(folder, is_trusted)
    if config.is_encoder_decoder:
        raise _UnservableError("it is an encoder-decoder, and only decoders are served")
    if not (type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or stored.get("auto_map")):
        raise _UnservableError("it is not a decoder that generates text")
    text = config.get_text_config()
    max_positions = _max_positions(text)
    model = _build(config, is_trusted)
    calls = _record_calls(model)
    layers = tuple(
        _describe_layer(call, text, max_positions)
        for call in calls
        if isinstance(call, AttentionCall)
    )
    if not is_trusted:  # otherwise the model's own code is what runs
        _require_stock_model(stored, model, max_positions)
    spec = FallbackSpec(
        model_type=stored["model_type"],
        vocab_size=model.get_output_embeddings().weight.shape[0],
        max_positions=max_positions,
        dtype=str(config.dtype or "float32").removeprefix("torch."),
        options=options,
        quantization=quantization,
        overflows_float16=stored["model_type"] in _OVERFLOW_FLOAT16,
        layers=layers,
        modules={},
        vocabulary=None,
        replicated_parameters=_count(model.parameters()),
    )
    spec = _with_replacements(model, spec, calls)
    _require_quantizable(model, spec)
    return spec


def _with_replacements(model: Any, spec: FallbackSpec, calls: list[_Call]) -> FallbackSpec:
    """Some models reach into a module for its weights. Then transformers keeps more, or all."""
    module_calls, layers = [call for call in calls if isinstance(call, ModuleCall)], count()
    order = [call.name if isinstance(call, ModuleCall) else next(layers) for call in calls]
    modules = survey.find_modules(model, module_calls)
    matrices = {
        each
        for module in (model.get_submodule(call.name) for call in module_calls)
        for each in module.parameters(recurse=False)
        if each.dim() > 1 and not isinstance(module, torch.nn.Embedding)
    }
    for vocabulary in dict.fromkeys([survey.find_vocabulary(model, module_calls), None]):
        replaced = {each for name in modules for each in model.get_submodule(name).parameters()}
        if vocabulary:
            replaced |= {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        tried = replace(
            spec,
            modules=modules,
            vocabulary=vocabulary,
            replicated_parameters=spec.replicated_parameters - _count(replaced),
            computes_in_torch=_count(matrices - replaced) > _SMALL_SHARE * _count(matrices),
        )
        with suppress(Exception):
            return splitting.split(model, tried, order)
    return spec


def _count(weights: Iterable[Tensor]) -> int:
    return sum(each.numel() for each in weights)


def _require_quantizable(model: Any, spec: FallbackSpec) -> None:
    quantization = spec.quantization
    if quantization.formats and not spec.modules:
        raise _UnservableError(
            f"{quantization.method} weights need Plimsoll's linear layers, "
            "and it does not run with those in place of its own"
        )
    for name, module in model.named_modules():
        is_kept = survey.holds_experts(module) and name not in spec.modules
        if is_kept and not quantization.is_at_load and quantization.format_of(f"{name}.0.up_proj"):
            raise _UnservableError(
                f"its experts ({name}) are not plain gated ones, so transformers runs them, "
                f"and cannot do so with {quantization.method} weights"
            )


def _describe_layer(call: AttentionCall, config: Any, max_positions: int) -> FallbackLayer:
    window = _window(call)
    _, query_heads, _, head_size = call.query.shape
    if call.key.shape != call.value.shape or call.key.shape[3] != head_size or head_size % 2:
        raise _UnservableError("its queries, keys and values are not of one even size")
    mlp_size = getattr(config, "intermediate_size", None)
    return FallbackLayer(
        hidden_size=config.hidden_size,
        intermediate_size=mlp_size if isinstance(mlp_size, int) else 4 * config.hidden_size,
        query_heads=query_heads,
        kv_heads=call.key.shape[1],
        head_size=head_size,
        scale=float(call.options.get("scaling") or head_size**-0.5),
        window=window if window < max_positions else 0,
        softcap=call.options.get("softcap") or 0,
    )


def _require_stock_model(stored: dict[str, Any], model: Any, max_positions: int) -> None:
    """transformers picks its class by `model_type`, and ignores keys that the class never reads."""
    module = inspect.getmodule(model)
    generating = [
        name
        for name, kind in inspect.getmembers(module, inspect.isclass)
        if issubclass(kind, transformers.PreTrainedModel) and kind.can_generate()
    ]
    unsupported.refuse_other_classes(stored, [type(model).__name__, *generating])

    # A class cannot read a key that its source never names.
    text = model.config.get_text_config()
    parts = model, interface.find_decoder(model), model.config, text
    source = "".join(Path(inspect.getfile(type(part))).read_text("utf-8") for part in parts)
    words = set(re.findall(r"\w+", source))
    for section in stored, _section(stored, "text_config"):
        keys = {**unsupported.ANY_MODEL, **unsupported.FALLBACK_ONLY}
        window = section.get("sliding_window")
        is_narrow = isinstance(window, int) and 0 < window < max_positions
        if is_narrow and section.get("use_sliding_window") in (None, True):
            keys["sliding_window"] = ()
        ropes = (_section(section, key) for key in ("rope_parameters", "rope_scaling"))
        for settings in section, *ropes:
            unsupported.refuse_unread_keys(settings, keys, is_read=words.__contains__)


def _section(values: dict[str, Any], key: str) -> dict[str, Any]:
    section = values.get(key)
    return section if isinstance(section, dict) else {}


def _max_positions(config: Any) -> int:
    """Some rotary types switch with the longest sequence in a batch. Stay below that length."""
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
    decoder = interface.find_decoder(model)
    for name, module in list(decoder.named_modules()):
        if isinstance(module, torch.nn.Conv1d):
            raise _UnservableError(f"it has state-space or convolution layers ({name})")
        if getattr(module, "rope_type", None) == "longrope":
            decoder.set_submodule(name, _default_rotary_like(module))
    return model


def _default_rotary_like(module: Any) -> Any:
    """Up to transformers 5.17, longrope reads the positions, which have no values in a trace."""
    config = copy.deepcopy(module.config)
    config.rope_parameters["rope_type"] = "default"
    with torch.device("meta"):
        return type(module)(config)


def _record_calls(model: Any) -> list[_Call]:
    """In order, the calls of attention and of the modules that have weights."""
    calls: list[_Call] = []

    def record(call: AttentionCall) -> Tensor:
        calls.append(call)
        _, heads, rows, _ = call.query.shape
        return call.query.new_empty(1, rows, heads, call.value.shape[3])

    def record_module(name: str, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append(ModuleCall(name, args, kwargs))

    def has_attended() -> bool:
        return any(isinstance(call, AttentionCall) for call in calls)

    ones = torch.ones(1, survey.TRACED_ROWS, dtype=torch.long, device="meta")
    try:
        with interface.use_attention(record), torch.no_grad(), ExitStack() as hooks:
            for name, module in model.named_modules():
                if list(module.parameters(recurse=False)):
                    hook = partial(record_module, name)
                    hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            model.eval()(input_ids=ones, position_ids=ones, attention_mask=ones, use_cache=False)
    except Exception as error:
        if has_attended():
            raise
        raise _UnservableError(f"{_OWN_ATTENTION} ({_one_line(error)})") from None
    if not has_attended():
        raise _UnservableError(_OWN_ATTENTION)
    return calls


def _window(call: AttentionCall) -> int:
    """From the mask and not from `sliding_window`, as in transformers' eager attention."""
    for name, value in call.options.items():
        is_set = isinstance(value, Tensor) or value
        if is_set and name not in _KNOWN_OPTIONS | _IGNORED_OPTIONS:
            raise _UnservableError(f"its attention takes {name}, which Plimsoll's does not")
    if not (isinstance(call.mask, Mask) and call.mask.is_causal):
        raise _UnservableError("its attention is not causal, with or without a sliding window")
    return call.mask.window


def _one_line(error: Exception) -> str:
    return " ".join(describe(error).split()).rstrip(".")
