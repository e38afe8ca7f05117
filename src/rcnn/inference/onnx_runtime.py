"""The only module that imports ONNX Runtime, so that its telemetry is always off.

Telemetry is on by default on every platform, and starts during the import. Import this module before calling a library
that may import ONNX Runtime itself, as `torch.onnx` and `onnxscript` do on demand.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from rcnn.errors import require_extra

__all__ = ["onnxruntime"]


@contextmanager
def _set_environment_variable(name: str, value: str) -> Iterator[None]:
    previous_value = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if previous_value is None:
            del os.environ[name]
        else:
            os.environ[name] = previous_value


# The variable is read once, during the import, and applies for the lifetime of the process (see its Privacy.md).
with require_extra("onnx"), _set_environment_variable("ORT_DISABLE_TELEMETRY", "1"):
    import onnxruntime  # noqa: TID251

# For the Windows builds that ignore the variable, and for a process that had already imported ONNX Runtime.
onnxruntime.disable_telemetry_events()
