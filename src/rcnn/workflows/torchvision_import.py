"""Models from torchvision: a module, a saved state dict, or the published COCO weights."""

import dataclasses
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import models
from torchvision.ops import FrozenBatchNorm2d

from rcnn.architectures.torchvision_conversion import convert_module
from rcnn.architectures.torchvision_names import COCO_PREFIX, TORCHVISION_BUILDERS
from rcnn.errors import RcnnError
from rcnn.models.backbones.download import download_url_weights
from rcnn.models.model import Model
from rcnn.ops.devices import select_device
from rcnn.storage.files import PathLike
from rcnn.storage.metadata import ModelMetadata
from rcnn.structures.intensity import IntensityMapping

CLASSIFIER_BIAS_KEY = "roi_heads.box_predictor.cls_score.bias"
DISPLAY_THRESHOLD = 0.5  # torchvision's `score_thresh` of 0.05 is meant for computing AP


def from_torchvision(module: nn.Module, classes: Sequence[str | None], device: str | None = None) -> Model:
    """Convert a torchvision `FasterRCNN` to a model, on `device` or else on the device of `module`.

    `classes` excludes the background, and None marks an unused label. The threshold is the module's `score_thresh`.
    """
    detector, config, labels = convert_module(module, classes)
    names = tuple(str(classes[label - 1]) for label in labels)
    metadata = ModelMetadata(
        "torchvision", names, tuple(labels), config.head.min_score, intensity_mapping=IntensityMapping()
    )
    return Model(detector.to(select_device(device or next(module.parameters()).device)), config, metadata)


def load_coco_model(name: str, device: str | None = None) -> Model:
    """Return the model of a `coco-*` name. Its weights are downloaded unless they are in torch's cache."""
    torch_device = select_device(device)
    builder = TORCHVISION_BUILDERS[name.removeprefix(COCO_PREFIX)]
    weights = models.get_model_weights(builder)["COCO_V1"]
    path = download_url_weights(weights.url, f"model {name}")
    try:
        with torch.random.fork_rng(devices=[]):
            module = models.get_model(builder, weights=weights)
    except (OSError, RuntimeError, pickle.UnpicklingError, EOFError) as error:
        raise RcnnError(
            f"model {name}: {path} cannot be loaded ({type(error).__name__}). Delete it, and run again to download it."
        ) from error
    classes = [None if category == "N/A" else category for category in weights.meta["categories"][1:]]
    return _set_name_and_threshold(from_torchvision(module, classes, str(torch_device)), name)


def import_state_dict(
    path: PathLike,
    architecture: str,
    classes: Sequence[str | None],
    min_size: int | None = None,
    max_size: int | None = None,
    eps: float = 1e-5,
) -> Model:
    """Convert a saved state dict, or a checkpoint with one. It lacks `min_size`, `max_size` and batch norm's `eps`."""
    if architecture not in TORCHVISION_BUILDERS:
        raise RcnnError(f"architecture {architecture}: no such name. The names are {', '.join(TORCHVISION_BUILDERS)}.")
    state_dict = _read_state_dict(path)
    options: dict[str, Any] = {"num_classes": len(state_dict[CLASSIFIER_BIAS_KEY]), "weights_backbone": None}
    options |= {name: size for name, size in (("min_size", min_size), ("max_size", max_size)) if size}
    module = models.get_model(TORCHVISION_BUILDERS[architecture], **options)
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d | FrozenBatchNorm2d):
            norm.eps = eps
    try:
        module.load_state_dict(state_dict)  # a plain dict has no version, so torchvision renames any old keys
    except RuntimeError as error:
        cause = str(error).split("\n")[1].strip()[:120]
        raise RcnnError(f"{path}: does not match {architecture} ({cause}...). Check --architecture.") from error
    return _set_name_and_threshold(from_torchvision(module, classes), f"torchvision-{architecture}")


def _read_state_dict(path: PathLike) -> dict[str, Tensor]:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise RcnnError(f"{path}: cannot be read: {error.strerror}") from error
    except Exception as error:  # a damaged pickle can raise almost any exception
        raise RcnnError(
            f"{path}: is damaged, or holds objects that are unsafe to load. Save `model.state_dict()` alone."
        ) from error
    candidates = [checkpoint, *checkpoint.values()] if isinstance(checkpoint, dict) else []
    for state_dict in (candidate for candidate in candidates if isinstance(candidate, dict)):
        keys = [key for key in state_dict if isinstance(key, str)]
        if bias_keys := [key for key in keys if key.endswith(CLASSIFIER_BIAS_KEY)]:
            prefix = bias_keys[0].removesuffix(CLASSIFIER_BIAS_KEY)  # added by DDP, torch.compile or Lightning
            return {key.removeprefix(prefix): state_dict[key] for key in keys if key.startswith(prefix)}
    raise RcnnError(f"{path}: holds no state dict of a torchvision Faster R-CNN")


def _set_name_and_threshold(model: Model, name: str) -> Model:
    metadata = dataclasses.replace(model.metadata, name=name, threshold=DISPLAY_THRESHOLD)
    return Model(model.detector, model.config, metadata)
