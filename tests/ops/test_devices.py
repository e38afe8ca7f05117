import platform
import subprocess
import sys

import pytest
import torch

from rcnn.errors import RcnnError
from rcnn.ops.devices import report_out_of_memory, select_device

# This runs in a new process, whose heap has no free space from other tests.
HEAP_SCRIPT = """
import ctypes, os
from rcnn.ops.devices import retain_freed_memory

libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]

def get_resident_mebibytes():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 2**20

def write_and_free(block_count):
    addresses = [ctypes.memset(libc.malloc(2**23), 1, 2**23) for _ in range(block_count)]
    for address in addresses:
        libc.free(address)

baseline = get_resident_mebibytes()
with retain_freed_memory():
    write_and_free(25)
    print(get_resident_mebibytes() - baseline)
print(get_resident_mebibytes() - baseline)
write_and_free(25)
print(get_resident_mebibytes() - baseline)
"""


@pytest.fixture
def no_accelerator(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)


@pytest.mark.usefixtures("no_accelerator")
@pytest.mark.parametrize("name", [None, "cpu", "cpu:0", torch.device("cpu")])
def test_cpu_is_selected(name):
    assert select_device(name) == torch.device("cpu")


@pytest.mark.usefixtures("no_accelerator")
@pytest.mark.parametrize("name", ["cuda", "cuda:3", "mps", "xla", "nonsense", "meta", "mkldnn", "cuda:-1", "0", ""])
def test_missing_device_is_reported_in_one_line(name):
    with pytest.raises(RcnnError) as error:
        select_device(name)
    assert str(error.value) == f"device {name}: is not available. The available devices are: cpu."


@pytest.mark.parametrize("name", ["cuda:2", "cuda:256", "mps"])
def test_error_lists_the_available_gpus(monkeypatch, name):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    with pytest.raises(RcnnError, match=r"are: cpu, cuda, cuda:0, cuda:1\.$"):
        select_device(name)


def test_only_allocation_failures_are_reported_as_out_of_memory():
    with pytest.raises(RcnnError, match=r"^out of memory\. Lower it\.$"), report_out_of_memory("Lower it."):
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="size"), report_out_of_memory("Lower it."):
        torch.zeros(2) + torch.zeros(3)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="specific to glibc")
def test_freed_memory_is_retained_only_within_the_scope():
    output = subprocess.check_output([sys.executable, "-c", HEAP_SCRIPT], text=True)
    within_scope, at_exit, after_next_free = map(int, output.split())
    assert within_scope > 190
    assert at_exit < 20
    assert after_next_free < 80  # glibc's dynamic trim threshold is at most 64 MiB
