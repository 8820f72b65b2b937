"""What `plan` counts from the spec, against the tensors that loaded shards hold."""

import gc
from dataclasses import replace
from types import FunctionType, ModuleType

import pytest
import torch

from plimsoll_shard.devices.device import open_device
from plimsoll_shard.distributed.group import Group
from plimsoll_shard.layers.workspace import Workspace
from plimsoll_shard.memory import estimate
from plimsoll_shard.models.loading import load_model
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.runner import Runner
from plimsoll_shard.spec.model import ModelOptions
from plimsoll_shard.spec.partition import Rank
from tests.support.adapters import save_adapter, spec_with
from tests.support.checkpoints import save_tiny
from tests.support.formats import FORMATS, GROUPED, save_format
from tests.support.local_shard import shard_config
from tests.support.quantized import save_quantized

SHAPE = {"hidden_size": 384, "num_attention_heads": 6, "head_dim": 64, "intermediate_size": 512}
WINDOWS = {"layer_types": ["sliding_attention"] * 2 + ["full_attention"], "num_hidden_layers": 3}
MODELS = {
    "dense": lambda folder: save_tiny(folder, "llama", **SHAPE),
    "experts": lambda folder: save_tiny(folder, "mixtral", **SHAPE),
    "quantized": lambda folder: save_quantized(MODELS["dense"](folder / "a"), folder / "b"),
    "windows": lambda folder: save_tiny(folder, "gemma3_text", **SHAPE | WINDOWS),
}
PAGES, CONTEXT = 12, 1000


def reachable(root):
    """Every object that `root` keeps alive, apart from code and its globals."""
    found, pending = {}, [root]
    while pending:
        each = pending.pop()
        if id(each) not in found and not isinstance(each, type | ModuleType):
            found[id(each)] = each
            is_function = isinstance(each, FunctionType)
            pending += (each.__closure__ or ()) if is_function else gc.get_referents(each)
    return found.values()


def tensor_bytes(root):
    """The memory that its tensors cover. Some overlap, and some are parts of one allocation."""
    tensors = [each for each in reachable(root) if torch.is_tensor(each) and each.numel()]
    total = covered = 0
    for tensor in sorted(tensors, key=torch.Tensor.data_ptr):
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        start, stop = tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize
        total, covered = total + max(0, stop - max(start, covered)), max(covered, stop)
    return total


def load_rank(config):
    device, group = open_device(config), Group(torch.device("cpu"))
    group.rank, group.size = config.rank, config.shard_count  # loading needs no collectives
    kernels = device.create_kernels()
    model = load_model(config.folder, config.spec, kernels, group)
    del kernels.packer._free  # it is address space for more weights, which takes no memory
    workspaces = [each for each in reachable(model) if isinstance(each, Workspace)]
    weights = tensor_bytes(model) - tensor_bytes([kernels, workspaces])
    return weights + kernels.saved_weight_bytes, model, kernels, device, group


def measure_rank(config):
    """The bytes of its weights, of its workspace, and of its pool with the tables and history."""
    weights, model, kernels, device, group = load_rank(config)
    runner = Runner(model, kernels, device, group, config)
    loaded = tensor_bytes(runner)
    runner.use_pool(device.allocate(PAGES * runner.layout.page_bytes), device.allocate(0), CONTEXT)
    return weights, loaded - weights, tensor_bytes(runner) - loaded


@pytest.mark.parametrize("name", MODELS)
def test_the_estimate_is_what_the_shards_hold(tmp_path, monkeypatch, name):
    # Only a running step takes these two.
    monkeypatch.setattr(estimate, "_STEP_BYTES", 0)
    monkeypatch.setattr(estimate.sampling, "listed_logprob_bytes", lambda _: 0)
    config = shard_config(MODELS[name](tmp_path), step_tokens=2048)
    for shards in 1, 2:
        ranks = [replace(config, rank=rank, shard_count=shards) for rank in range(shards)]
        weights, workspace, pool = map(sum, zip(*map(measure_rank, ranks), strict=True))
        budget = estimate.estimate_cpu_shards(
            config.spec, config.dtype, shards, config.demand, config.host_limit
        )
        assert budget.terms["weights"] == pytest.approx(weights, rel=0.02)
        assert budget.terms["scratch"] == pytest.approx(workspace, rel=0.02)
        assert PAGES * budget.page_bytes + budget.context_bytes(CONTEXT) == pool


def test_the_estimate_of_adapters(tmp_path):
    base, vocabulary = MODELS["dense"](tmp_path / "base"), ["embed_tokens", "lm_head", "v_proj"]
    adapters = [
        save_adapter(tmp_path / "a", base, r=40),
        save_adapter(tmp_path / "b", base, target_modules=vocabulary),
    ]
    plain = shard_config(base, step_tokens=2048)
    for shards in 1, 2:
        held, counted = [], []
        for config in plain, replace(plain, spec=spec_with(base, adapters)):
            ranks = [replace(config, rank=rank, shard_count=shards) for rank in range(shards)]
            held.append(torch.tensor([*map(measure_rank, ranks)]).sum(0))
            limits = config.dtype, shards, config.demand, config.host_limit
            counted.append(estimate.estimate_cpu_shards(config.spec, *limits).terms)
        weights, workspace, _ = (held[1] - held[0]).tolist()
        assert "adapters" not in counted[0]
        assert counted[1]["adapters"] == pytest.approx(weights, rel=0.02)
        assert workspace <= counted[1]["scratch"] - counted[0]["scratch"] <= 1.3 * workspace


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """In bfloat16, with a dense layer and a layer of experts."""
    experts = {"num_experts": 32, "moe_intermediate_size": 512, "mlp_only_layers": [0]}
    shape = SHAPE | experts | {"num_key_value_heads": 2, "vocab_size": 128, "dtype": "bfloat16"}
    return save_tiny(tmp_path_factory.mktemp("mixture"), "qwen3_moe", **shape)


@pytest.mark.parametrize("name", [*FORMATS, *GROUPED])
def test_each_format_is_sized_within_a_hundredth(mixture, tmp_path, name):
    config = shard_config(save_format(mixture, tmp_path / "packed", name), dtype="bfloat16")
    for rank in Rank(0, 1), Rank(1, 2):
        loaded, *_ = load_rank(replace(config, rank=rank.index, shard_count=rank.world_size))
        assert config.spec.cpu_weight_bytes(rank, config.dtype) == pytest.approx(loaded, rel=0.01)


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_the_estimate_is_the_size_before_and_after_compression(tmp_path, quantize, is_tied):
    shape = SHAPE | {"vocab_size": 4096, "dtype": "bfloat16", "tie_word_embeddings": is_tied}
    folder = save_tiny(tmp_path, "llama", **shape)
    spec = read_spec(folder, ModelOptions(quantize=quantize))
    config = shard_config(folder, dtype="bfloat16", spec=spec)
    loaded, _, kernels, *_ = load_rank(config)
    assert spec.cpu_weight_bytes(Rank(), "bfloat16") == pytest.approx(loaded, rel=0.01)
    has_floats = quantize != "int4" or not is_tied
    assert (kernels.saved_weight_bytes > 0) == (has_floats and "portable" not in kernels.name)
    if "portable" not in kernels.name:
        limits = "bfloat16", 1, config.demand, config.host_limit
        planned = estimate.estimate_cpu_shards(spec, *limits, can_compress=True).terms["weights"]
        assert planned == pytest.approx(loaded - kernels.saved_weight_bytes, rel=0.02)
