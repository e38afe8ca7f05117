"""Which kernels a device runs, and whether tensor shapes may depend on tensor values there."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from llvmlite.binding import get_host_cpu_features
from torch import Tensor

from rcnn.console import log_message

_STATIC_SHAPES_FORCED = ContextVar("static_shapes_forced", default=False)


def uses_triton(device: torch.device) -> bool:
    return device.type == "cuda" and _can_run_triton(device)


def supports_bfloat16(device: torch.device) -> bool:
    """Return whether `device` is a CPU with bfloat16 instructions. Without them, it is far slower than float32."""
    return device.type == "cpu" and _has_bfloat16_instructions()


def get_prediction_batch_size(device: torch.device) -> int:
    """A CPU is as busy with one image as with several. A GPU needs a batch."""
    return 8 if uses_triton(device) else 1


def select_prediction_dtype(device: torch.device, half: bool, bfloat16: bool) -> torch.dtype:
    """Return the dtype of convolutions and matrix products: `half` applies to CUDA, and `bfloat16` to the CPU."""
    if half and device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if bfloat16 and supports_bfloat16(device) else torch.float32


def select_training_dtype(device: torch.device, allow_cpu_bfloat16: bool) -> torch.dtype:
    """Return the dtype of convolutions and matrix products under mixed precision."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if allow_cpu_bfloat16 and supports_bfloat16(device) else torch.float32


def has_static_shapes(device: torch.device) -> bool:
    """Return whether the host must not read tensor values, so that it can launch a whole step without waiting."""
    return _STATIC_SHAPES_FORCED.get() or uses_triton(device)


@contextmanager
def force_static_shapes() -> Iterator[None]:
    """Use the padded shapes of CUDA on every device, so that they can be tested without a GPU."""
    token = _STATIC_SHAPES_FORCED.set(True)
    try:
        yield
    finally:
        _STATIC_SHAPES_FORCED.reset(token)


@contextmanager
def use_deterministic_convolutions() -> Iterator[None]:
    """Exclude the cuDNN algorithms whose gradients differ between runs."""
    previous, torch.backends.cudnn.deterministic = torch.backends.cudnn.deterministic, True
    try:
        yield
    finally:
        torch.backends.cudnn.deterministic = previous


def get_constant(values: Sequence[float], like: Tensor) -> Tensor:
    """Return `values` with the dtype and device of `like`. The result may be shared, and must not be modified.

    A CUDA graph cannot capture a copy from the host, so CUDA constants are created once, in the eager warm-up call.
    """
    if like.is_cuda and not torch.compiler.is_exporting():
        return _create_constant(tuple(values), like.dtype, like.device)
    return like.new_tensor(values)


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`. A copy to CUDA does not wait for the queued kernels."""
    if device.type != "cuda":
        return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device)
    return stack_on_device([array], device)[0]


def stack_on_device(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """`copy_to_device(np.stack(arrays), device)`, with at most one copy on the host."""
    if len(arrays) == 1 and device.type != "cuda":
        return copy_to_device(arrays[0], device)[None]
    dtype = getattr(torch, arrays[0].dtype.name)
    stacked = torch.empty(len(arrays), *arrays[0].shape, dtype=dtype, pin_memory=device.type == "cuda")
    np.stack(arrays, out=stacked.numpy())
    return stacked.to(device, non_blocking=device.type == "cuda")


@functools.cache
def _create_constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # autograd refuses tensors that were created in inference mode
        return torch.tensor(values, dtype=dtype, device=device)


@functools.cache
def _has_bfloat16_instructions() -> bool:
    return torch.backends.mkldnn.is_available() and bool(get_host_cpu_features().get("avx512bf16"))


@functools.cache
def _can_run_triton(device: torch.device) -> bool:
    """Triton is absent on Windows, and elsewhere needs a C compiler and Python's headers for its launcher."""
    try:
        from rcnn.ops.cuda.nms import run_nms

        indices = torch.zeros(1, 1, dtype=torch.long, device=device)
        run_nms(torch.zeros(1, 1, 4, device=device), indices, indices, indices[0], 0.5, 1)
    except Exception as error:  # Triton, the compiler and the driver share no exception type
        cause = str(error).strip().partition("\n")[0]
        log_message(f"Triton cannot run on {device} ({cause}), so CUDA graphs are off and slower kernels are used.")
        return False
    return True
