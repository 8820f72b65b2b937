"""Loads a fallback model: the matrices that Plimsoll runs a slice at a time, and the rest whole."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from plimsoll_proto.errors import StartError
from plimsoll_shard.models.fallback import interface
from plimsoll_shard.models.fallback.names import Sources, find_sources, float_name
from plimsoll_shard.spec.fallback import FallbackLinear, FallbackSpec
from plimsoll_shard.spec.partition import Rank, shifted
from plimsoll_shard.spec.weights import KvScales, LinearWeight, VectorWeight
from plimsoll_shard.weights.checkpoint import FLOAT_DTYPES, Checkpoint, required
from plimsoll_shard.weights.kv_scales import KvScaleReader
from plimsoll_shard.weights.matrix import (
    Matrix,
    MatrixSlice,
    Stack,
    as_slice,
)
from plimsoll_shard.weights.matrix_reader import MatrixReader, ReadFloats, float_slice
from plimsoll_shard.weights.stored import DTYPES


class FallbackLoader:
    """A `Loader` whose scopes are the names of the model's modules. Call `load_rest` first."""

    def __init__(self, spec: FallbackSpec, checkpoint: Checkpoint, scales: KvScaleReader) -> None:
        self._spec, self._checkpoint, self._kv_scales = spec, checkpoint, scales
        self._reader = MatrixReader(checkpoint, spec.quantization, bool(spec.options.quantize))
        self._sources: dict[str, Sources | None] = {}
        self._parameters: dict[str, Tensor] = {}
        # The names that they would have as floats, of the tensors that hold quantized codes.
        self._quantized = {
            float_name(name)
            for name, stored in checkpoint.tensors.items()
            if spec.quantization.formats and stored.dtype not in (*FLOAT_DTYPES, "I64", "BOOL")
        }

    def load_rest(self, folder: Path, dtype: torch.dtype) -> Any:
        """transformers' model. The matrices that this reads by itself take no memory in it."""
        is_trusted, checkpoint = self._spec.options.trusts_remote_code, self._checkpoint
        on_meta = interface.build_on_meta(interface.read_config(folder, is_trusted), is_trusted)
        self._sources, needed = find_sources(on_meta, checkpoint.tensors)
        self._quantized &= needed
        config = interface.read_config(folder, is_trusted)
        vars(config).pop("quantization_config", None)  # it is given only floats
        model, report = type(on_meta).from_pretrained(
            None,
            config=config,
            state_dict=self._state_dict(on_meta.state_dict(), dtype),
            dtype=dtype,
            attn_implementation=interface.SERVING,
            experts_implementation="eager",  # its memory peaks when one expert gets all rows
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        for name, found, wanted in sorted(report["mismatched_keys"]):
            raise checkpoint.shape_error(name, tuple(found), tuple(wanted))
        if report["missing_keys"]:
            raise checkpoint.missing_error(min(report["missing_keys"]))
        if unexpected := required(report["unexpected_keys"]):
            raise checkpoint.unexpected_error(unexpected)
        self._parameters = model.state_dict()
        return model

    def has(self, scope: str, weight: LinearWeight) -> bool:
        return any(name in self._sources for name in self._names(scope, weight))

    def matrix(self, scope: str, weight: LinearWeight, expert: int = 0) -> Matrix:
        names, source = self._names(scope, weight), weight.sources[0]
        name = next((each for each in names if each in self._sources), names[0])
        rows = shifted(weight.rows, source.first_row)
        part = MatrixSlice(
            (source.fused_rows or weight.outputs, weight.inputs), rows, weight.columns
        )
        if weight.experts:
            return self._expert(name, weight, expert, part)
        matrix, bias = self._linear(scope, name, weight, part), None
        # A row-parallel layer's outputs are all-reduced, so only rank 0 adds the bias.
        if weight.has_bias and weight.columns.start == 0:
            bias = self._parameters[f"{scope}.bias"][as_slice(rows)].to(torch.float32, copy=True)
        return replace(matrix, bias=bias)

    def vector(self, scope: str, weight: VectorWeight) -> Tensor:
        return self._parameters[f"{scope}.{weight.name}"].float() + weight.offset

    def kv_scales(self, scope: str, weight: KvScales) -> Tensor:
        return self._kv_scales.read(scope, weight.heads)[:, as_slice(weight.own)].contiguous()

    def head_bias(self) -> Tensor | None:
        assert self._spec.vocabulary
        return self._parameters.get(f"{self._spec.vocabulary.head}.bias")

    def _names(self, scope: str, weight: LinearWeight) -> list[str]:
        """The parameters that may hold a weight."""
        if scope:
            return [f"{scope}.{source.name}" for source in weight.sources]
        assert self._spec.vocabulary
        embedding, head, _ = self._spec.vocabulary
        return [f"{head if x.name == 'lm_head' else embedding}.weight" for x in weight.sources]

    def _linear(self, scope: str, name: str, weight: LinearWeight, part: MatrixSlice) -> Matrix:
        module, sources = self._spec.modules.get(scope), self._sources.get(name)
        is_transposed = isinstance(module, FallbackLinear) and module.is_transposed
        if not sources:
            loaded = self._parameters[name]
            loaded = loaded.T.contiguous() if is_transposed else loaded
            return self._from_floats(loaded.__getitem__, weight, part)
        tensor = sources[0][0]
        layer = tensor.removesuffix(".weight")
        if is_transposed and f"{layer}.qweight" not in self._checkpoint:
            stored = self._checkpoint.get(tensor, part.full_shape[::-1]).transposed()
            return self._from_floats(stored.__getitem__, weight, part)
        read = self._reader.linear if weight.is_quantizable else self._reader.dequantized
        return read(layer, part, _bias_of(name) in self._sources)

    def _expert(self, name: str, weight: LinearWeight, expert: int, part: MatrixSlice) -> Matrix:
        sources = self._sources.get(name)
        if not sources:
            return self._from_floats(self._parameters[name][expert].__getitem__, weight, part)
        if len(sources[0]) < weight.experts or not sources[0][0].endswith(".weight"):
            return self._reader.stacked_expert(sources[0][0], Stack(weight.experts, expert), part)
        if len(sources) > 1:  # the gate and the up are apart
            sources = sources[weight.sources[0].first_row // weight.outputs :]
            part = MatrixSlice((weight.outputs, weight.inputs), weight.rows, weight.columns)
        return self._reader.linear(sources[0][expert].removesuffix(".weight"), part)

    def _from_floats(self, read: ReadFloats, weight: LinearWeight, part: MatrixSlice) -> Matrix:
        return (self._reader.from_floats if weight.is_quantizable else float_slice)(read, part)

    def _state_dict(self, on_meta: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Any]:
        """Given the files instead, transformers would keep them mapped beside the weights."""
        state: dict[str, Any] = {}
        own, taken, passed_on = set(self._own_parameters()), set[str](), set[str]()
        for name, sources in self._sources.items():
            if not sources:
                continue
            first, shape = sources[0][0], on_meta[name].shape
            is_one = sources == [[first]] and len(shape) == 2
            if name in own:
                state[first if is_one else name] = torch.zeros((), dtype=dtype).expand(shape)
            elif is_one and first in self._quantized:  # such as a router
                read = partial(self._dequantize, first, shape, _bias_of(name) in self._sources)
                state[first] = _LazyTensor(read)
            else:
                passed_on.add(first)
                continue
            taken.update(each.removesuffix(".weight") for names in sources for each in names)
        for name, stored in self._checkpoint.tensors.items():
            if name in passed_on or taken.isdisjoint(_owners(name)):
                self._refuse_codes(name)
                tensor = self._checkpoint.get(name, stored.shape, DTYPES)
                state[name] = _LazyTensor(partial(tensor.__getitem__, ...))
        return state

    def _own_parameters(self) -> Iterator[str]:
        for scope, module in self._spec.modules.items():
            for weight in module.weights(Rank()).values():
                yield from self._names(scope, weight)
        if vocabulary := self._spec.vocabulary:
            yield from (f"{vocabulary.embedding}.weight", f"{vocabulary.head}.weight")

    def _dequantize(self, tensor: str, shape: torch.Size, has_bias: bool) -> Tensor:
        part = MatrixSlice((shape[0], shape[1]), range(shape[0]), range(shape[1]))
        matrix = self._reader.dequantized(tensor.removesuffix(".weight"), part, has_bias)
        return torch.cat([rows for _, rows in matrix.pieces()])

    def _refuse_codes(self, name: str) -> None:
        if float_name(name) in self._quantized:
            raise StartError(
                f"{name} is quantized, but transformers has to load it, which needs floats. "
                "Check that the checkpoint is of this model, or use an unquantized one."
            )


class _LazyTensor:
    """transformers reads each tensor with [...], as it does a slice of a safetensors file."""

    # It reads on several threads, and a read briefly takes twice the tensor's size.
    _one_at_a_time = threading.Lock()

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self._read = read

    def __getitem__(self, index: EllipsisType) -> Tensor:
        with self._one_at_a_time:
            return self._read()


def _bias_of(parameter: str) -> str:
    return f"{parameter.removesuffix('.weight')}.bias"


def _owners(tensor: str) -> list[str]:
    """The layers, or stacks of experts, that a tensor of codes or scales may belong to."""
    layer, _, last = tensor.rpartition(".")
    parts = last.split("_")
    return [layer, *(f"{layer}.{'_'.join(parts[: end + 1])}" for end in range(len(parts)))]
