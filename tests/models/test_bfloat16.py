import json

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import rcnn
from rcnn.cli.app import app
from rcnn.ops import backend, convolution


@pytest.fixture
def bfloat16_cpu(monkeypatch):
    """On a CPU without bfloat16 instructions, torch's slow reference kernels are used in place of oneDNN's."""
    is_supported = backend.supports_bfloat16(torch.device("cpu"))
    monkeypatch.setattr(convolution, "supports_bfloat16", lambda device: is_supported)
    monkeypatch.setattr(backend, "_has_bfloat16_instructions", lambda: True)


@pytest.fixture
def cpu_model(trained_model):
    return rcnn.load(trained_model.folder, "cpu")


def test_bfloat16_is_explicit_and_keeps_output_layers_in_float32(cpu_model, squares_directory, bfloat16_cpu):
    path = rcnn.read_dataset(squares_directory).split("test").paths[0]
    assert cpu_model.runner.dtype == torch.float32
    model, dtypes = cpu_model.with_settings({"bfloat16": True}), {}
    for name, layer in model.runner.network.named_modules():
        if name.endswith(("fc6", "classifier", "box_regressor")):
            layer.register_forward_hook(lambda _, __, output, name=name: dtypes.update({name: output.dtype}))
    expected, actual = cpu_model.predict(path)[:1], model.predict(path)
    assert dtypes.pop("box_stages.0.body.fc6") == torch.bfloat16
    assert list(dtypes.values()) == [torch.float32] * 4
    box_errors = np.abs(actual.boxes - expected.boxes).max(1)
    assert 0 < box_errors.min() < 1
    assert actual.scores[box_errors.argmin()] == pytest.approx(expected.scores[0], abs=0.05)
    assert {weight.dtype for weight in model.detector.parameters()} == {torch.float32}  # for `save` and fine-tuning


def test_commands_take_the_option(cpu_model, squares_directory, bfloat16_cpu):
    def run_command(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--device", "cpu", "--json", "--bfloat16"])
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    path, model = (
        rcnn.read_dataset(squares_directory).split("test").paths[0],
        cpu_model.with_settings({"bfloat16": True}),
    )
    assert (
        run_command("predict", model.folder, path) == model.predict(path).to_dict() != cpu_model.predict(path).to_dict()
    )
    assert run_command("evaluate", model.folder, squares_directory)["ap"] == rcnn.evaluate(model, squares_directory).ap


def test_unsupported_cpu_uses_float32_and_says_so(cpu_model, squares_directory, monkeypatch, capsys):
    monkeypatch.setattr(backend, "_has_bfloat16_instructions", lambda: False)
    path = rcnn.read_dataset(squares_directory).split("test").paths[0]
    (detections,) = rcnn.predict(cpu_model, path, bfloat16=True)
    assert "float32 is used" in capsys.readouterr().err
    np.testing.assert_array_equal(detections.boxes, cpu_model.predict(path).boxes)


def test_results_file_is_refused(squares_directory, tmp_path):
    (tmp_path / "results.json").write_text("[]")
    with pytest.raises(rcnn.RcnnError, match="is a results file"):
        rcnn.evaluate(tmp_path / "results.json", squares_directory, bfloat16=True)
