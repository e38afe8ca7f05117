import pytest

from rcnn import RcnnError
from rcnn.architectures.registry import ARCHITECTURES
from rcnn.cli.training import parse_settings
from rcnn.config import Config
from rcnn.models.build import check_compatibility


def test_dotted_and_nested_settings_agree():
    dotted = Config().with_settings({"rpn.nms_iou": 0.5, "head.positive_ious": 0.4})
    assert dotted == Config().with_settings({"rpn": {"nms_iou": 0.5}, "head": {"positive_ious": [0.4]}})
    assert (dotted.rpn.nms_iou, dotted.head.positive_ious) == (0.5, (0.4,))


def test_set_option_parses_every_value_type():
    assignments = [
        "proposer=sliding-window",
        "train.flip=False",
        "train.lr=1e-3",
        "pool.levels=4,2",
        "input.scales=[480]",
    ]
    config = Config().with_settings(parse_settings(assignments))
    assert (config.proposer, config.train.flip, config.train.lr) == ("sliding-window", False, 0.001)
    assert (config.pool.levels, config.input.scales) == ((4, 2), (480,))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr": 1}, "Did you mean train.lr"),
        ({"rpn": 1}, "no setting"),
        ({"train.lr": "fast"}, "train.lr: Expected `float`"),
        ({"train.lr": float("nan")}, "train.lr"),
        ({"train.batch_size": 0}, "train.batch_size"),
        ({"proposer": "magic"}, "Choose from rpn, selective-search, sliding-window"),
        ({"schedule": "staged"}, "conflict"),
        ({"features.strides": [8, 32]}, "must equal or double"),
    ],
)
def test_invalid_setting_is_named_in_the_error(settings, message):
    with pytest.raises(RcnnError, match=message):
        check_compatibility(Config().with_settings(settings))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture_config_round_trips_through_a_flat_dict(name):
    config = ARCHITECTURES[name].config
    check_compatibility(config)
    assert Config().with_settings(config.to_flat_dict()) == config
