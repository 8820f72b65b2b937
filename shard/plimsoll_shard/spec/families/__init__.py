"""One file for each family of models."""

from pathlib import Path

from plimsoll_shard.spec.config_file import Config, read_json
from plimsoll_shard.spec.decoder import DecoderSpec, Residual
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.layers.mlp import Mlp
from plimsoll_shard.spec.layers.norm import RmsNorm
from plimsoll_shard.spec.layers.vocabulary import Vocabulary
from plimsoll_shard.spec.model import ModelOptions
from plimsoll_shard.spec.quantization import read_format
from plimsoll_shard.spec.rope import Rope


def read_family(folder: Path, options: ModelOptions) -> DecoderSpec | None:
    """None if the model is of no family here."""
    c = Config(read_json(folder / "config.json"))
    if c["model_type"] != "llama":
        return None
    hidden, heads = c["hidden_size"], c["num_attention_heads"]
    size = c.get("head_dim", hidden // heads)
    attention = Attention(
        hidden_size=hidden,
        query_heads=heads,
        kv_heads=c["num_key_value_heads"],
        head_size=size,
        rope=Rope(size, c.get("rope_theta") or c["rope_parameters"]["rope_theta"]),
    )
    first, second, final = (
        RmsNorm(name, hidden, c["rms_norm_eps"])
        for name in ("input_layernorm", "post_attention_layernorm", "norm")
    )
    mlp = Mlp(hidden_size=hidden, intermediate_size=c["intermediate_size"])
    return DecoderSpec(
        model_type="llama",
        vocab_size=c["vocab_size"],
        max_positions=c["max_position_embeddings"],
        dtype=c.get("dtype") or c["torch_dtype"],
        options=options,
        quantized=read_format(folder, c, options.quantize),
        vocabulary=Vocabulary(
            vocab_size=c["vocab_size"], hidden_size=hidden, is_tied=c["tie_word_embeddings"]
        ),
        layers=((Residual(first, attention), Residual(second, mlp)),) * c["num_hidden_layers"],
        final_norm=final,
    )
