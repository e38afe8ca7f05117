"""Device selection, synchronisation and memory handling."""

import ctypes
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rcnn.errors import RcnnError
from rcnn.process_group import get_local_rank, get_world_size

# Freeing a memory-mapped block of up to 32 MiB raises glibc's dynamic mmap threshold to its size; see mallopt(3).
# Smaller blocks are then reused from the heap. Otherwise page faults take up to half of a small model's time.
MMAP_THRESHOLD_BYTES = 31 * 2**20
RETAINED_HEAP_BYTES = 2**30


def select_device(name: str | torch.device | None) -> torch.device:
    """Return the device called `name`, with its index. For None, return the accelerator if there is one, or the CPU."""
    torch.empty(MMAP_THRESHOLD_BYTES, dtype=torch.uint8)  # allocated and freed at once
    if str(name) in ("cpu", "cpu:0"):
        return torch.device("cpu")
    accelerators = _list_accelerators()
    if name is None:
        name = accelerators[0] if accelerators else "cpu"
    if str(name) == "cuda" and get_world_size() > 1:
        name = f"cuda:{get_local_rank()}"
    available_names = ["cpu", *accelerators]
    if str(name) not in available_names:
        raise RcnnError(f"device {name}: is not available. The available devices are: {', '.join(available_names)}.")
    try:
        device = torch.zeros(1, device=name).device
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise RcnnError(f"device {name}: cannot be initialised ({cause}). Choose another with --device.") from error
    if device.type == "cuda" and get_world_size() > 1:
        torch.cuda.set_device(device)
    return device


def get_gpu_capacity(device: torch.device) -> tuple[int, int]:
    """Return the number of streaming multiprocessors and the bytes of memory of a CUDA device, or zeros."""
    if device.type != "cuda":
        return 0, 0
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count, properties.total_memory


def seed_device(device: torch.device, seed: int) -> None:
    """Seed the default generator of `device`, and no other."""
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


@contextmanager
def fork_random_state(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the CPU's generator, and restore it and that of `device` on exit."""
    devices, device_type = ([], "cuda") if device.type == "cpu" else ([device], device.type)
    with torch.random.fork_rng(devices, device_type=device_type):
        torch.default_generator.manual_seed(seed)
        yield


def synchronize_device(device: torch.device) -> None:
    """Wait for the queued kernels of `device`, so that a timer includes them."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@contextmanager
def report_out_of_memory(advice: str) -> Iterator[None]:
    """Convert an allocation failure on any device to an `RcnnError` that ends with `advice`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("out of memory|allocate memory|enough memory", str(error)):
            raise
        raise RcnnError(f"out of memory. {advice}") from error


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Within the scope, keep freed memory in glibc's heap, so that each training step does not page-fault it in again.

    glibc only trims the top of the heap, so one allocated block protects all the free space below it. That space is
    not resident until it is written. `mallopt` would have the same effect, but it cannot be undone: there is no getter,
    and any call disables the dynamic thresholds for the rest of the process.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.malloc.argtypes, libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    libc.free.argtypes = [ctypes.c_void_p]
    libc.free(libc.malloc(MMAP_THRESHOLD_BYTES))
    block_bytes = MMAP_THRESHOLD_BYTES - 2**20
    addresses = [libc.malloc(block_bytes) or 0 for _ in range(RETAINED_HEAP_BYTES // block_bytes)]  # 0 on failure
    *lower_addresses, top_address = sorted(addresses)
    for address in lower_addresses:
        libc.free(address)
    try:
        yield
    finally:
        libc.free(top_address)
        libc.malloc_trim(0)


def _list_accelerators() -> list[str]:
    """Return the valid names of the available accelerator, such as ["cuda", "cuda:0", "cuda:1"], or an empty list."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return []
    return [accelerator.type, *(f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count()))]
