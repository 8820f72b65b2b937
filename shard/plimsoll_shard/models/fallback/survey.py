"""Finds the modules of a model whose arithmetic Plimsoll's operations have."""

import copy
import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast, get_args

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from transformers.pytorch_utils import Conv1D

from plimsoll_shard.kernels.activation import activate
from plimsoll_shard.spec.fallback import (
    FallbackExperts,
    FallbackLinear,
    FallbackModule,
    FallbackVocabulary,
    Units,
)
from plimsoll_shard.spec.layers.mlp import Activation
from plimsoll_shard.spec.layers.vocabulary import Vocabulary

# How many tokens a model is traced with.
TRACED_ROWS = 5
# Rounding a router's weights changes which experts run, so routers stay as they are.
_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)(\.|$)")
# A narrower layer has next to no weights, and would limit the number of shards.
_FEWEST_INPUTS = 16


class ModuleCall(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def find_modules(model: Any, calls: Sequence[ModuleCall]) -> dict[str, FallbackModule]:
    """The linear layers, all row-parallel, and the experts. `calls` are of a traced step."""
    uses, head = _count_uses(model), model.get_output_embeddings()
    specs: dict[str, set[FallbackModule | None]] = defaultdict(set)
    for name, args, kwargs in calls:
        module = model.get_submodule(name)
        is_alone = all(uses[id(each)] == 1 for each in module.parameters())
        fits = is_alone and not kwargs and module is not head
        specs[name].add(
            _as_linear(name, module, args) or _as_experts(module, args) if fits else None
        )
    # A module that is called several times must be called alike.
    return {name: spec for name, each in specs.items() if len(each) == 1 and (spec := each.pop())}


def find_vocabulary(model: Any, calls: Sequence[ModuleCall]) -> FallbackVocabulary | None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    # transformers gives that name to every embedding that multiplies its rows by a constant.
    is_scaled = type(embedding).__name__.endswith("ScaledWordEmbedding")
    is_plain = (type(embedding) is torch.nn.Embedding or is_scaled) and not embedding.max_norm
    if not is_plain or type(head) is not torch.nn.Linear:
        return None
    names = [
        [call.name for call in calls if model.get_submodule(call.name) is each and not call.kwargs]
        for each in (embedding, head)
    ]
    is_tied, uses = embedding.weight is head.weight, _count_uses(model)
    if (
        embedding.weight.shape != head.weight.shape
        or any(len(each) != 1 for each in names)
        or any(uses[id(each.weight)] != 1 + is_tied for each in (embedding, head))
    ):
        return None
    vocab_size, hidden_size = head.weight.shape
    spec = Vocabulary(vocab_size=vocab_size, hidden_size=hidden_size, is_tied=is_tied)
    return FallbackVocabulary(names[0][0], names[1][0], spec)


def holds_experts(module: Module) -> bool:
    return any(each.dim() == 3 and len(each) > 1 for each in module.parameters(recurse=False))


def _count_uses(model: Module) -> Counter[int]:
    return Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))


def _as_linear(name: str, module: Any, args: tuple[Any, ...]) -> FallbackLinear | None:
    is_transposed = type(module) is Conv1D
    if _ROUTER.search(name) or len(args) != 1 or not (is_transposed or _is_linear(module)):
        return None
    outputs, inputs = module.weight.shape[:: -1 if is_transposed else 1]
    # The kernels take a row for each token, and no more.
    if inputs < _FEWEST_INPUTS or args[0].numel() != TRACED_ROWS * inputs:
        return None
    return FallbackLinear(
        outputs=outputs,
        inputs=Units(inputs),
        has_bias=module.bias is not None,
        is_transposed=is_transposed,
    )


@torch.no_grad()
def _is_linear(module: Any) -> bool:
    """A subclass, such as Falcon's, must give what torch's own does, on small weights."""
    if type(module) is torch.nn.Linear:
        return True
    if not isinstance(module, torch.nn.Linear) or module.state_dict().keys() - {"weight", "bias"}:
        return False
    random = _random_numbers()
    weights = {"weight": random(6, 8)} | ({} if module.bias is None else {"bias": random(6)})
    x = _small_to_huge(random(32, 8))
    try:
        return _agree(torch.func.functional_call(module, weights, x), F.linear(x, **weights))
    except Exception:  # it relies on its real sizes, or returns more than a tensor
        return False


def _as_experts(module: Any, args: tuple[Any, ...]) -> FallbackExperts | None:
    # transformers' experts interface sets `has_gate`. It has each token name distinct experts.
    if not getattr(module, "has_gate", False) or len(args) != 3:
        return None
    shapes = {name: tuple(each.shape) for name, each in module.state_dict().items()}
    if shapes.keys() != {"gate_up_proj", "down_proj"}:
        return None
    experts, hidden, size = shapes["down_proj"]
    if shapes["gate_up_proj"] != (experts, 2 * size, hidden):
        return None
    if args[0].shape != (TRACED_ROWS, hidden) or not (name := _find_activation(module, experts)):
        return None
    return FallbackExperts(
        hidden_size=hidden,
        intermediate_size=size,
        experts=experts,
        per_token=args[1].shape[1],
        activation=name,
    )


@torch.no_grad()
def _find_activation(module: Any, experts: int) -> Activation | None:
    """The one with which `FusedExperts` gives what the module's code does, on small weights."""
    random = _random_numbers()
    small, gate_up, down = copy.deepcopy(module), random(experts, 6, 8), random(experts, 8, 3)
    small.gate_up_proj, small.down_proj = torch.nn.Parameter(gate_up), torch.nn.Parameter(down)
    x = _small_to_huge(random(32, 8))
    weights, ids = random(32, experts).topk(min(2, experts))
    try:
        found = inspect.unwrap(type(module).forward)(small, x, ids, weights)
    except Exception:  # it relies on its real sizes, so it cannot be checked
        return None
    gate, up = torch.einsum("tkoi,ti->tko", gate_up[ids], x).chunk(2, dim=2)
    for name in get_args(Activation):
        expected = torch.einsum("tkoi,tki,tk->to", down[ids], activate(name, gate, up), weights)
        if _agree(found, expected):
            return cast(Activation, name)
    return None


def _random_numbers() -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float64)


def _small_to_huge(rows: Tensor) -> Tensor:
    """Small values tell activations apart, and huge ones show a clamp."""
    return rows * torch.logspace(-2, 5, len(rows))[:, None]


def _agree(found: Tensor, expected: Tensor) -> bool:
    return torch.allclose(found.double(), expected, rtol=1e-6, atol=1e-9)
