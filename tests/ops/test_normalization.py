import torch
from torch.nn import functional as F
from torch.testing import assert_close

from rcnn.ops.normalization import MapNorm


def test_reductions_match_group_norm():
    torch.manual_seed(0)
    norm, maps = MapNorm(6), (3 * torch.randn(2, 6, 5, 7) + 2).requires_grad_()
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    outputs = norm.normalize_by_reductions(maps), F.group_norm(maps, 1, norm.weight, norm.bias)
    gradients = [torch.autograd.grad(output.sin().sum(), [maps, *norm.parameters()]) for output in outputs]
    assert_close(*outputs)
    assert_close(*gradients, atol=1e-4, rtol=1e-4)
