"""Decoded training images, at no more than the resolution that training needs."""

import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from rcnn.data import Dataset, read_image_array
from rcnn.errors import RcnnError, capture_error
from rcnn.ops.backend import copy_to_device, stack_on_device
from rcnn.ops.warp import get_render_device, resize_images
from rcnn.settings.backbone import InputSettings
from rcnn.settings.training import TrainSettings
from rcnn.structures.intensity import IntensityMapping

MAX_THREAD_COUNT = 12
DEVICE_MEMORY_FRACTION = 0.25


class ImageCache:
    """Images stay in the memory of the device that renders the crops while they fit, and others are decoded each time.

    The first images to arrive are kept, which is optimal for a shuffled order.
    """

    def __init__(
        self,
        dataset: Dataset,
        input_settings: InputSettings,
        settings: TrainSettings,
        intensity_mapping: IntensityMapping | None,
        device: torch.device,
    ) -> None:
        self.dataset, self.intensity_mapping, self.device = dataset, intensity_mapping, get_render_device(device)
        self.scales = (input_settings.compute_scale(dataset.sizes) * settings.zoom**0.5).clip(max=1)
        self.free_bytes = settings.cache_megabytes * 2**20
        if self.free_bytes and self.device.type != "cpu":
            self.free_bytes = int(DEVICE_MEMORY_FRACTION * torch.cuda.mem_get_info(self.device)[0])
        self.images: dict[int, Tensor] = {}
        self.pending: dict[int, Future[Tensor | RcnnError]] = {}
        # When the model runs on the CPU, a decoding thread would only take a core from it.
        thread_count = min(os.cpu_count() or 1, MAX_THREAD_COUNT)
        self.executor = None if device.type == "cpu" else ThreadPoolExecutor(thread_count)

    def prefetch(self, indices: Iterable[int]) -> None:
        if self.executor is None:
            return
        for index in indices:
            if index not in self.images and index not in self.pending:
                self.pending[index] = self.executor.submit(capture_error, self._decode, index)

    def get_image(self, index: int) -> Tensor | RcnnError:
        """Return the contiguous (h, w, 3) uint8 pixels, or the error that reading them raised."""
        if index in self.images:
            return self.images[index]
        future = self.pending.pop(index, None)
        image = future.result() if future else capture_error(self._decode, index)
        if isinstance(image, RcnnError):
            return image
        image = copy_to_device(image.numpy(), self.device)
        if image.numel() <= self.free_bytes:
            self.free_bytes -= image.numel()
            self.images[index] = image
        return image

    def close(self) -> None:
        if self.executor:
            self.executor.shutdown(cancel_futures=True)
        self.images, self.pending = {}, {}

    def _decode(self, index: int) -> Tensor:
        scale = float(self.scales[index])
        width, height = (max(round(side * scale), 1) for side in self.dataset.sizes[index].tolist())
        pixels = read_image_array(self.dataset.paths[index], self.intensity_mapping, scale)
        resized = resize_images(stack_on_device([pixels], torch.device("cpu")), (height, width))
        return resized[0].permute(1, 2, 0).contiguous()
