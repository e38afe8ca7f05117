import pytest
import torch

from rcnn.training.muon import orthogonalize


def measure_error(result, matrix):
    """Return the spectral distance from `result` to the exact orthogonalization of `matrix`."""
    u, _, v = torch.linalg.svd(matrix, full_matrices=False)
    return torch.linalg.matrix_norm(result - u @ v, 2)


@pytest.mark.parametrize("shape", [(20, 60), (60, 20)])
def test_orthogonalization_approximates_the_svd(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    assert measure_error(orthogonalize([matrix])[0], matrix) < 0.35


def test_each_block_of_each_matrix_is_orthogonalized_separately():
    generator = torch.Generator().manual_seed(0)
    wide, low_norm = torch.randn(100, 300, generator=generator), 1e-5 * torch.randn(90, 32, generator=generator)
    first, second = orthogonalize([wide, low_norm])
    for result, block in [(first[:64], wide[:64]), (first[64:], wide[64:]), (second, low_norm)]:
        assert measure_error(result, block) < 0.35
