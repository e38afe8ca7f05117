"""Time NMS, RoI align and RoI pool beside torchvision's, on the same inputs and threads."""

import timeit

import torch
import torchvision

from rcnn import ops

HEIGHT, WIDTH = 800, 1088


def create_random_boxes(count, min_side=32, max_side=400):
    centers = torch.rand(count, 2) * torch.tensor([WIDTH, HEIGHT])
    sizes = min_side + torch.rand(count, 2) * (max_side - min_side)
    return ops.clip_boxes(torch.cat([centers - sizes / 2, centers + sizes / 2], 1), (HEIGHT, WIDTH))


def measure_milliseconds(function, repeat_count):
    function()
    return 1000 * min(timeit.repeat(function, number=1, repeat=repeat_count))


def print_comparison(title, rcnn_function, *torchvision_functions):
    """torchvision's time is that of its fastest variant."""
    latency = measure_milliseconds(rcnn_function, 10)
    baseline = min(measure_milliseconds(function, 2) for function in torchvision_functions)
    print(f"| {title} | {baseline:.0f} | {latency:.1f} | {baseline / latency:.0f}x |")


def benchmark_pooling(name, function_name, channel_count, box_count, stride, *options):
    contiguous_map = torch.randn(1, channel_count, HEIGHT // stride, WIDTH // stride)
    channels_last_map = contiguous_map.contiguous(memory_format=torch.channels_last)
    arguments = ([create_random_boxes(box_count)], 7, 1 / stride, *options)

    def build_workload(library, feature_map, with_backward):
        pool, feature_map = getattr(library, function_name), feature_map.detach().requires_grad_(with_backward)
        output_gradient = torch.randn_like(pool(feature_map, *arguments))

        def run_workload():
            pooled = pool(feature_map, *arguments)
            return torch.autograd.grad(pooled, feature_map, output_gradient) if with_backward else pooled

        return run_workload

    for with_backward, suffix in ((False, ""), (True, ", with backward")):
        print_comparison(
            f"{name}, {box_count:,} boxes x {channel_count} channels{suffix}",
            build_workload(ops, channels_last_map, with_backward),
            build_workload(torchvision.ops, contiguous_map, with_backward),
            build_workload(torchvision.ops, channels_last_map, with_backward),
        )


def main():
    torch.manual_seed(0)
    print(f"{torch.get_num_threads()} threads\n\n| Work | torchvision, ms | rcnn, ms | Ratio |\n|---|---|---|---|")
    boxes, scores = create_random_boxes(12_000), torch.rand(12_000)
    for limit, description in ((2000, "2,000 kept"), (None, "no limit")):
        assert torch.equal(ops.nms(boxes, scores, 0.7, limit), torchvision.ops.nms(boxes, scores, 0.7)[:limit])
        print_comparison(
            f"NMS, 12,000 boxes, {description}",
            lambda limit=limit: ops.nms(boxes, scores, 0.7, limit),
            lambda limit=limit: torchvision.ops.nms(boxes, scores, 0.7)[:limit],
        )
    benchmark_pooling("RoI align", "roi_align", 256, 1000, 8, 2, True)
    benchmark_pooling("RoI pool", "roi_pool", 512, 2000, 16)


if __name__ == "__main__":
    main()
