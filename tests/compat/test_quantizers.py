"""Checkpoints whose tensors were packed by AutoGPTQ and by Intel's AutoRound."""

import importlib
import sys
from types import ModuleType

import pytest
import torch

from tests.support.checkpoints import save_tiny
from tests.support.oracle import Oracle
from tests.support.quantized import pack, save_quantized
from tests.support.ranks import check_logprobs
from tests.support.server import ROOT

pytestmark = pytest.mark.compat

LIBRARIES = ROOT / ".compat" / "quantizers"


@pytest.fixture
def load(monkeypatch):
    """Import one module without running its packages, which need much that it does not."""

    def load(name):
        assert LIBRARIES.exists(), f"{LIBRARIES} is missing: run `make compat`"
        parts = name.split(".")
        for depth in range(1, len(parts)):
            package = ModuleType(".".join(parts[:depth]))
            package.__path__ = [str(LIBRARIES.joinpath(*parts[:depth]))]
            package.get_packing_device = lambda _: "cpu"
            monkeypatch.setitem(sys.modules, package.__name__, package)
        return importlib.import_module(name)

    return load


def makers_packer(load):
    def their_pack(method, bits, group_size, codes, scales, zeros, groups):
        outputs, inputs = codes.shape
        linear = torch.nn.Linear(inputs, outputs, bias=False)
        linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups].float()
        arguments = scales.float(), zeros.float()
        if method == "gptq":
            kind = load("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
            layer = kind(bits, group_size, inputs, outputs, bias=False)
            layer.pack(linear, *arguments, groups.int())
        elif method == "gptq_v2":
            load("auto_round.utils.bit_packing")
            kind = load("auto_round_extension.torch.qlinear_torch").QuantLinear
            layer = kind(bits, group_size, inputs, outputs, bias=False)
            layer.device = "cpu"
            layer.pack(linear, *arguments)
        else:
            load("auto_round.utils.bit_packing")
            kind = load("auto_round.export.export_to_awq.utils").WQLinear_GEMM
            layer = kind.from_linear(linear, bits, group_size, False, *(x.T for x in arguments))

        ours = pack(method, bits, group_size, codes, scales, zeros, groups)
        for name in "qweight", "qzeros":
            assert torch.equal(ours[name], getattr(layer, name))
        return layer.state_dict()

    return their_pack


@pytest.mark.parametrize(
    "how",
    [
        {"method": "gptq", "reorders": True},
        {"method": "gptq", "bits": 8, "group_size": 32},
        {"method": "gptq_v2"},
        {"method": "gptq_v2", "bits": 8},
        {"method": "awq", "group_size": 32},
    ],
    ids=str,
)
def test_the_makers_tensors_on_9_heads_and_2_shards(load, tmp_path, how):
    sizes = {"hidden_size": 288, "intermediate_size": 416, "initializer_range": 0.1}
    source, twin = save_tiny(tmp_path / "source", "llama", **sizes), tmp_path / "twin"
    folder = save_quantized(source, tmp_path / "packed", twin=twin, pack=makers_packer(load), **how)
    check_logprobs(folder, Oracle(twin), shards=2)
