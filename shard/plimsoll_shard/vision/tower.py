"""transformers' vision towers and connectors, which turn one tile's pixels into its embeddings."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import Idefics3Config, Idefics3Model, Qwen3VLVisionModel
from transformers.initialization import no_init_weights
from transformers.models.qwen3_vl.configuration_qwen3_vl import Qwen3VLVisionConfig

from plimsoll_shard.models.skipping import SkippedTime
from plimsoll_shard.spec.vision import COLOURS, VisionSpec
from plimsoll_shard.vision.weights import TowerLoader

# Neither builds the matrix of all scores, as MATH does, nor compiles for each shape, as cuDNN does.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class Tower(ABC):
    _layers: nn.ModuleList

    def __init__(self, spec: VisionSpec, loader: TowerLoader) -> None:
        self._spec, self._dtype = spec, loader.compute_dtype
        by_colour = torch.tensor([spec.scale, spec.shift], device=loader.device)
        self._scale, self._shift = by_colour[:, :, None, None]

    def __call__(self, pixels: Tensor) -> Tensor:
        """From uint8 [colours, height, width] to the tile's rows of the encoder cache."""
        with sdpa_kernel(_ATTENTION):
            return self._encode(torch.addcmul(self._shift, pixels, self._scale).to(self._dtype))

    @contextmanager
    def skip_repeats(self, skipped: SkippedTime) -> Iterator[None]:
        """Run only the last layer, by when all that the others leave in memory is there."""
        layers = list(self._layers)
        for index, layer in enumerate(layers):
            is_last = index == len(layers) - 1
            self._layers[index] = (
                _TimedLayer(layer, len(layers), skipped) if is_last else _NoLayer()
            )
        try:
            yield
        finally:
            for index, layer in enumerate(layers):
                self._layers[index] = layer

    @abstractmethod
    def _encode(self, image: Tensor) -> Tensor: ...


def load_tower(spec: VisionSpec, loader: TowerLoader) -> Tower:
    return {"idefics3": _Idefics3, "qwen3_vl": _Qwen3Vl}[spec.kind](spec, loader)


class _Idefics3(Tower):
    """SmolVLM's classes are copies of these."""

    def __init__(self, spec: VisionSpec, loader: TowerLoader) -> None:
        super().__init__(spec, loader)
        # transformers offers the connector only inside a whole model, so this has an empty one.
        no_text = {"model_type": "llama", "num_hidden_layers": 0, "num_attention_heads": 1}
        no_text |= {"vocab_size": 3, "hidden_size": spec.output_size}
        settings: dict[str, Any] = {"vision_config": _settings(spec), "text_config": no_text}
        settings |= {
            "scale_factor": spec.merge,
            "pad_token_id": None,
            "attn_implementation": "sdpa",
        }
        with no_init_weights():
            model = Idefics3Model(Idefics3Config(**settings))
        self._tower = loader.load(model.vision_model, "vision_model")
        self._connector = loader.load(model.connector, "connector")
        self._layers = model.vision_model.encoder.layers
        # They come out transposed. Every residual would inherit that, and every norm copy it.
        model.vision_model.embeddings.register_forward_hook(lambda _, __, out: out.contiguous())

    def _encode(self, image: Tensor) -> Tensor:
        embeddings: Tensor = self._connector(self._tower(image[None]).last_hidden_state)
        return embeddings[0]


class _Qwen3Vl(Tower):
    """The classes of Qwen3.5 and of the MoE models are this one, with or without the deepstack."""

    def __init__(self, spec: VisionSpec, loader: TowerLoader) -> None:
        super().__init__(spec, loader)
        settings: dict[str, Any] = _settings(spec) | {"attn_implementation": "sdpa"}
        if not spec.deepstack_layers:
            settings["deepstack_visual_indexes"] = []
        with no_init_weights():
            model = Qwen3VLVisionModel(Qwen3VLVisionConfig(**settings))
        self._tower, self._layers = loader.load(model, "visual"), model.blocks

    def _encode(self, image: Tensor) -> Tensor:
        spec, merge, side = self._spec, self._spec.merge, self._spec.patch_pixels
        rows, columns = (pixels // spec.token_pixels for pixels in image.shape[1:])
        # The patches of a token follow each other. A picture is a video of equal frames.
        patches = image.view(COLOURS, 1, rows, merge, side, columns, merge, side)
        frames = spec.patch_values // (COLOURS * side**2)
        patches = patches.permute(2, 5, 3, 6, 0, 1, 4, 7).expand(*[-1] * 5, frames, -1, -1)
        grid = torch.tensor([[1, rows * merge, columns * merge]], device=image.device)
        output = self._tower(patches.reshape(-1, spec.patch_values), grid_thw=grid)
        return torch.cat([output.pooler_output, *output.deepstack_features], dim=1)


def _settings(spec: VisionSpec) -> dict[str, Any]:
    """The checkpoint's `vision_config`, without what is chosen here."""
    chosen = "model_type", "dtype", "torch_dtype", "attn_implementation", "_attn_implementation"
    return {key: value for key, value in spec.config.items() if key not in chosen}


class _NoLayer(nn.Module):
    def forward(self, hidden: Tensor, *_: object, **__: object) -> Tensor:
        return hidden.clone()


class _TimedLayer(nn.Module):
    def __init__(self, layer: nn.Module, repeats: int, skipped: SkippedTime) -> None:
        super().__init__()
        self._layer, self._repeats, self._skipped = layer, repeats, skipped

    def forward(self, *arguments: object, **keywords: object) -> object:
        with self._skipped.measure(self._repeats):
            return self._layer(*arguments, **keywords)
