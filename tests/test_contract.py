"""One contract that every architecture must meet, tested through the public interface."""

import json

import numpy as np
import pytest
from PIL import Image
from support import CLASS_COLOURS, build_tiny_settings

import rcnn

# Each case is an architecture, its number of epochs and its setting overrides.
CASES = {
    "small": ("small", 25, {}),
    "rcnn": ("rcnn", 8, {}),
    "rcnn, sliding window": ("rcnn", 14, {"proposer": "sliding-window", "search.limit": 600, "svm.mining": "batches"}),
    "sppnet": ("sppnet", 15, {}),
    "sppnet, several scales": ("sppnet", 15, {"input.scales": [80, 96, 112], "pool.ideal_side": 40}),
    "fast-rcnn": ("fast-rcnn", 12, {}),
    "fast-rcnn, truncated": ("fast-rcnn", 12, {"head.svd_ranks": [48, 32], "train.batch_size": 1}),
    "faster-rcnn": ("faster-rcnn", 10, {}),
    "faster-rcnn, alternating": ("faster-rcnn", 8, {"schedule": "alternating"}),
}


@pytest.fixture(scope="module", params=CASES)
def model(request, squares_directory, tmp_path_factory):
    name, epochs, overrides = CASES[request.param]
    settings = build_tiny_settings(name, **overrides)
    return rcnn.train(
        squares_directory, model=name, epochs=epochs, out=tmp_path_factory.mktemp("run"), settings=settings
    )


@pytest.fixture(scope="module")
def image_paths(squares_directory):
    return [sample.path for sample in rcnn.read_dataset(squares_directory, split="test")]


def test_model_reaches_minimum_ap50_and_recall(model, squares_directory):
    evaluation = rcnn.evaluate(model, squares_directory, proposals=600)
    assert evaluation.ap50 > 0.6
    assert evaluation.proposals.recall > 0.8


def test_run_directory_has_every_file(model):
    expected_names = {"model.safetensors", "checkpoint.safetensors", "metrics.jsonl", "report.html", ".lock"}
    assert {path.name for path in model.folder.iterdir()} == expected_names
    assert "ap" in json.loads((model.folder / "metrics.jsonl").read_text().splitlines()[-1])


def test_detections_are_sorted_labelled_and_within_the_image(model, image_paths):
    detections = model.predict(image_paths[0], threshold=0)
    assert detections.boxes.shape == (len(detections), 4)
    assert detections.boxes.dtype == np.float32
    assert 1 >= detections.scores[0] >= detections.scores[-1] >= 0
    assert (np.diff(detections.scores) <= 0).all()
    assert set(detections.labels) <= set(CLASS_COLOURS)
    assert ((detections.boxes >= 0) & (detections.boxes <= [128, 96, 128, 96])).all()
    assert len(model.predict(image_paths[0])) == (detections.scores >= model.threshold).sum()


def test_saved_model_gives_the_same_detections(model, image_paths, tmp_path):
    model.save(tmp_path / "one.safetensors")
    reloaded = rcnn.load(tmp_path / "one.safetensors")
    assert reloaded.predict(image_paths[0], 0).to_dict() == model.predict(image_paths[0], 0).to_dict()


def test_detections_depend_on_neither_batch_nor_source_type(model, image_paths):
    model = rcnn.load(model.folder, "cpu")  # CUDA's kernels round differently for each batch size
    image = Image.open(image_paths[0])
    expected = model.predict(image_paths[0], 0).to_dict()["detections"]
    batch_detections = model.predict([image.resize((300, 90)), str(image_paths[0]), image, np.asarray(image)], 0)
    assert [detections.to_dict()["detections"] for detections in batch_detections[1:]] == [expected] * 3


@pytest.mark.parametrize("size", [(1, 1), (2000, 1), (1, 2000)])
def test_extreme_image_sizes_are_predicted(model, size):
    detections = model.predict(Image.new("RGB", size, "red"), 0)
    assert detections.draw().size == (detections.width, detections.height) == size
    assert (detections.boxes <= size * 2).all()


def test_explanation_shows_the_detections_of_one_forward_pass(model, image_paths, tmp_path, open_page):
    model, backbone_calls = model.with_settings({"half": False}), []  # `explain` runs in float32
    with model.detector.backbone.register_forward_pre_hook(lambda _, inputs: backbone_calls.append(inputs)):
        page = open_page(rcnn.explain(model, image_paths[0], tmp_path / "page.html"))
    assert len(backbone_calls) == 1

    def read_captions():
        return sorted(page.locator("#final text").all_text_contents())

    def format_captions(detections):
        return sorted(f"{label} {score:.2f}" for label, score in zip(detections.labels, detections.scores, strict=True))

    assert read_captions() == format_captions(model.predict(image_paths[0])) != []
    page.fill("#threshold", "0")
    assert len(read_captions()) == len(model.predict(image_paths[0], 0))
    page.fill("#limit", "4")
    limit = int(page.inner_text("#limit-value"))
    limited_model = model.with_settings({"rpn.test_proposals": limit, "search.limit": limit})
    assert page.locator("#proposals rect").count() == limit
    if model.config.proposer != "sliding-window":  # its window positions depend on the limit
        assert read_captions() == format_captions(limited_model.predict(image_paths[0], 0))
    part_by_selector = {"#merges img": "selective-search", "#anchors rect": "rpn", "#crops img": "warp"}
    for selector, part in part_by_selector.items():
        assert bool(page.locator(selector).count()) == (part in (model.config.proposer, model.config.pooler))
