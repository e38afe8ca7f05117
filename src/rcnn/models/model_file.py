"""The model file: everything that is needed to rebuild a detector offline."""

from pathlib import Path

import torch

from rcnn.config import Config
from rcnn.errors import RcnnError
from rcnn.models.build import build_detector
from rcnn.models.detector import Detector
from rcnn.models.tensor_file import read_tensor_file, write_tensor_file
from rcnn.storage.header import report_damage
from rcnn.storage.metadata import ModelMetadata, decode_model_record, encode_model_record
from rcnn.storage.migration import migrate_file

MODEL_FILE = "model.safetensors"


def write_model_file(path: Path, detector: Detector, config: Config, metadata: ModelMetadata) -> None:
    write_tensor_file(path, "model", detector.state_dict(), encode_model_record(config, metadata))


def read_model_weights(path: Path) -> tuple[dict[str, torch.Tensor], Config, ModelMetadata]:
    """Read a model file, or the one in a run directory, without building its detector."""
    path = path / MODEL_FILE if path.is_dir() else path
    if not path.is_file():
        raise RcnnError(f"{path}: no such file. Give a directory written by `rcnn train`, or its {MODEL_FILE}.")
    stored_weights, stored_record = read_tensor_file(path, "model")
    with report_damage(path, "model", RcnnError):
        record, weights = migrate_file(stored_record, stored_weights)
        config, metadata = decode_model_record(record)
        if not all(tensor.sum().isfinite() for tensor in weights.values()):
            raise ValueError("some weights are not finite")
    return weights, config, metadata


def read_model_file(path: Path) -> tuple[Detector, Config, ModelMetadata]:
    weights, config, metadata = read_model_weights(path)
    # `fork_rng` leaves the caller's random state unchanged.
    with report_damage(path, "model", RcnnError, RuntimeError), torch.random.fork_rng(devices=[]):
        return build_detector(config, len(metadata.classes), weights=weights), config, metadata
