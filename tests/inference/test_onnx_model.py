import shutil

import pytest

import rcnn
from rcnn.errors import RcnnError


def test_max_detections_is_honoured_or_refused(exported_path, squares_directory, tmp_path):
    path = rcnn.read_dataset(squares_directory)[0].path
    (expected,) = rcnn.predict(exported_path, path, threshold=0)
    (detections,) = rcnn.predict(exported_path, path, threshold=0, max_detections=1)
    assert len(expected) > 1
    assert (detections.boxes.tolist(), detections.truncated) == (expected.boxes[:1].tolist(), True)
    with pytest.raises(RcnnError, match="limit of 100 is fixed in its ONNX graph"):
        rcnn.predict(exported_path, path, max_detections=101, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("device", ["mps", "abacus", "cuda:99"])
def test_an_unavailable_device_is_refused(exported_path, device):
    with pytest.raises(RcnnError, match=f"device {device}: .*ONNX"):
        rcnn.load(exported_path, device)


def test_a_copy_of_the_file_has_the_same_digest(exported_path, trained_model, tmp_path):
    copy_path = shutil.copy(exported_path, tmp_path / "copy.onnx")
    assert (
        rcnn.load(copy_path).compute_digest()
        == rcnn.load(exported_path).compute_digest()
        != trained_model.compute_digest()
    )
