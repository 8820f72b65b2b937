"""Asks the model's own image processor, from transformers, what it makes of an image's size."""

import math
from typing import Any, Protocol

import numpy as np

# Asked for these modules by name, some versions of transformers claim that they need torchvision.
from transformers.models.idefics3.image_processing_pil_idefics3 import (
    Idefics3ImageProcessorPil,
    get_resize_output_image_size,
)
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import (
    Qwen2VLImageProcessorPil,
    smart_resize,
)
from transformers.models.smolvlm.processing_smolvlm import get_image_prompt_string

from plimsoll_router.config import ImageConfig
from plimsoll_router.images.messages import ImageTokens, Layout, Size

# Qwen's processor refuses a narrower image. Here it is stretched instead.
_MAX_ASPECT_RATIO = 200


class Processor(Protocol):
    tokens: ImageTokens
    # One of Pillow's filters.
    resample: int

    def layout(self, height: int, width: int) -> Layout: ...


def load_processor(config: ImageConfig) -> Processor:
    return _Idefics3(config) if config.kind == "idefics3" else _Qwen(config)


class _DryRun(Idefics3ImageProcessorPil):
    """Notes each size that the processor asks for, and resizes nothing."""

    sizes: list[Size]

    def resize(self, image: Any, size: Any, *_: Any, **__: Any) -> Any:
        if size.longest_edge:
            self.sizes.append(get_resize_output_image_size(image, size.longest_edge))
        else:
            self.sizes.append((size.height, size.width))
        return _blank(*self.sizes[-1])


class _Idefics3:
    """Cuts an image into squares, and adds a small copy of the whole. SmolVLM's is the same."""

    tokens = ImageTokens("<image>")

    def __init__(self, config: ImageConfig) -> None:
        self._processor = _DryRun.from_dict(config.processor_settings)
        self.resample = int(self._processor.resample)
        self._side = self._processor.max_image_size["longest_edge"] // config.token_pixels

    def layout(self, height: int, width: int) -> Layout:
        self._processor.sizes = sizes = list[Size]()
        made = self._processor(
            images=[_blank(height, width)],
            input_data_format="channels_first",
            do_convert_rgb=False,
            do_rescale=False,
            do_normalize=False,
            do_pad=False,
            return_row_col_info=True,
        )
        ((rows,),), ((columns,),) = made["rows"], made["cols"]
        text = get_image_prompt_string(
            rows, columns, 1, "<fake_token_around_image>", self.tokens.image, "<global-img>"
        )
        tiles = ((self._side, self._side),) * (rows * columns + 1)
        resizes = tuple(sizes[:-1] if rows else sizes)  # the last is the small copy's
        texts = tuple(text.split(self.tokens.image))
        return Layout(height, width, resizes, tiles, texts, rows, columns)


class _Qwen:
    """Keeps an image whole, at about its own resolution."""

    tokens = ImageTokens("<|image_pad|>", "<|vision_start|>", "<|vision_end|>")

    def __init__(self, config: ImageConfig) -> None:
        processor = Qwen2VLImageProcessorPil.from_dict(config.processor_settings)
        self.resample = int(processor.resample)
        self._side, self._max_tokens = config.token_pixels, config.max_tokens
        self._min_pixels, self._max_pixels = (
            processor.size["shortest_edge"],
            processor.size["longest_edge"],
        )

    def layout(self, height: int, width: int) -> Layout:
        shortest = math.ceil(max(height, width) / _MAX_ASPECT_RATIO)
        size = smart_resize(
            max(height, shortest),
            max(width, shortest),
            self._side,
            self._min_pixels,
            self._max_pixels,
        )
        down, across = (pixels // self._side for pixels in size)
        # The processor rounds a short side up, which can take it past its own limit.
        if down > across:
            across = min(across, math.isqrt(self._max_tokens))
            down = min(down, self._max_tokens // across)
        else:
            down = min(down, math.isqrt(self._max_tokens))
            across = min(across, self._max_tokens // down)
        resized = down * self._side, across * self._side
        return Layout(height, width, (resized,), ((down, across),), ("", ""))


def _blank(height: int, width: int) -> Any:
    """An image that takes no memory."""
    return np.broadcast_to(np.uint8(0), (3, height, width))
