import pytest
import torch
from scipy import stats
from support import parametrize_device
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler

from rcnn import ops
from rcnn.ops.sampling import draw_priorities, draw_uniform


@parametrize_device
@pytest.mark.parametrize(("positive_count", "negative_count"), [(100, 500), (5, 500), (0, 500), (100, 10), (0, 0)])
def test_sample_counts_match_torchvision(positive_count, negative_count, device):
    labels = torch.tensor([1] * positive_count + [-1] * 50 + [0] * negative_count, device=device)
    expected_masks = BalancedPositiveNegativeSampler(128, 0.25)([labels])
    for label, indices, (mask,) in zip((1, 0), ops.sample(labels, 128, 0.25), expected_masks, strict=True):
        assert len(indices.unique()) == len(indices) == mask.sum()
        assert (labels[indices] == label).all()


def test_generator_seed_determines_the_sample():
    generators = [torch.Generator().manual_seed(seed) for seed in (1, 1, 2)]
    first, repeated, other = (ops.sample(torch.zeros(99), 9, 0.5, generator)[1] for generator in generators)
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)


def test_hashed_values_are_uniform_and_uncorrelated():
    seeds, counters = torch.tensor([0, 1, 2**31 - 1]), torch.arange(20_000)
    values = torch.cat([draw_uniform(seeds, counters, stream) for stream in range(3)])
    assert 0 < values.min() < values.max() <= 1
    assert stats.kstest(values.flatten(), "uniform").pvalue > 0.01
    correlations = torch.cat([values[:, 1:], values[:, :-1]]).corrcoef() - torch.eye(18)
    assert correlations.abs().max() < 0.03  # 4.2 standard errors


@parametrize_device
def test_priorities_depend_on_neither_padding_nor_batch_nor_device(device):
    is_valid = torch.tensor([[1, 1, 1, 0, 0], [0, 1, 0, 1, 1]], dtype=torch.bool, device=device)
    priorities = draw_priorities(torch.tensor([7, 7], device=device), is_valid, 0)
    expected = draw_priorities(torch.tensor([7]), torch.ones(1, 3, dtype=torch.bool), 0)
    assert priorities[is_valid].tolist() == expected[0].tolist() * 2
    assert not priorities[~is_valid].any()
