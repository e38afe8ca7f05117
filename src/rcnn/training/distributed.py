"""A `ProcessGroup` on torch.distributed. Gloo carries CPU tensors and JSON, and NCCL carries CUDA tensors."""

import atexit
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from rcnn.process_group import ProcessGroup, get_rank, get_restart_counts, get_world_size

# Other ranks wait while rank 0 fits SVMs. The death of a rank closes its sockets, which is noticed at once.
PROCESS_GROUP_TIMEOUT = timedelta(days=1)
RENDEZVOUS_TIMEOUT = timedelta(minutes=15)


class TorchProcessGroup(ProcessGroup):
    def __init__(self) -> None:
        self.rank, self.world_size = get_rank(), get_world_size()
        if distributed.is_initialized():
            return
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and distributed.is_nccl_available() else "gloo"
        store, _, _ = next(distributed.rendezvous("env://", timeout=RENDEZVOUS_TIMEOUT))
        # The launcher's store outlives a restart, and still holds the addresses of the terminated processes.
        store = distributed.PrefixStore(f"attempt-{get_restart_counts()[0]}", store)
        distributed.init_process_group(
            backend, store=store, rank=self.rank, world_size=self.world_size, timeout=PROCESS_GROUP_TIMEOUT
        )
        atexit.register(lambda: distributed.destroy_process_group() if distributed.is_initialized() else None)

    def all_reduce(self, tensor: Any) -> Any:
        total = tensor.clone()
        distributed.all_reduce(total)
        return total

    def all_gather_bytes(self, payload: bytes) -> list[bytes]:
        lengths = torch.zeros(self.world_size, dtype=torch.long)
        lengths[self.rank] = len(payload)
        lengths = self.all_reduce(lengths)
        buffers = torch.zeros(self.world_size, int(lengths.max()), dtype=torch.uint8)
        local_buffer = torch.zeros_like(buffers[0])
        local_buffer.numpy().data[: len(payload)] = payload
        distributed.all_gather(list(buffers), local_buffer)
        return [buffer[:length].numpy().tobytes() for buffer, length in zip(buffers, lengths.tolist(), strict=True)]


def broadcast_tensors(process_group: ProcessGroup, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the main process's tensors, on the CPU. The other ranks' `tensors` are ignored."""
    if process_group.world_size == 1:
        return dict(tensors)
    layouts = {
        name: (str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)) for name, tensor in tensors.items()
    }
    received = {}
    for name, (dtype, shape) in process_group.broadcast(layouts, dict[str, tuple[str, tuple[int, ...]]]).items():
        is_sender = process_group.is_main
        summand = tensors[name].cpu().contiguous() if is_sender else torch.zeros(shape, dtype=getattr(torch, dtype))
        received[name] = process_group.all_reduce(summand)
    return received
