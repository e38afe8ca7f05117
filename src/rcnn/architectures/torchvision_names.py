"""The names of torchvision's models. The command line needs them before torch is imported."""

# The values of `--architecture`, and their builders in `torchvision.models`.
TORCHVISION_BUILDERS = {
    "resnet50": "fasterrcnn_resnet50_fpn",
    "resnet50-v2": "fasterrcnn_resnet50_fpn_v2",
    "mobilenet": "fasterrcnn_mobilenet_v3_large_fpn",
    "mobilenet-320": "fasterrcnn_mobilenet_v3_large_320_fpn",
}
COCO_PREFIX = "coco-"
COCO_MODELS = tuple(COCO_PREFIX + name for name in TORCHVISION_BUILDERS)
