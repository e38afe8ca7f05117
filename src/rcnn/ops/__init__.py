"""Detection operators: tensors in, tensors out, on any device. Only this package branches on the device.

Boxes are (x1, y1, x2, y2) in continuous pixels. Shape letters, here and in the models:

    B  images in a batch       G  ground-truth boxes       A  anchors       R  regions       N  instances
    C  channels                K  classes, without the background           H, W  height and width
"""

from rcnn.ops.anchors import base_anchors, grid_anchors
from rcnn.ops.boxes import box_area, box_iou, clip_boxes, decode_boxes, encode_boxes, paired_iou
from rcnn.ops.matching import best_match, match_anchors, match_predictions
from rcnn.ops.non_max_suppression import batched_nms, nms
from rcnn.ops.roi_pooling import align_levels, pool_levels, roi_align, roi_pool
from rcnn.ops.sampling import sample
from rcnn.ops.warp import warp_regions

__all__ = [
    "align_levels",
    "base_anchors",
    "batched_nms",
    "best_match",
    "box_area",
    "box_iou",
    "clip_boxes",
    "decode_boxes",
    "encode_boxes",
    "grid_anchors",
    "match_anchors",
    "match_predictions",
    "nms",
    "paired_iou",
    "pool_levels",
    "roi_align",
    "roi_pool",
    "sample",
    "warp_regions",
]
