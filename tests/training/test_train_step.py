import pytest
import torch
from support import build_tiny_config, build_tiny_detector, create_training_batch, train_tiny_model

import rcnn
from rcnn.models.detector import PART_NAMES
from rcnn.process_group import ProcessGroup
from rcnn.training.train_step import TrainStep


@pytest.mark.parametrize(("has_instructions", "mixed_precision"), [(True, True), (True, False), (False, True)])
def test_cpu_trains_in_bfloat16_only_if_it_has_the_instructions(has_instructions, mixed_precision, monkeypatch):
    monkeypatch.setattr("rcnn.ops.backend._has_bfloat16_instructions", lambda: has_instructions)
    detector, dtypes = build_tiny_detector(), set()
    detector.proposal_generator.convs[0].register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    settings = build_tiny_config(**{"train.mixed_precision": mixed_precision}).train
    TrainStep(detector, PART_NAMES, settings, ProcessGroup())([create_training_batch([1])], 1.0)
    assert dtypes == {torch.bfloat16 if has_instructions and mixed_precision else torch.float32}


def test_accumulation_takes_the_step_of_one_batch(squares_directory, tmp_path):
    dataset, biases = rcnn.read_dataset(squares_directory, split="train")[:4], []
    overrides = {"train.warmup": 0, "train.clip_norm": 1e6, "train.lr": 0.01, "train.batch_size": 4}
    overrides |= {"train.optimizer": "sgd", "head.samples": 8, "head.dropout": 0, "head.background_iou": [0, 0.5]}
    for count in (1, 2):
        model = train_tiny_model(dataset, tmp_path / str(count), "fast-rcnn", overrides | {"train.accumulate": count})
        biases.append(model.detector.box_stages[0].classifier.bias)
    assert biases[0].abs().min() > 1e-5
    torch.testing.assert_close(*biases, rtol=1e-3, atol=0)
