"""The rotary settings, and the context that they allow. This does not load torch."""

import math
from dataclasses import dataclass, field

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.config_file import Config

_ORIGINAL = "original_max_position_embeddings"
_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL),
    "yarn": ("factor", _ORIGINAL, "beta_fast", "beta_slow"),
}


@dataclass(frozen=True)
class Rope:
    theta: float
    kind: str = "default"
    scaling: dict[str, float] = field(default_factory=dict)


def read_rope(config: Config, kind: str | None, factor: float | None) -> tuple[Rope, int]:
    """Also return the longest context. `kind` and `factor` are the user's, and win."""
    positions = config.count("max_position_embeddings", 2048)
    # transformers 5 gathers the rotary settings in one place; before, they were in two.
    gathered = config.section("rope_parameters")
    own = config.section("rope_scaling") or gathered
    defaults = {_ORIGINAL: positions, "beta_fast": 32, "beta_slow": 1}
    settings = Config(defaults | config | own)
    settings.allow("partial_rotary_factor", (1,))
    settings.allow("rope_interleaved", (False,))
    # vLLM reads the first two, and Ministral 3 the third.
    settings.allow("rope_dim")
    settings.allow("use_fope", (False,))
    settings.allow("llama_4_scaling_beta", (0,))
    if any(isinstance(value, dict) for value in own.values()):
        key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        raise config.complaint(key, "but all layers must have the same rotary settings")
    if _ORIGINAL in config:  # as in transformers, this one wins over the one in the section
        settings[_ORIGINAL] = config[_ORIGINAL]
    # Adding rope_scaling to a newer file, as Qwen's instructions say, must not lose its base.
    theta = settings.number("rope_theta", gathered.number("rope_theta", 10_000))
    original = settings.count(_ORIGINAL)

    if kind or factor:
        kind, factor = kind or "linear", factor or 1
        settings = Config(defaults | {_ORIGINAL: original, "factor": factor})
        positions = int(original * factor)
    else:
        named = settings.get("rope_type") or settings.get("type")
        if not named and own.get("factor", 1) != 1:
            raise own.complaint("factor", "but gives no rope_type to say how to scale by it")
        kind = str(named or "default")
    if kind not in _KEYS:
        raise StartError(
            f"config.json asks for the rotary type {kind!r}, which Plimsoll does not implement. "
            f"Supported: {', '.join(_KEYS)}. --rope-factor 1 serves the model without scaling."
        )
    if kind == "yarn":
        settings.setdefault("factor", positions / original)
    scaling = {key: settings.number(key) for key in _KEYS[kind]}
    if kind == "yarn":
        settings.allow("extrapolation_factor", (1,))
        settings.allow("apply_yarn_scaling", (True,))
        # attn_factor is from YaRN's own code. DeepSeek-R1-0528-Qwen3-8B cancels the gain with it.
        gain = _yarn_gain(settings) * settings.number("attn_factor", 1)
        scaling["attention_factor"] = settings.number("attention_factor", gain)
        scaling["truncate"] = settings.switch("truncate", True)
        # Qwen's instructions add YaRN, and leave max_position_embeddings as it was.
        positions = max(positions, int(original * scaling["factor"]))
    return Rope(theta, kind, scaling), positions


def _yarn_gain(settings: Config) -> float:
    growth = 0.1 * math.log(max(settings.number("factor"), 1))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        above, below = settings.number("mscale"), settings.number("mscale_all_dim")
        return (1 + above * growth) / (1 + below * growth)
    return 1 + growth
