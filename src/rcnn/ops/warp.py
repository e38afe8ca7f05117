"""Pixel resampling: R-CNN's region warping, the resizing of input images, and the rendering of augmented crops."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rcnn.kernels.warp import add_warped_tile
from rcnn.ops.backend import copy_to_device, get_constant, uses_triton
from rcnn.ops.boxes import to_center_size


def warp_regions(images: Tensor, rois: Tensor, size: int, context: int) -> Tensor:
    """Resample (R, 5) RoIs of (B, C, H, W) images to (R, C, size, size), ignoring aspect ratio (R-CNN, appendix A).

    Each box fills its crop except for a border of `context` output pixels. Samples outside the image are 0, which in
    a normalized image is the mean colour.
    """
    centers, sizes = to_center_size(rois[:, 1:])
    steps = (torch.arange(size, device=rois.device) + 0.5 - size / 2) / (size - 2 * context)
    points = centers[:, None] + steps[:, None] * sizes[:, None]  # (R, size, 2), in pixels
    points = 2 * points / points.new_tensor([images.shape[3], images.shape[2]]) - 1
    crops = images.new_empty(len(rois), size, size, images.shape[1]).permute(0, 3, 1, 2)
    for image_index, image in enumerate(images):
        rows = (rois[:, 0] == image_index).nonzero()[:, 0]
        grid = torch.stack(torch.broadcast_tensors(points[rows, None, :, 0], points[rows, :, None, 1]), -1)
        crops[rows] = F.grid_sample(image.expand(len(rows), -1, -1, -1), grid, align_corners=False).to(crops.dtype)
    return crops


def resize_images(images: Tensor, size: tuple[int, int], antialias: bool = True) -> Tensor:
    """Resize (B, H, W, 3) uint8 images bilinearly to (B, 3, *size), channels-last.

    With `antialias` the values are rounded to integers, as Pillow's are. The dtype is uint8 or float32.
    """
    planes = images.permute(0, 3, 1, 2)
    if planes.shape[2:] == size:
        return planes
    if antialias and images.is_cpu:
        return F.interpolate(planes, size, mode="bilinear", antialias=True)
    if antialias and not images.is_cuda:  # MPS has no antialiased resize in every supported release
        return resize_images(images.cpu(), size).to(images.device)
    resized = F.interpolate(planes.float(), size, mode="bilinear", antialias=antialias)
    return resized.round_() if antialias else resized


def upsample_bilinear(maps: Tensor, size: Sequence[int]) -> Tensor:
    """`F.interpolate(maps, size, mode="bilinear")` of (B, C, h, w) maps.

    On CUDA it is two matrix products: the gradient of torch's kernel sums in an order that differs between runs.
    """
    return upsample_by_matmul(maps, size) if maps.is_cuda else F.interpolate(maps, size=size, mode="bilinear")


def upsample_by_matmul(maps: Tensor, size: Sequence[int]) -> Tensor:
    values = maps.permute(0, 2, 3, 1)
    values = (_build_interpolation_matrix(maps, 2, size[0]) @ values.flatten(2)).unflatten(2, values.shape[2:])
    return (_build_interpolation_matrix(maps, 3, size[1]) @ values).permute(0, 3, 1, 2)


def _build_interpolation_matrix(maps: Tensor, axis: int, output_length: int) -> Tensor:
    input_length = maps.shape[axis]
    positions = (torch.arange(output_length, device=maps.device) + 0.5) * (input_length / output_length) - 0.5
    distances = positions.clamp(0, input_length - 1)[:, None] - torch.arange(input_length, device=maps.device)
    return (1 - distances.abs()).relu().to(maps.dtype)


def render_crops(
    images: Sequence[Tensor | None],
    tiles: np.ndarray,
    size: tuple[int, int],
    fill: Sequence[float],
    device: torch.device,
) -> Tensor:
    """Render B crops of `size` (H, W), each the weighted sum of up to T warped tiles -> (B, 3, H, W), channels-last.

    `tiles` is (B, T, P) float32, with the columns that `kernels/warp.py` lists. `images` has B x T entries: each
    tile's contiguous (h, w, 3) uint8 source on `get_render_device(device)`, or None for an unused tile. `fill` is
    the RGB value of the background.
    """
    if uses_triton(device):
        from rcnn.ops.cuda.warp import run_render_crops

        sources = [(0, 0, 0) if image is None else (image.data_ptr(), *image.shape[:2]) for image in images]
        tile_tensor = copy_to_device(tiles, device)
        source_tensor = copy_to_device(np.array(sources), device)
        return run_render_crops(source_tensor, tile_tensor, get_constant(fill, tile_tensor), size).permute(0, 3, 1, 2)
    fill_array = np.array(fill, np.float32)
    crops = np.empty((len(tiles), *size, 3), np.float32)
    crops[...] = np.tile(fill_array, (size[1], 1))
    for (crop_index, tile_index), image in zip(np.ndindex(tiles.shape[:2]), images, strict=True):
        if image is not None:
            add_warped_tile(crops[crop_index], image.numpy(), tiles[crop_index, tile_index], fill_array)
    return copy_to_device(crops, device).permute(0, 3, 1, 2)


def get_render_device(device: torch.device) -> torch.device:
    """Return the device that must hold the source images of `render_crops`."""
    return device if uses_triton(device) else torch.device("cpu")
