"""The encoder: runs a plan's tiles through the vision tower, and keeps the encoder cache."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from torch import Tensor

from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.errors import StartError, describe
from plimsoll_proto.host import trim_heap
from plimsoll_proto.sizes import powers_of_two
from plimsoll_shard.config import ShardConfig
from plimsoll_shard.devices.device import Device
from plimsoll_shard.distributed.group import Group
from plimsoll_shard.kernels.batch import ImageTokens
from plimsoll_shard.memory.meter import Meter
from plimsoll_shard.models.skipping import SkippedTime
from plimsoll_shard.progress import progress
from plimsoll_shard.shortage import shortage_as_memory_error
from plimsoll_shard.spec.vision import COLOURS, TEXT_ONLY_HINT, VisionSpec
from plimsoll_shard.vision.positions import RotaryOffsets
from plimsoll_shard.vision.weights import TowerLoader


class Encoder:
    """Every rank has the whole tower and the whole cache, and encodes some of a step's tiles."""

    def __init__(
        self, spec: VisionSpec, config: ShardConfig, device: Device, group: Group, meter: Meter
    ) -> None:
        self._spec, self._config, self._group = spec, config, group
        transfer, step_tokens = device.create_transfer(), config.demand.step_tokens
        self._upload, self._reclaim = transfer.upload, device.reclaim
        self.limits = spec.limits(step_tokens, config.shard_count, config.gpu is not None)
        with meter.count("runtime"):
            # Only here, since transformers takes seconds and much memory to import.
            from plimsoll_shard.vision.tower import load_tower
        with meter.count("vision"), _naming_tower():
            kernels = device.create_kernels()
            loader = TowerLoader(config.folder, config.spec, kernels, config.gpu is not None)
            self._tower = load_tower(spec, loader)
            loader.checkpoint.check_all_used()
        with meter.count("encoder_cache"):
            shape = self.limits.cache_rows, spec.row_width
            self._cache = torch.zeros(shape, dtype=kernels.dtype, device=kernels.device)
        # The rows for which the tower gave NaN or infinity. They hold zeros instead.
        self._is_failed = np.zeros(self.limits.cache_rows, np.bool_)
        self._offsets = None
        if spec.rotary_sections:
            self._offsets = RotaryOffsets(step_tokens, kernels.device, transfer)
        if device.memory.is_host:  # warmup measures one plan, and a second is in flight
            meter.terms["scratch"] += spec.plan_bytes(self.limits)
        with meter.count("runtime"), _naming_tower():
            self._require_finite_output()

    @property
    def rotary_offsets(self) -> Tensor | None:
        return self._offsets.tensor if self._offsets else None

    def skip_repeats(self, skipped: SkippedTime) -> AbstractContextManager[None]:
        return self._tower.skip_repeats(skipped)

    def load_kernels(self) -> None:
        """Encode tiles of many shapes, since those decide which of torch's GPU kernels run.

        Attention has kernels by the number of patches, and by whether that fills whole blocks.
        """
        spec = self._spec
        self._cache.zero_()  # as the output of a tile that failed is
        if spec.smallest_tile == spec.largest_tile:
            return
        powers = powers_of_two(spec.tile_tokens)
        shapes = {(2, 1), (3, 3), *((1, n + 1) for n in powers), *((2, n // 2) for n in powers)}
        for height, width in sorted(shapes):
            if 0 < (tokens := height * width) <= spec.tile_tokens:
                tile = pb.Tile(height=height, width=width, pixels=bytes(tokens * spec.token_bytes))
                tile.cache_rows = np.arange(tokens, dtype=np.int32).tobytes()
                self._encode_side_by_side([tile] * self._group.size)

    def prepare(self, plan: pb.StepPlan) -> ImageTokens | None:
        """Do all that comes before the plan's forward pass. Return its image tokens, if any."""
        if self._offsets:
            self._offsets.update(plan)
        if plan.tiles:
            # Tiles that are encoded side by side are then of similar size.
            tiles, size = sorted(plan.tiles, key=lambda x: x.height * x.width), self._group.size
            for first in range(0, len(tiles), size):
                self._encode_side_by_side(tiles[first : first + size])
                if self._config.gpu is None:
                    trim_heap()  # or tiles of many shapes leave ever more of it free but resident
                progress.position += 1  # so the step timeout need only allow for one tile
        if not (pairs := plan.image_rows):
            return None
        rows, cache_rows = self._upload(_integers(pairs).reshape(-1, 2).T.copy())
        return ImageTokens(rows, cache_rows, self._cache)

    def failed_rows(self, plan: pb.StepPlan) -> set[int]:
        """The rows of a prepared plan that are of a tile for which the tower gave no numbers."""
        rows, cache_rows = _integers(plan.image_rows).reshape(-1, 2).T
        return set(rows[self._is_failed[cache_rows]].tolist())

    def _encode_side_by_side(self, tiles: Sequence[pb.Tile]) -> None:
        """Rank i encodes tile i."""
        rank, cache = self._group.rank, self._cache
        own = self._encode(tiles[rank]) if rank < len(tiles) else cache[:0]
        for owner, tile in enumerate(tiles):
            rows = _integers(tile.cache_rows)
            output = own if owner == rank else cache.new_zeros(len(rows), cache.shape[1])
            self._group.all_reduce(output)
            self._is_failed[rows] = is_failed = not output.isfinite().all()
            cache.index_copy_(0, self._upload(rows), output.zero_() if is_failed else output)

    def _encode(self, tile: pb.Tile) -> Tensor:
        side = self._spec.token_pixels
        pixels = np.frombuffer(bytearray(tile.pixels), np.uint8)
        image = self._upload(pixels).view(COLOURS, tile.height * side, tile.width * side)
        with _torch_threads(self._config.threads):
            try:
                return self._tower(image).to(self._cache.dtype)
            except torch.OutOfMemoryError:
                pass  # the traceback has to go first, since it holds the tower's tensors
            # Tiles of other shapes have fragmented a GPU's free memory. Warmup began without that.
            self._reclaim()
            return self._tower(image).to(self._cache.dtype)

    @torch.inference_mode()
    def _require_finite_output(self) -> None:
        height, width = self._spec.smallest_tile
        pixels = np.arange(height * width * self._spec.token_bytes).astype(np.uint8).tobytes()
        if not self._encode(pb.Tile(height=height, width=width, pixels=pixels)).isfinite().all():
            raise StartError(f"Its output is not finite in {self._config.dtype}.")


def _integers(packed: bytes) -> np.ndarray[tuple[int], np.dtype[np.int64]]:
    return np.frombuffer(packed, np.int32).astype(np.int64)


@contextmanager
def _torch_threads(count: int) -> Iterator[None]:
    """Otherwise torch has one thread on a CPU, and leaves the cores to Plimsoll's kernels."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _naming_tower() -> Iterator[None]:
    try:
        with shortage_as_memory_error():
            yield
    except Exception as error:
        cause = str(error) if isinstance(error, StartError) else describe(error)
        raise StartError(
            f"The vision tower cannot be loaded. {cause.rstrip('.')}. {TEXT_ONLY_HINT}"
        ) from error
