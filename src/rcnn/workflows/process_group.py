"""The process group of a workflow."""

from rcnn.process_group import ProcessGroup, get_world_size


def create_process_group() -> ProcessGroup:
    """Join torchrun's processes if it started this one. A single process does not import torch."""
    if get_world_size() == 1:
        return ProcessGroup()
    from rcnn.training.distributed import TorchProcessGroup

    return TorchProcessGroup()
