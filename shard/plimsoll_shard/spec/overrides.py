"""--hf-overrides: the user's changes to config.json. None of them may go unread."""

from collections.abc import Collection, Mapping
from typing import Any

from plimsoll_proto.errors import StartError

# transformers 4 and 5 have different names for the one section.
ROPE_SECTIONS = frozenset({"rope_scaling", "rope_parameters"})
_TEXT_MODEL_KEYS = {*ROPE_SECTIONS, "rope_theta", "max_position_embeddings", "sliding_window"}
_KEYS_OF_ANY_MODEL = {"architectures", "quantization_config", "original_max_position_embeddings"}
# These are read from the file itself, together with the tokenizer.
_TOKEN_KEYS = {"bos_token_id", "eos_token_id"}


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As in vLLM, a key replaces the file's value whole, but `text_config` is merged in depth."""
    outer, text = dict(overrides), config.get("text_config")
    if isinstance(text, Mapping):
        inner = outer.pop("text_config", {})
        if not isinstance(inner, Mapping):
            raise StartError("--hf-overrides has a text_config that is not a JSON object.")
        if misplaced := sorted(outer.keys() & (_TEXT_MODEL_KEYS | text.keys() - config.keys())):
            raise StartError(
                f"--hf-overrides sets {misplaced[0]}, which this model has under text_config. "
                f'Write {{"text_config": {{"{misplaced[0]}": ...}}}}.'
            )
        outer["text_config"] = _replaced(text, {k: _merged(text.get(k), inner[k]) for k in inner})
    elif "text_config" in outer:
        raise StartError(
            "--hf-overrides sets text_config, but this model has none. Give those keys directly."
        )
    return _replaced(config, outer)


def refuse_unread(
    config: Mapping[str, Any], overrides: Mapping[str, Any], unread: Collection[str]
) -> None:
    """`config` is the file's own. `unread` has the keys for which the family has no field."""
    text = config.get("text_config")
    if isinstance(text, Mapping):
        new = overrides.keys() - config.keys()
        new |= (overrides.get("text_config", {}).keys() - text.keys()) & set(unread)
    else:
        new = (overrides.keys() - config.keys()) & set(unread)
    if unknown := sorted(new - _TEXT_MODEL_KEYS - _KEYS_OF_ANY_MODEL):
        raise StartError(
            f"--hf-overrides sets {unknown[0]}, which is not in config.json, and which this model "
            "does not read."
        )


def _replaced(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    if keys := sorted(overrides.keys() & _TOKEN_KEYS):
        raise StartError(
            f"--hf-overrides cannot set {keys[0]}. End tokens go in --override-generation-config."
        )
    result = dict(config)
    theta = overrides.get("rope_theta")
    if overrides.keys() & ROPE_SECTIONS:
        # The file's section must not win under its other name, nor take the base with it.
        for name in ROPE_SECTIONS:
            section = result.pop(name, None)
            if isinstance(section, Mapping) and "rope_theta" in section:
                result["rope_theta"] = section["rope_theta"]
    elif theta is not None:
        for name in ROPE_SECTIONS:
            if isinstance(section := result.get(name), Mapping) and "rope_theta" in section:
                result[name] = {**section, "rope_theta": theta}
    return result | dict(overrides)


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {**old, **{key: _merged(old.get(key), value) for key, value in new.items()}}
    return new
