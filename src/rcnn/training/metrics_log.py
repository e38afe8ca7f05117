"""The log of a run: `metrics.jsonl` and, on request, TensorBoard event files."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rcnn.config import flatten_dict
from rcnn.errors import require_extra
from rcnn.storage.files import report_write_errors, write_text

METRICS_FILE = "metrics.jsonl"


class MetricsLog:
    def __init__(self, directory: Path, use_tensorboard: bool) -> None:
        self.path = directory / METRICS_FILE
        self.tensorboard_directory = directory / "tensorboard" if use_tensorboard else None
        self._writer: Any = None
        if use_tensorboard:
            with require_extra("tensorboard"):
                import tensorboard as _  # noqa: F401  (to fail before the first epoch, not after it)

    def append(self, record: Mapping[str, Any]) -> None:
        with report_write_errors(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        self._write_scalars(record)

    def rewrite(self, records: Sequence[Mapping[str, Any]]) -> None:
        """Replace the log, to discard what was written after the checkpoint that a run resumes from."""
        write_text(self.path, "".join(json.dumps(record) + "\n" for record in records))
        if self.tensorboard_directory is not None:
            shutil.rmtree(self.tensorboard_directory, ignore_errors=True)
        for record in records:
            self._write_scalars(record)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _write_scalars(self, record: Mapping[str, Any]) -> None:
        if self.tensorboard_directory is None:
            return
        from torch.utils.tensorboard import SummaryWriter

        self._writer = self._writer or SummaryWriter(self.tensorboard_directory, flush_secs=10)
        for name, value in flatten_dict(record).items():
            if isinstance(value, float) and name != "seconds":
                self._writer.add_scalar(f"{record['stage']}/{name}", value, record.get("step", 0))
