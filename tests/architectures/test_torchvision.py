import copy
import urllib.error

import numpy as np
import pytest
import torch
from support import start_python, wait_for_process, write_squares
from torch import nn
from torchvision.models.detection import FasterRCNN_MobileNet_V3_Large_FPN_Weights

import rcnn
from rcnn.architectures import torchvision
from rcnn.architectures.registry import get_architecture
from rcnn.models.backbones import download
from rcnn.structures.intensity import IntensityMapping
from rcnn.workflows.painting import paint_scene
from rcnn.workflows.torchvision_import import import_state_dict

SCENE = paint_scene(np.random.default_rng(0))[0]
CLASSES = ["a", "b", "c"]


@pytest.fixture
def coco_weights_path(tmp_path, monkeypatch):
    """The path of `coco-mobilenet` in an empty cache. Every download fails without contacting a host."""

    def refuse_connection(*_, **__):
        raise urllib.error.URLError("offline")

    monkeypatch.setattr(download, "urlopen", refuse_connection)
    monkeypatch.setattr(torch.hub, "download_url_to_file", refuse_connection)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    path = download.get_url_cache_path(FasterRCNN_MobileNet_V3_Large_FPN_Weights.COCO_V1.url)
    path.parent.mkdir(parents=True)
    return path


def assert_equal_detections(model, module, classes, sizes=((333, 250), (130, 411))):
    for size in sizes:
        image = np.array(SCENE.resize(size))
        with torch.no_grad():
            (expected,) = module([torch.from_numpy(image).permute(2, 0, 1) / 255])
        is_used = np.array([classes[label - 1] is not None for label in expected["labels"]])
        boxes, scores, labels = (expected[key].numpy()[is_used] for key in ("boxes", "scores", "labels"))
        names = np.array([classes[label - 1] for label in labels])
        actual = model.predict(image, threshold=0)
        assert len(actual) == len(scores) > 5
        is_match = np.abs(boxes[:, None] - actual.boxes).max(2) < 0.5
        is_match &= np.abs(scores[:, None] - actual.scores) < 1e-3
        is_match &= names[:, None] == np.array(actual.labels)
        assert is_match.any(1).all()


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("resnet50", {"frozen_eps": 0.0}),
        ("resnet50-v2", {"image_mean": [0.1, 0.5, 0.7], "image_std": [0.3, 0.2, 0.4]}),
        ("mobilenet", {"frozen_eps": 1e-2, "box_nms_thresh": 0.3, "box_detections_per_img": 12}),
        ("mobilenet-320", {"bbox_reg_weights": (3.0, 4.0, 2.0, 1.0), "rpn_nms_thresh": 0.5}),
    ],
)
def test_detections_equal_torchvisions(build_torchvision_model, architecture, options, tmp_path):
    module = build_torchvision_model(architecture, **options)
    original_weights = copy.deepcopy(module.state_dict())
    rcnn.from_torchvision(module, CLASSES).save(tmp_path / "model.safetensors")
    torch.testing.assert_close(module.state_dict(), original_weights, rtol=0, atol=0)
    assert_equal_detections(rcnn.load(tmp_path / "model.safetensors", "cpu"), module, CLASSES)


def test_unused_labels_keep_their_share_of_the_softmax(build_torchvision_model):
    module, classes = build_torchvision_model("mobilenet", 6, box_detections_per_img=500), [None, "b", "c", None, "e"]
    model = rcnn.from_torchvision(module, classes)
    assert (model.classes, model.metadata.class_ids) == (("b", "c", "e"), (2, 3, 5))
    assert model.metadata.intensity_mapping == IntensityMapping()
    assert get_architecture(model.metadata.name) is torchvision.ARCHITECTURE
    assert_equal_detections(model, module, classes)


