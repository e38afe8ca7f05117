"""Tensors with a JSON record in one safetensors file: the container of both the model file and the checkpoint."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rcnn.storage.files import write_atomically
from rcnn.storage.header import FileKind, create_header, parse_header, report_damage, write_checksum


def write_tensor_file(path: Path, kind: FileKind, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
    header = create_header(kind, record)
    with write_atomically(path) as temporary_path:
        temporary_path.touch()
        mode = temporary_path.stat().st_mode  # safetensors creates a file that only its owner can read
        try:
            save_file(
                {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, temporary_path, header
            )
        except SafetensorError as error:
            raise OSError(str(error)) from error
        temporary_path.chmod(mode)
        write_checksum(temporary_path, header)
        with temporary_path.open("r+b") as file:  # or a power failure could leave the final name on an empty file
            os.fsync(file.fileno())


def read_tensor_file(path: Path, kind: FileKind) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the record as stored, after verifying the checksum.

    The tensors are copies. safetensors maps the file into memory, and Windows cannot replace a mapped file.
    """
    with report_damage(path, kind, SafetensorError), safe_open(path, "pt") as file:
        record = parse_header(path, kind, file.metadata() or {})
        return {name: file.get_tensor(name).clone() for name in file.keys()}, record  # noqa: SIM118
