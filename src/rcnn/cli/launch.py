"""`--devices N`: runs the current command in N worker processes on this machine, through torchrun."""

import logging
import os
import sys

from rcnn.errors import RcnnError
from rcnn.process_group import get_world_size


def launch_workers(worker_count: int, device: str | None) -> None:
    """Return immediately in a worker process. The launcher waits for its workers, then exits with their status."""
    if worker_count == 1 or get_world_size() > 1:
        return
    import torch
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main

    gpu_count = torch.cuda.device_count()
    has_too_few_gpus = device != "cpu" and 0 < gpu_count < worker_count
    if device not in (None, "cpu", "cuda") or has_too_few_gpus:
        raise RcnnError(
            f"--devices {worker_count}: needs --device cpu, or {worker_count} CUDA GPUs. There are {gpu_count}."
        )
    os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // worker_count, 1)))
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    torchrun_options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={worker_count}"]
    try:
        main([*torchrun_options, "-m", "rcnn", *sys.argv[1:]])
    except SignalException as error:
        sys.exit(128 + error.sigval)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        sys.exit(failure.exitcode if failure.exitcode > 0 else f"error: process {rank} got {failure.signal_name()}")
    sys.exit(0)
