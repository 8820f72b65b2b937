"""The fallback on Plimsoll's linear layers and experts: on several shards, and quantized."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.modernbert_decoder import modeling_modernbert_decoder
from transformers.models.olmoe.modeling_olmoe import OlmoeExperts
from transformers.models.phi.modeling_phi import PhiMLP

from plimsoll_launcher.hub.draft import read_draft
from plimsoll_proto.errors import StartError
from plimsoll_proto.sizes import MIB
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.fallback import FallbackExperts, FallbackLinear, Units
from plimsoll_shard.spec.model import ModelOptions
from plimsoll_shard.spec.partition import all_ranks
from tests.support.checkpoints import VOCAB_SIZE, edit_json, edit_tensors, save_tiny
from tests.support.formats import FORMATS, GROUPED, save_format
from tests.support.local_shard import LocalShard, logprob_error, shard_config
from tests.support.oracle import Oracle, random_prompt
from tests.support.quantized import pack, round_to_groups, save_copy
from tests.support.ranks import check_logprobs, measure_loading

MIXTURE = {"num_experts": 5, "num_experts_per_tok": 2}
# It has dense layers, experts, shared experts, and biases.
QWEN2_MOE = MIXTURE | {"moe_intermediate_size": 96, "shared_expert_intermediate_size": 96}
QWEN2_MOE |= {"hidden_size": 192, "num_attention_heads": 6, "num_key_value_heads": 2}
QWEN2_MOE |= {"intermediate_size": 160, "mlp_only_layers": [0], "initializer_range": 0.1}


def summed(spec):
    """The linear layers that cost an all-reduce."""
    linears = {name: x for name, x in spec.modules.items() if isinstance(x, FallbackLinear)}
    return {name.rpartition(".")[2] for name, each in linears.items() if not each.output_runs}


def read_config(folder, model_type, options=None, **settings):
    AutoConfig.for_model(model_type, num_hidden_layers=2, **settings).save_pretrained(folder)
    return read_spec(folder, options)


@pytest.mark.parametrize(
    ("model_type", "settings", "shards"),
    [
        # Fused, transposed and with biases. The two shards have 5 heads and 4.
        ("gpt2", {}, 2),
        # Q, K and V are fused head by head, and the checkpoint has another name for the LM head.
        ("gpt_neox", {}, 2),
        # Gate and up are fused. Two of the shards hold the same KV head.
        (
            "glm4",
            {"pad_token_id": 0, "head_dim": 16, "num_attention_heads": 6}
            | {"num_key_value_heads": 2},
            3,
        ),
        # Its norms are over all heads at once, and it has experts.
        ("olmoe", MIXTURE, 3),
        # It has norms over all heads after attention, and over all channels of its MLP.
        ("bitnet", {}, 2),
    ],
)
def test_several_shards(tmp_path, model_type, settings, shards):
    folder = save_tiny(tmp_path, model_type, **settings)
    check_logprobs(folder, Oracle(folder), shards=shards)


@pytest.mark.parametrize(
    ("model_type", "expected", "gathers_heads"),
    [
        ("gpt2", {"c_proj"}, False),
        ("gpt_neox", {"dense", "dense_4h_to_h"}, False),
        ("falcon", {"dense", "dense_4h_to_h"}, False),
        ("glm4", {"o_proj", "down_proj"}, False),
        ("olmo2", {"q_proj", "k_proj", "o_proj", "down_proj"}, False),
        ("bitnet", {"o_proj", "gate_proj", "up_proj", "down_proj"}, True),
    ],
)
def test_only_results_that_are_read_whole_are_all_reduced(
    tmp_path, model_type, expected, gathers_heads
):
    spec = read_config(tmp_path, model_type)
    assert (summed(spec), spec.layers[0].gathers_heads) == (expected, gathers_heads)


def test_splitting_what_a_norm_reads_whole_would_be_wrong(tmp_path):
    folder = save_tiny(tmp_path, "olmo2")
    spec, name = read_spec(folder), "model.layers.0.self_attn.q_proj"
    split = replace(spec.modules[name], output_runs=(spec.layers[0].queries,))
    with pytest.raises(AssertionError, match="logprobs differ"):
        check_logprobs(
            folder, Oracle(folder), shards=2, changes={"modules": spec.modules | {name: split}}
        )


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x.roll(1, -1),
        lambda x: torch.cat([x[..., -1:], x[..., 1:]], -1),
        lambda x: x * (x.argmax(-1, keepdim=True) % 2),  # no NaN comes out of this one
    ],
)
def test_an_mlp_that_mixes_its_channels_gets_them_all(tmp_path, monkeypatch, mix):
    assert read_config(tmp_path, "phi").modules["model.layers.0.mlp.fc1"].output_runs == (
        Units(8192),
    )
    monkeypatch.setattr(PhiMLP, "forward", lambda self, x: self.fc2(mix(self.fc1(x))))
    assert summed(read_spec(tmp_path)) == {"dense", "fc1", "fc2"}


def test_a_model_that_reaches_for_a_layers_weight_keeps_its_own_layers(tmp_path, monkeypatch):
    def forward(self, x):
        return self.fc2(self.fc1(x)) + F.linear(x, self.fc1.weight)[..., :1]

    monkeypatch.setattr(PhiMLP, "forward", forward)
    folder = save_tiny(tmp_path, "phi")
    assert not read_spec(folder).modules
    check_logprobs(folder, Oracle(folder))
    with pytest.raises(StartError, match="int8 weights need Plimsoll's linear layers"):
        read_spec(folder, ModelOptions(quantize="int8"))
    # A draft model is quantized unasked, so there it stays in floats.
    source = SimpleNamespace(locate_config=lambda: folder)
    assert not read_draft(source, ModelOptions(), on_gpu=False).spec.quantization.formats


@pytest.mark.parametrize(
    ("factor", "is_replaced"),
    [(lambda weight: weight.shape[-1] / 100, True), (lambda weight: weight.norm() / 10, False)],
    ids=["shape", "norm"],
)
def test_a_model_that_scales_by_a_layers_weight(tmp_path, monkeypatch, factor, is_replaced):
    monkeypatch.setattr(
        PhiMLP, "forward", lambda self, x: self.fc2(self.fc1(x)) * factor(self.fc1.weight)
    )
    folder = save_tiny(tmp_path, "phi")
    check_logprobs(folder, Oracle(folder), lengths=(9,))
    assert bool(read_spec(folder).modules) == is_replaced


def test_layers_between_the_decoder_and_the_lm_head_are_computed_whole(tmp_path, monkeypatch):
    def build(config):
        first, second = (torch.nn.Linear(config.hidden_size, config.hidden_size) for _ in range(2))
        return torch.nn.Sequential(first, torch.nn.LayerNorm(config.hidden_size), second)

    monkeypatch.setattr(modeling_modernbert_decoder, "ModernBertDecoderPredictionHead", build)
    modules = read_config(tmp_path, "modernbert-decoder").modules
    assert not modules["lm_head.0"].output_runs  # the norm reads all of it


@pytest.mark.parametrize(
    ("name", "ours"),
    [("silu", "silu"), ("gelu", "gelu"), ("gelu_new", "gelu_tanh"), ("mish", None)],
)
def test_experts_are_fused_if_their_activation_is_one_of_ours(tmp_path, name, ours):
    modules = read_config(tmp_path, "olmoe", hidden_act=name).modules.values()
    found = {each.activation for each in modules if isinstance(each, FallbackExperts)}
    assert found == ({ours} if ours else set())


@pytest.mark.parametrize(("activation", "threads"), [("silu", 1), ("mish", 2)])
def test_torch_gets_threads_only_if_it_runs_large_matmuls(tmp_path, activation, threads):
    LocalShard(save_tiny(tmp_path, "olmoe", hidden_act=activation, **MIXTURE))
    assert torch.get_num_threads() == threads


def test_experts_that_clamp_are_not_fused(tmp_path, monkeypatch):
    forward = OlmoeExperts.forward
    monkeypatch.setattr(
        OlmoeExperts, "forward", lambda self, x, *rest: forward(self, x.clamp(max=1e3), *rest)
    )
    assert "model.layers.0.mlp.experts" not in read_config(tmp_path, "olmoe").modules


def test_other_experts_are_replicated_and_cannot_be_quantized(tmp_path):
    folder = save_tiny(tmp_path, "olmoe", hidden_act="mish", **MIXTURE)
    assert read_spec(folder).replicated_parameters > 2 * 5 * 3 * 72 * 101
    check_logprobs(folder, Oracle(folder), shards=2)
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(StartError, match=r"cannot be served: its experts .* fp8 weights"):
        read_spec(folder)


def test_experts_that_are_stored_as_one_tensor(tmp_path):
    source = save_tiny(tmp_path / "source", "qwen2_moe", save_original_format=False, **QWEN2_MOE)
    check_logprobs(source, Oracle(source))
    folder = save_format(source, tmp_path / "packed", "fp8 by block", tmp_path / "twin")
    check_logprobs(folder, Oracle(tmp_path / "twin"))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("source"), "qwen2_moe", **QWEN2_MOE)


@pytest.mark.parametrize(
    ("name", "shards"),
    [*((name, 1) for name in FORMATS), ("int4 asymmetric in activation order", 2)],
)
def test_every_format(source, tmp_path, name, shards):
    folder = save_format(source, tmp_path / "packed", name, tmp_path / "twin")
    check_logprobs(folder, Oracle(tmp_path / "twin"), lengths=(33,), shards=shards)


@pytest.mark.parametrize("name", GROUPED)
def test_gptq_and_awq_with_a_quantized_router(tmp_path, name):
    shape = {"hidden_size": 144, "intermediate_size": 96, "initializer_range": 0.1}
    source = save_tiny(tmp_path / "source", "olmoe", **shape, **MIXTURE | {"num_experts": 8})
    folder, twin = (
        save_format(source, tmp_path / "packed", name, tmp_path / "twin"),
        tmp_path / "twin",
    )
    router, groups = "model.layers.0.mlp.gate", torch.arange(144) // 64
    weight = load_file(folder / "model.safetensors")[f"{router}.weight"]
    codes, scales, zeros = round_to_groups(weight, 4, groups)
    packed = pack(name, 4, 64, codes, scales, zeros, groups).items()
    edit_tensors(folder, {f"{router}.{key}": each.contiguous() for key, each in packed})
    edit_tensors(folder, {f"{router}.weight": None})
    edit_tensors(twin, {f"{router}.weight": (codes - zeros[:, groups]) * scales[:, groups].float()})
    check_logprobs(folder, Oracle(twin))


@pytest.mark.parametrize(
    ("model_type", "settings", "suffixes", "dim", "shards"),
    [
        ("gpt2", {}, ("c_attn.weight", "c_proj.weight", "c_fc.weight"), 0, 2),
        ("qwen2_moe", QWEN2_MOE, "_proj.weight", 1, 1),  # its routers are not rounded
    ],
)
def test_int8_at_load(tmp_path, model_type, settings, suffixes, dim, shards):
    folder = save_tiny(tmp_path / "source", model_type, **settings)
    tensors = load_file(folder / "model.safetensors")
    for name, weight in tensors.items():
        if name.endswith(suffixes):
            step = weight.abs().amax(dim=dim, keepdim=True) / 127
            tensors[name] = (weight / step).round() * step
    oracle = Oracle(save_copy(folder, tmp_path / "twin", tensors))
    check_logprobs(folder, oracle, shards=shards, options=ModelOptions(quantize="int8"))
    with pytest.raises(AssertionError, match="logprobs differ"):
        check_logprobs(folder, oracle)


def test_weights_that_transformers_has_to_convert(tmp_path):
    """Its checkpoint fuses matrices that its modules hold apart."""
    folder = save_tiny(tmp_path / "source", "hrm_text", head_dim=8, H_cycles=1, L_cycles=1)
    assert any("gqkv_proj" in name for name in load_file(folder / "model.safetensors"))
    assert read_spec(folder).modules
    check_logprobs(folder, Oracle(folder))
    packed = save_format(folder, tmp_path / "packed", "fp8 by tensor")
    with pytest.raises(StartError, match="is quantized, but transformers has to load it"):
        LocalShard(packed)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"model.layers.1.mlp.fc1.weight": None}, r"has no tensor .*1\.mlp\.fc1\.weight"),
        ({"model.layers.1.mlp.fc1.weight": torch.ones(7, 72)}, r"shape \(7, 72\), but"),
        ({"model.layers.1.mlp.fc1.extra": torch.ones(1)}, r"holds .*fc1\.extra"),
    ],
)
def test_loading_our_layers_is_strict(tmp_path, changes, complaint):
    edit_tensors(save_tiny(tmp_path, "phi"), changes)
    with pytest.raises(StartError, match=complaint):
        check_logprobs(tmp_path, Oracle(save_tiny(tmp_path / "whole", "phi")))


def test_bfloat16_errs_about_as_much_as_transformers_does(tmp_path):
    """Both round the result of every layer to it."""
    folder = save_tiny(tmp_path, "gemma", head_dim=16)
    ours, theirs = logprob_error(folder, random_prompt(400, VOCAB_SIZE), "bfloat16", "auto")
    assert ours < 1.15 * theirs


@pytest.mark.parametrize("model_type", ["gpt2", "gemma2", "olmoe", "phi"])
def test_the_shards_weights_add_up_to_the_models(tmp_path, model_type):
    spec = read_config(tmp_path, model_type)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    shares = [spec.weight_bytes(rank, "bfloat16") for rank in all_ranks(4)]
    copies = 3 * spec.replicated_bytes("bfloat16")
    assert sum(shares) - copies == pytest.approx(2 * model.num_parameters(), rel=1e-3)
    assert max(shares) < 0.26 * 2 * model.num_parameters() + copies / 3


def test_loading_holds_what_plan_counts_and_never_the_floats(tmp_path):
    shape = {"hidden_size": 1152, "intermediate_size": 8192, "num_hidden_layers": 4}
    folder = save_tiny(tmp_path, "olmo2", **shape)
    spec = read_spec(folder, ModelOptions(quantize="int8"))
    kept, peak = measure_loading(shard_config(folder, spec=spec))
    planned = spec.weight_bytes(all_ranks(1)[0], "float32")
    assert planned < kept <= peak < planned + 48 * MIB  # the floats are 500 MiB
