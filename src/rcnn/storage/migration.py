"""Conversion of model files, checkpoints and ONNX metadata of formats 1 to 3. No other module knows an old name."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from rcnn.config import flatten_dict

# The settings that a file of each version lacks, at the values that it implies. They never follow the current defaults.
_VERSION_3_SETTINGS: dict[str, Any] = {"bfloat16": False}
_VERSION_2_SETTINGS = _VERSION_3_SETTINGS | {"edges.bin_samples": 2, "train.turn": 0.0}
_VERSION_1_SETTINGS = _VERSION_2_SETTINGS | {
    "edges.channels": 0,
    "edges.size": 14,
    "edges.context": 0.5,
    "edges.samples": 16,
    "edges.positive_iou": 0.6,
    "edges.min_score": 0.2,
    "edges.weight": 0.9,
    "train.backbone_muon": 0.0,
    "train.mixup": 0.0,
}
_IMPLIED_SETTINGS = {1: _VERSION_1_SETTINGS, 2: _VERSION_2_SETTINGS, 3: _VERSION_3_SETTINGS}

# Patterns and replacements for the start of a tensor's name, applied in order.
_RENAMED_LAYERS = (
    (r"backbone\.pyramid\.lateral\.", "backbone.lateral_convs."),
    (r"backbone\.pyramid\.smooth\.", "backbone.output_convs."),
    (r"rpn\.conv\.", "rpn.convs.0."),
    (r"rpn\.more\.(\d+)\.", lambda match: f"rpn.convs.{int(match[1]) + 1}."),
    (r"rpn\.", "proposal_generator."),
    (r"heads\.", "box_stages."),
    (r"(proposal_generator|box_stages\.\d+)\.score\.", r"\1.classifier."),
    (r"(proposal_generator|box_stages\.\d+)\.move\.", r"\1.box_regressor."),
)
_RENAMED_EDGE_LAYERS = {
    "fine": "fine_projection",
    "coarse": "coarse_projection",
    "first": "conv1",
    "second": "conv2",
    "along": "axis_convs",
    "move": "edge_predictor",
}
_ALTERNATING_FROZEN_PARTS = (
    ("box_stages", "instance_heads"),
    ("proposal_generator",),
    ("backbone", "box_stages", "instance_heads"),
    ("backbone", "proposal_generator"),
)


def migrate_file[Array](
    record: Mapping[str, Any], tensors: Mapping[str, Array], trainable_shapes: Mapping[str, Sequence[int]] | None = None
) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the record and the tensors of a file of any format version, as the current version would store them.

    Old checkpoints key optimizer state by position. Naming it takes `trainable_shapes`: the shapes of the detector's
    trainable parameters, by name and in order. Without them, that state is omitted.
    """
    version = record["format_version"]
    if version not in _IMPLIED_SETTINGS:
        return dict(record), dict(tensors)
    is_checkpoint = "identity" in record
    settings: dict[str, Any] = _IMPLIED_SETTINGS[version] | flatten_dict(
        record["identity" if is_checkpoint else "config"]
    )
    stage_count = len(settings["head.positive_ious"])
    if not is_checkpoint:
        return {**record, "config": settings}, {_rename(name, stage_count): value for name, value in tensors.items()}

    state = dict(record["position"])
    state["phase_index"] = state.pop("stage")
    state["elapsed_seconds"] = state.pop("elapsed")
    state["is_finished"] = state.pop("finished")
    state["loss_sums"] = state.pop("tally")
    state["loss_step_count"] = int(state["loss_sums"].pop("steps", 0))
    parameter_names = _list_optimizer_parameters(settings, state["phase_index"], trainable_shapes or {})
    migrated = {}
    for name, value in tensors.items():
        section, *path = name.split("/")
        if section == "weights":
            migrated[f"weights/{_rename(path[0], stage_count)}"] = value
        elif section == "regions":
            migrated[f"proposals/{path[0]}"] = value
        elif path[0] == "gain":
            migrated[f"optimizer/{_rename(path[1], stage_count)}/gain"] = value
        elif trainable_shapes:
            optimizer_index, position, key = path
            migrated[f"optimizer/{parameter_names[int(optimizer_index)][int(position)]}/{key}"] = value
    # These runs split validation images off one by one, and scaled each deep image by its own maximum.
    return {"identity": settings, "state": state, "split_by_group": False, "intensity_mapping": None}, migrated


def _rename(name: str, stage_count: int) -> str:
    if name.startswith(edge_head_prefix := f"heads.{stage_count}."):
        layer, _, rest = name.removeprefix(edge_head_prefix).partition(".")
        return f"instance_heads.0.{_RENAMED_EDGE_LAYERS[layer]}.{rest}"
    for pattern, replacement in _RENAMED_LAYERS:
        name = re.sub(f"^{pattern}", replacement, name)
    return name


def _list_optimizer_parameters(
    settings: Mapping[str, Any], phase_index: int, shapes: Mapping[str, Sequence[int]]
) -> tuple[list[str], list[str]]:
    """Return the parameter names of optimizer 0 (AdamW or SGD) and 1 (Muon), in the order of the old groups."""
    frozen_parts = _ALTERNATING_FROZEN_PARTS[min(phase_index, 3)] if settings["schedule"] == "alternating" else ()
    groups = defaultdict(list)
    for name, shape in shapes.items():
        if name.startswith(frozen_parts):
            continue
        is_trunk = name.startswith("backbone.trunk.")
        is_output = name.split(".")[-2] in ("classifier", "box_regressor", "edge_predictor")
        factor = (
            settings["train.backbone_lr_factor"] if is_trunk else settings["train.output_lr_factor"] if is_output else 1
        )
        is_matrix = len(shape) > 1 and not is_output and min(shape[0], math.prod(shape[1:])) >= 32
        uses_muon = is_matrix and settings["train.optimizer"] == "muon"
        if uses_muon and is_trunk:
            uses_muon = settings["train.backbone_muon"] > 0 and ".se." not in name
            factor *= settings["train.backbone_muon"] if uses_muon else 1
        weight_decay = settings["train.weight_decay"] if len(shape) > 1 else 0
        groups[uses_muon, factor, weight_decay].append(name)
    names: tuple[list[str], list[str]] = [], []
    for (uses_muon, _, _), group_names in groups.items():
        names[uses_muon].extend(group_names)
    return names
