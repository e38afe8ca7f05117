"""Files in `formats/` were written by the release of each format version. Never write one of them again.

Their tensors repeat a few values, so that they compress well.
"""

import json
import lzma
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors import safe_open
from support import read_metrics, train_tiny_model

import rcnn
from rcnn.storage.header import FORMAT_VERSION
from rcnn.training.checkpoint import CHECKPOINT_FILE
from rcnn.training.train_step import TrainStep

FIXTURE_DIRECTORY = Path(__file__).parent / "formats"
VERSIONS = range(1, FORMAT_VERSION + 1)
ALTERNATING = {"schedule": "alternating", "train.batch_size": 8}


@pytest.fixture(autouse=True)
def fix_fingerprint(monkeypatch):
    """The real one includes the sizes of the PNG files, which vary with zlib."""
    monkeypatch.setattr("rcnn.training.checkpoint.compute_fingerprint", lambda dataset: "squares")


def extract_fixture(name, path):
    path.write_bytes(lzma.decompress((FIXTURE_DIRECTORY / f"{name}.safetensors.xz").read_bytes()))


@pytest.mark.parametrize("version", VERSIONS)
def test_model_of_each_version_gives_its_detections(version, tmp_path):
    extract_fixture(f"model-{version}", tmp_path / "model.safetensors")
    expected = json.loads((FIXTURE_DIRECTORY / f"model-{version}.json").read_text())
    rows, columns, channels = np.indices((96, 128, 3))
    actual = rcnn.load(tmp_path, "cpu").predict(((rows * columns // 16 + 80 * channels) % 256).astype(np.uint8))
    assert list(actual.labels) == [detection["label"] for detection in expected]
    np.testing.assert_allclose(actual.scores, [detection["score"] for detection in expected], atol=1e-4)
    np.testing.assert_allclose(actual.boxes, [detection["box"] for detection in expected], atol=0.01)


@pytest.mark.parametrize("version", VERSIONS)
def test_checkpoint_of_each_version_resumes_with_its_own_settings(version, squares_directory, tmp_path):
    """These runs were interrupted after 8 steps."""
    extract_fixture(f"checkpoint-{version}", tmp_path / CHECKPOINT_FILE)
    model = train_tiny_model(squares_directory, tmp_path, epochs=2, resume=True)
    first, second = read_metrics(tmp_path)
    assert (first["step"], second["step"]) == (6, 12)
    assert ("edges" in second["losses"]) == (version > 1)
    assert len(model.config.head.positive_ious) == (2 if version == 1 else 1)


@pytest.mark.parametrize(
    ("name", "model", "overrides"),
    [
        ("muon", "medium", {"backbone": "test_efficientnet"}),
        ("sgd", "rcnn", {"train.optimizer": "sgd"}),
        *[(f"alternating-{number}", "faster-rcnn", ALTERNATING) for number in (1, 2, 3, 4)],
    ],
)
def test_optimizer_state_by_position_reaches_its_parameter(
    name, model, overrides, squares_directory, tmp_path, monkeypatch
):
    """In these checkpoints of format 3, the n-th parameter and all its optimizer state are filled with n."""
    extract_fixture(f"numbered-{name}", tmp_path / CHECKPOINT_FILE)

    def check_state(train_step, *arguments):
        optimizer = train_step.optimizer
        numbers = {name: weight.unique().item() for name, weight in optimizer.parameters.items()}
        assert len(set(numbers.values())) == len(numbers) > 0
        restored = {key: state.unique().item() for key, state in optimizer.state.items()}
        assert restored == {key: numbers[key.partition("/")[0]] for key in restored}
        raise InterruptedError

    monkeypatch.setattr(TrainStep, "__call__", check_state)
    with pytest.raises(InterruptedError):
        train_tiny_model(squares_directory, tmp_path, model, overrides, resume=True)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_onnx_file_of_each_version_has_its_models_settings(version, tmp_path):
    """These releases stored the properties of the model file, without a checksum. The graph needs no migration."""
    extract_fixture(f"model-{version}", tmp_path / "model.safetensors")
    with safe_open(tmp_path / "model.safetensors", "np") as file:
        properties = file.metadata() | {"format": "rcnn-onnx"}
    graph = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18]>
        rcnn (uint8[height, width, 3] image) => (float[1, 4] boxes, float[1] scores, int64[1] classes)
        <float[1, 4] boxes = {1, 2, 3, 4}, float[1] scores = {1}, int64[1] classes = {0}> {}
    """)
    onnx.helper.set_model_props(graph, properties)
    onnx.save(graph, tmp_path / "model.onnx")
    actual, expected = rcnn.load(tmp_path / "model.onnx"), rcnn.load(tmp_path, "cpu")
    assert (actual.config, actual.metadata) == (expected.config, expected.metadata)
    assert list(actual.predict(np.zeros((8, 8, 3), np.uint8)).labels) == [expected.classes[0]]
