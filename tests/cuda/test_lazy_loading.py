"""CUDA takes memory for a kernel at its first launch, so warmup launches all that serving can."""

import pytest
import torch

from plimsoll_shard.config import Demand
from plimsoll_shard.kernels.cuda import cublas
from tests.cuda.traced_shard import serve_one_prompt, serve_random_traffic
from tests.support.adapters import save_adapter
from tests.support.checkpoints import save_tiny
from tests.support.families import DISTINCT, save_family
from tests.support.formats import save_format
from tests.support.quantized import save_quantized
from tests.support.vision import save_vision_model


def soak(*values):
    return [pytest.param(each, marks=pytest.mark.soak) for each in values]


def save_one_layer(folder):
    return save_tiny(folder, "llama", num_hidden_layers=1)


def save_fp8(folder):
    """With biases, and in the shapes that torch's FP8 matmul takes."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "max_position_embeddings": 4096}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    source = save_tiny(folder / "source", "qwen2", num_hidden_layers=1, **sizes | heads)
    return save_format(source, folder / "fp8", "fp8 by tensor")


def save_vision(folder):
    return save_vision_model(folder, "qwen3_vl")


@pytest.fixture
def check(compiler):
    def run(folder, *plan_fields, **options):
        """The traffic must have had plans with these fields."""
        traffic = compiler.submit(serve_random_traffic, folder, **options).result()
        assert traffic["later"] == []
        assert traffic["synchronisations"] == 0
        assert traffic["warmed"] > 100
        assert traffic["sizes"] > 20
        assert traffic["served"] >= {"prompt_scorings", "drafts", *plan_fields}
        return traffic

    return run


@pytest.mark.parametrize("family", ["mixtral", *soak("llama", "gemma3_text")])
def test_quantized_weights(check, tmp_path, family):
    windows = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
    changes = windows if family == "gemma3_text" else {}
    source = save_tiny(tmp_path / "source", family, intermediate_size=96, **changes)
    # Swapping copies whole pages, so it is the same for every family.
    folder = save_quantized(source, tmp_path / "gptq", reorders=True, group_size=24)
    traffic = check(folder, "swap_in")
    assert traffic["mixed_steps"] > 20
    assert traffic["eager_steps"] == 0


def test_fp8_weights_and_activations(check, tmp_path):
    traffic = check(save_fp8(tmp_path))
    assert "aten._scaled_mm_v2.default" in traffic["kernels"]


@pytest.mark.parametrize(
    ("save", "demand", "length"),
    [
        pytest.param(save_one_layer, Demand(128, 8, 700, 700), 400, id="a whole chunk is scored"),
        pytest.param(save_fp8, Demand(2200, 2, 2100, 2100), 2049, id="one row past a slice"),
        pytest.param(save_vision, Demand(64, 1, 200, 200), 3, id="an image in a batch of one"),
    ],
)
def test_one_prompt_at_the_edge_of_what_warmup_ran(compiler, tmp_path, save, demand, length):
    assert compiler.submit(serve_one_prompt, save(tmp_path), demand, length).result() == []


@pytest.mark.parametrize("name", soak(*DISTINCT))
def test_a_family(check, tmp_path, name):
    check(save_family(tmp_path, name), seed=name)


def test_a_latent_cache_and_a_draft_model_with_a_state(check, tmp_path):
    draft = save_family(tmp_path / "draft", "qwen3_5_moe", vocab_size=512)
    folder = save_family(tmp_path / "model", "deepseek_v3")
    check(folder, "draft_prefills", "draft_starts", draft=draft)


@pytest.mark.soak
def test_the_fallback_with_a_router_of_its_own(check, tmp_path):
    check(save_tiny(tmp_path, "olmoe", num_experts=3, num_experts_per_tok=2))


@pytest.mark.parametrize("name", soak("qwen3_vl", "smolvlm", "qwen3_5"))
def test_images_and_adapters(check, tmp_path, name):
    base = save_vision_model(tmp_path / "base", name)
    targets = r".*(text_model|language_model)\..*(q_proj|up_proj|down_proj|embed_tokens)|lm_head"
    adapter = save_adapter(tmp_path / "adapter", base, target_modules=targets)
    check(base, "tiles", "image_rows", adapters=[adapter])


@pytest.mark.parametrize(("batch", "has_bias"), [((), False), ((), True), ((2,), False)])
def test_a_large_matmul_is_split_into_sizes_that_have_run(monkeypatch, batch, has_bias):
    sizes, matmul = [], cublas._matmul
    monkeypatch.setattr(cublas, "_MAX_ARBITRARY_ROWS", 4)
    monkeypatch.setattr(cublas, "_matmul", lambda *x: (sizes.append(x[0].shape[-2]), matmul(*x)))
    x, weight, bias = torch.randn(*batch, 14, 8), torch.randn(*batch, 4, 8), torch.randn(4)
    multiply, expected = cublas.Cublas(), x @ weight.mT + bias * has_bias

    def sizes_for(rows):
        sizes.clear()
        out = torch.zeros_like(expected)
        multiply(x[..., :rows, :], weight, bias if has_bias else None, out[..., :rows, :])
        torch.testing.assert_close(out[..., :rows, :], expected[..., :rows, :])
        assert not out[..., rows:, :].any()
        return list(sizes)

    assert set(sizes_for(14)) == {1, 2, 3, 4, 8, 12}
    assert list(map(sizes_for, (3, 4, 5, 8, 11, 14))) == [[3], [4], [4, 1], [8], [8, 3], [12, 2]]
