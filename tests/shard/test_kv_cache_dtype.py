"""An 8-bit KV cache, against transformers with its keys and values rounded in the same way."""

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.model import ModelOptions
from tests.support.checkpoints import edit_json, edit_tensors, save_tiny
from tests.support.local_shard import request
from tests.support.oracle import Oracle, random_prompt
from tests.support.ranks import run_on_ranks

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
ONES = torch.ones(2, 2, 3)
# [layer, key or value, KV head]. Some are small enough to clamp.
SCALES = torch.tensor([0.004, 0.013, 0.3])[torch.arange(12) * 5 % 11 % 3].view(2, 2, 3)


def rounding_oracle(folder, dtype, scales):
    def attend(module, query, key, value, *arguments, **options):
        kind, own = getattr(torch, dtype), scales[module.layer_idx, :, :, None, None]
        largest = torch.finfo(kind).max
        key, value = (
            (each / scale).clamp(-largest, largest).to(kind).float() * scale
            for each, scale in zip((key, value), own, strict=True)
        )
        return sdpa_attention_forward(module, query, key, value, *arguments, **options)

    AttentionInterface.register("rounding", attend)
    AttentionMaskInterface.register("rounding", sdpa_mask)
    return Oracle(folder, attn_implementation="rounding")


def check(folder, dtype, scales, **settings):
    """A number close to a tie may round either way, so this compares the mean error."""
    oracle, exact = rounding_oracle(folder, dtype, scales), Oracle(folder)
    prompt = random_prompt(70, oracle.vocab_size)
    requests, options = (
        [request(prompt, 6, prompt_logprobs=True)],
        ModelOptions(kv_cache_dtype=dtype),
    )
    (sequence,) = run_on_ranks(folder, requests, options=options, context=160, **settings)
    ours = torch.tensor([*sequence.prompt_logprobs.logprobs, *sequence.logprobs.logprobs])
    error, unrounded_error = (
        (ours - torch.tensor(each.logprobs_of([*prompt, *sequence.output]))).abs().mean()
        for each in (oracle, exact)
    )
    assert error < unrounded_error / 20


def with_scales(folder, pattern, scales):
    tensors = {
        f"model.layers.{layer}.self_attn.{pattern.format(kind)}": scales[layer, index].clone()
        for layer in range(2)
        for index, kind in enumerate("kv")
    }
    edit_tensors(folder, tensors)
    return folder


@pytest.mark.parametrize(
    ("family", "dtype", "changes"),
    [
        ("llama", E5M2, {}),
        ("mistral", E4M3, {"sliding_window": 40}),
        ("gemma", E4M3, {"head_dim": 8}),
    ],
)
def test_without_scales(tmp_path, family, dtype, changes):
    check(save_tiny(tmp_path, family, **changes), dtype, ONES)


@pytest.mark.parametrize(("shards", "kernels"), [(1, "reference"), (2, "auto")])
def test_a_scale_for_each_head(tmp_path, shards, kernels):
    folder = with_scales(save_tiny(tmp_path, "llama"), "{}_scale", SCALES[..., None, None])
    check(folder, E4M3, SCALES, shards=shards, kernels=kernels)


@pytest.mark.parametrize("pattern", ["{}_scale", "{0}_proj.{0}_scale", "{}_proj.output_scale"])
def test_a_scale_for_each_layer_under_each_tools_name(tmp_path, pattern):
    folder = with_scales(save_tiny(tmp_path, "llama"), pattern, SCALES[..., 0])
    check(folder, E4M3, SCALES[..., :1])


def test_the_fallback_uses_the_scales_too(tmp_path):
    folder = with_scales(save_tiny(tmp_path, "gemma", head_dim=8), "attn.{}_scale", SCALES)
    check(folder, E4M3, SCALES)


def test_scales_are_only_for_the_type_that_they_were_made_for(tmp_path):
    folder = with_scales(save_tiny(tmp_path, "llama"), "{}_scale", SCALES)
    check(folder, E5M2, ONES)
    settings = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"type": "int"}}
    edit_json(folder / "config.json", quantization_config=settings)
    options = ModelOptions(kv_cache_dtype=E4M3)
    plain = save_tiny(tmp_path / "plain", "llama")
    ours, expected = (
        run_on_ranks(each, [request([5, 6, 7], 4)], options=options)[0].logprobs.logprobs
        for each in (folder, plain)
    )
    assert ours == expected


@pytest.mark.parametrize("scales", [SCALES * 0, SCALES[..., :2], SCALES * torch.inf])
def test_a_scale_that_cannot_be_right_is_named(tmp_path, scales):
    folder = with_scales(save_tiny(tmp_path, "llama"), "{}_scale", scales)
    with pytest.raises(StartError, match=r"layers\.0\.self_attn\.k_scale is neither"):
        run_on_ranks(folder, [], options=ModelOptions(kv_cache_dtype=E4M3))