def test_command_reads_a_prefixed_checkpoint_with_old_keys(build_torchvision_model, tmp_path):
    module = build_torchvision_model("mobilenet", rpn_post_nms_top_n_test=1000)
    state_dict = {
        "module." + key.replace("head.conv.0.0", "head.conv"): tensor for key, tensor in module.state_dict().items()
    }
    torch.save({"epoch": 3, "model": state_dict}, tmp_path / "a.pth")
    options = ["--architecture", "mobilenet", "--classes", "a, b,c", "--min-size", 150, "--max-size", 250]
    wait_for_process(
        start_python("-m", "rcnn", "import-torchvision", tmp_path / "a.pth", tmp_path / "a.safetensors", *options)
    )
    assert_equal_detections(rcnn.load(tmp_path / "a.safetensors", "cpu"), module, CLASSES, [(333, 250)])


def test_unsupported_input_is_refused(build_torchvision_model, tmp_path):
    module = build_torchvision_model("mobilenet")
    with pytest.raises(rcnn.RcnnError, match="3 classes besides the background, but 2"):
        rcnn.from_torchvision(module, ["a", "b"])
    with pytest.raises(rcnn.RcnnError, match="must differ"):
        rcnn.from_torchvision(module, ["a", None, "a"])
    torch.save(module.state_dict(), tmp_path / "state.pth")
    with pytest.raises(rcnn.RcnnError, match="does not match resnet50"):
        import_state_dict(tmp_path / "state.pth", "resnet50", CLASSES)
    torch.save(nn.Linear(1, 1), tmp_path / "pickled.pth")
    with pytest.raises(rcnn.RcnnError, match="unsafe to load"):
        import_state_dict(tmp_path / "pickled.pth", "mobilenet", ["a"])
    module.backbone.body["0"][1] = nn.GroupNorm(2, 16)
    with pytest.raises(rcnn.RcnnError, match="GroupNorm"):
        rcnn.from_torchvision(module, CLASSES)


def test_coco_model_loads_from_the_cache_and_fine_tunes(build_torchvision_model, coco_weights_path, tmp_path):
    state_dict = build_torchvision_model("mobilenet", 91).state_dict()
    torch.save(state_dict, coco_weights_path)
    coco = rcnn.load("coco-mobilenet")
    ids = dict(zip(coco.classes, coco.metadata.class_ids, strict=True))
    assert (len(ids), ids["person"], ids["stop sign"], ids["toothbrush"]) == (80, 1, 13, 90)

    data = rcnn.read_dataset(write_squares(tmp_path / "data", {"train": 2})).with_classes(["stop sign"])
    settings = {"train.lr": 1e-9, "input.short_side": 96, "head.samples": 16, "rpn.test_proposals": 10}
    tuned = rcnn.train(data, model="coco-mobilenet", epochs=1, val="none", out=tmp_path / "run", settings=settings)
    head = tuned.detector.box_stages[0]
    for layer, name, rows in (
        (head.classifier, "cls_score", [0, 13]),
        (head.box_regressor, "bbox_pred", range(52, 56)),
    ):
        expected = state_dict[f"roi_heads.box_predictor.{name}.weight"][list(rows)]
        torch.testing.assert_close(layer.weight[: len(rows)].cpu(), expected)


def test_unavailable_coco_weights_are_reported(coco_weights_path):
    with pytest.raises(rcnn.RcnnError, match=r"coco-mobilenet: .* could not be downloaded .* save a copy"):
        rcnn.load("coco-mobilenet")
    coco_weights_path.write_bytes(b"truncated")
    with pytest.raises(rcnn.RcnnError, match=r"cannot be loaded .* Delete it"):
        rcnn.load("coco-mobilenet")


def test_imported_model_exports_and_handles_zero_proposals(build_torchvision_model, tmp_path):
    module = build_torchvision_model("mobilenet", rpn_score_thresh=0.6)
    nn.init.zeros_(module.rpn.head.cls_logits.bias)
    model = rcnn.from_torchvision(module, CLASSES)
    assert not len(model.with_settings({"rpn.min_score": 1}).predict(SCENE, 0))
    exported = rcnn.load(rcnn.export(model, tmp_path / "a.onnx").path)
    assert_equal_detections(exported, module, CLASSES, [(333, 250)])
