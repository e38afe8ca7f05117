import torch
from support import build_tiny_detector
from torch.nn import functional as F

from rcnn.architectures.registry import ARCHITECTURES
from rcnn.models.part import Features
from rcnn.models.poolers import SpatialPyramidPool


def test_spatial_pyramid_has_the_bins_of_the_paper():
    maps, pooler = torch.randn(1, 4, 20, 20), SpatialPyramidPool(ARCHITECTURES["sppnet"].config.pool, 4)
    pooled = pooler(Features([maps], [1], torch.tensor([[20.0, 20]])), torch.tensor([[0.0, 2, 3, 14, 12]]))
    # Bin i of n, in adaptive pooling too, spans floor(i L / n) to ceil((i + 1) L / n).
    grids = [F.adaptive_max_pool2d(maps[0, :, 3:13, 2:15], size) for size in (6, 3, 2, 1)]
    assert torch.equal(pooled[0], torch.cat([grid.permute(1, 2, 0).flatten() for grid in grids]))


def test_image_pyramid_pools_each_box_at_the_scale_nearest_224():
    short_sides = [480, 576, 688, 864, 1200]
    (head,) = build_tiny_detector("sppnet", **{"input.scales": short_sides, "input.short_side": 600}).box_stages
    maps = [torch.full((1, 1, 80, 80), float(side)) for side in short_sides]
    features = Features(maps, [side / 600 / 16 for side in short_sides], torch.tensor([[600.0, 600]]))
    rois = torch.tensor([[0.0, 0, 0, side, side] for side in (500, 230, 195, 150, 40)])
    assert head.pooler(features, rois)[:, -1].tolist() == short_sides
