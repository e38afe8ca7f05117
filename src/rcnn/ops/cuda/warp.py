"""Rendering of a batch of augmented crops in one launch. `kernels/warp.py` defines the result and the tile columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rcnn.kernels.warp import LUMA_WEIGHTS

PIXEL_BLOCK = 256


def run_render_crops(sources: Tensor, tiles: Tensor, fill: Tensor, size: tuple[int, int]) -> Tensor:
    """Return (B, H, W, 3) crops. `sources` (B x T, 3) holds each tile's image address, or 0, its height and width."""
    crop_count, tile_count, column_count = tiles.shape
    crops = tiles.new_empty(crop_count, *size, 3)
    with torch.cuda.device_of(tiles):
        _render_kernel[triton.cdiv(size[0] * size[1], PIXEL_BLOCK), crop_count](
            crops,
            sources,
            tiles,
            fill,
            *size,
            tile_count,
            column_count,
            *LUMA_WEIGHTS,
            PIXEL_BLOCK,
            enable_fp_fusion=True,
        )
    return crops


@triton.jit
def _sample_bilinear(
    image: tl.tensor, x: tl.tensor, y: tl.tensor, height: tl.tensor, width: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    x = tl.minimum(tl.maximum(x - 0.5, 0.0), width - 1)
    y = tl.minimum(tl.maximum(y - 0.5, 0.0), height - 1)
    x0, y0 = x.to(tl.int64), y.to(tl.int64)
    x1, y1 = tl.minimum(x0 + 1, width - 1), tl.minimum(y0 + 1, height - 1)
    top = (x0 + 1 - x) * tl.load(image + 3 * (y0 * width + x0), mask, 0)
    top += (x - x0) * tl.load(image + 3 * (y0 * width + x1), mask, 0)
    bottom = (x0 + 1 - x) * tl.load(image + 3 * (y1 * width + x0), mask, 0)
    bottom += (x - x0) * tl.load(image + 3 * (y1 * width + x1), mask, 0)
    return top + (y - y0) * (bottom - top)


@triton.jit(do_not_specialize=["height", "width", "tile_count"])
def _render_kernel(
    crops: tl.tensor,
    sources: tl.tensor,
    tiles: tl.tensor,
    fill: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    tile_count: tl.tensor,
    COLUMNS: tl.constexpr,
    luma_red: tl.tensor,
    luma_green: tl.tensor,
    luma_blue: tl.tensor,
    PIXELS: tl.constexpr,
) -> None:
    crop_index = tl.program_id(1).to(tl.int64)
    pixels = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None]
    channels = tl.arange(0, 4)[None, :]  # the fourth is masked
    x, y = pixels % width, pixels // width
    background = tl.load(fill + channels, channels < 3, 0)
    luma_weights = tl.where(channels == 0, luma_red, tl.where(channels == 1, luma_green, luma_blue))
    result = tl.zeros((PIXELS, 4), tl.float32) + background
    for tile_index in range(tile_count):
        source = sources + 3 * (crop_index * tile_count + tile_index)
        tile = tiles + COLUMNS * (crop_index * tile_count + tile_index)
        address = tl.load(source)
        is_inside = (x >= tl.load(tile)) & (y >= tl.load(tile + 1)) & (x < tl.load(tile + 2)) & (y < tl.load(tile + 3))
        if (address != 0) & (tl.max(is_inside.to(tl.int32)) > 0):
            image = address.to(tl.pointer_type(tl.uint8)) + channels
            mask = is_inside & (channels < 3)
            count = tl.load(tile + 10).to(tl.int32)
            colour = tl.zeros((PIXELS, 4), tl.float32)
            for sample in range(count * count):
                sample_x, sample_y = x + (sample % count + 0.5) / count, y + (sample // count + 0.5) / count
                source_x = tl.load(tile + 4) * sample_x + tl.load(tile + 5) * sample_y + tl.load(tile + 6)
                source_y = tl.load(tile + 7) * sample_x + tl.load(tile + 8) * sample_y + tl.load(tile + 9)
                colour += _sample_bilinear(image, source_x, source_y, tl.load(source + 1), tl.load(source + 2), mask)
            colour /= count * count
            luma = tl.sum(colour * luma_weights, 1)[:, None]
            colour = tl.load(tile + 11) * colour + tl.load(tile + 12) * luma + tl.load(tile + 13)
            colour = tl.minimum(tl.maximum(colour, 0.0), 255.0)
            result += tl.where(is_inside, tl.load(tile + 14) * (colour - background), 0.0)
    outputs = crops + 3 * (crop_index * height * width + pixels) + channels
    tl.store(outputs, result, (pixels < height * width) & (channels < 3))
