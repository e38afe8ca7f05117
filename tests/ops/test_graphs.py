"""`GraphedFunction` on the CPU, with a fake CUDA graph that records operators and replays them on the same memory."""

import functools
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import build_tiny_config, build_tiny_settings
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import rcnn
from rcnn.models.build import build_detector
from rcnn.ops import graphs
from rcnn.ops.backend import force_static_shapes
from rcnn.ops.graphs import GraphedFunction
from rcnn.storage.metadata import ModelMetadata

CPU = torch.device("cpu")


class RecordedGraph(TorchDispatchMode):
    """As in a CUDA graph, a capture leaves no effect, a replay runs no Python code, and reading a value is an error."""

    def capture_begin(self, pool, capture_error_mode):
        self.calls, self.overwritten = [], []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        for tensor, value in reversed(self.overwritten):
            tensor.copy_(value)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        for schema, value in zip(function._schema.arguments, args, strict=False):
            if schema.alias_info and schema.alias_info.is_write:
                self.overwritten += [(tensor.data, tensor.clone()) for tensor in tree_leaves(value)]
        result = function(*args, **(kwargs or {}))
        self.calls.append((function, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, result in self.calls:
            for output, value in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(output, torch.Tensor) and output.data_ptr() != value.data_ptr():
                    output.data.copy_(value)


@pytest.fixture
def enable_graphs(monkeypatch):
    monkeypatch.setattr("rcnn.ops.convolution._is_eager_cpu", lambda input: False)  # numba is invisible to the recorder
    for name in ("graph_pool_handle", "Stream", "stream", "device", "synchronize", "empty_cache"):
        monkeypatch.setattr(graphs.torch.cuda, name, lambda *arguments: nullcontext())
    monkeypatch.setattr(graphs.torch.cuda, "CUDAGraph", RecordedGraph)
    with force_static_shapes():
        yield lambda: monkeypatch.setattr(graphs, "uses_triton", lambda device: True)


def test_each_call_has_one_effect_and_actions_run_between_graphs(enable_graphs):
    enable_graphs()
    total, seen = torch.zeros(()), []

    def accumulate(values):
        doubled = 2 * values
        function.run_eagerly(lambda: seen.append(doubled.add_(1).sum().item()))
        return total.add_(doubled.sum()) + 0

    function = GraphedFunction(accumulate, CPU, state=[total])
    results = [function(torch.full((size,), 1.0 * step)).item() for step, size in enumerate([1, 1, 3, 1, 3, 3, 1])]
    assert seen == [1, 3, 15, 7, 27, 33, 13]
    assert results == np.cumsum(seen).tolist()
    assert function.capture_count == 2


def test_a_function_that_replays_wrongly_stays_eager(enable_graphs, capsys):
    enable_graphs()
    factors = []
    function = GraphedFunction(lambda values: values * (factors.append(0) or len(factors)), CPU)
    assert [function(torch.ones(1)).item() == len(factors) for _ in range(4)] == [True] * 4
    assert "graphs are off" in capsys.readouterr().err


def test_a_function_that_cannot_be_captured_stays_eager(enable_graphs, capsys):
    enable_graphs()
    function = GraphedFunction(lambda values: values * values.item(), CPU)
    assert [function(torch.tensor(value)).item() for value in (1, 2, 3)] == [1, 4, 9]
    assert "not permitted" in capsys.readouterr().err


@pytest.mark.parametrize(("model", "overrides"), [("small", {"train.accumulate": 2}), ("faster-rcnn", {})])
def test_replayed_training_equals_eager_training(enable_graphs, squares_directory, tmp_path, capsys, model, overrides):
    dataset = rcnn.read_dataset(squares_directory, split="train")[:5]
    settings = build_tiny_settings(model, **overrides, **{"train.mixed_precision": False})
    options = {"model": model, "epochs": 4 if model == "small" else 1, "val": "none", "settings": settings}
    rcnn.train(dataset, out=tmp_path / "eager", device="cpu", **options)
    enable_graphs()
    rcnn.train(dataset, out=tmp_path / "replayed", device="cpu", **options)
    assert "graphs are off" not in capsys.readouterr().err
    actual, expected = (load_file(tmp_path / name / "model.safetensors") for name in ("replayed", "eager"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_replayed_batches_of_mixed_sizes_equal_single_images(enable_graphs, monkeypatch):
    torch.manual_seed(0)
    config = build_tiny_config()
    create_model = functools.partial(
        rcnn.Model, build_detector(config, 1).eval(), config, ModelMetadata("small", ("a",), (1,))
    )
    rng = np.random.default_rng(0)
    images = [rng.integers(0, 256, (*size, 3), np.uint8) for size in [(96, 128), (90, 120), (128, 40)] * 4 + [(70, 70)]]
    expected = create_model().predict(images, 0)
    enable_graphs()
    monkeypatch.setattr("rcnn.models.runner.get_prediction_batch_size", lambda device: 3)
    model = create_model()
    for actual, reference in zip(model.predict(images, 0), expected, strict=True):
        np.testing.assert_allclose(actual.boxes[:5], reference.boxes[:5], atol=0.01)
    assert model.runner.graphed_detect.capture_count > 0
    assert sum(map(len, expected)) > len(images)
