import pytest
import torch


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=lambda d: str(d)[6:])
def dtype(request):
    return request.param


@pytest.fixture
def assert_rounds():
    """`actual` is the float64 `exact` after float32 arithmetic and one rounding."""

    def check(actual, exact, noise=4e-6):
        limits = torch.finfo(actual.dtype)
        torch.testing.assert_close(actual.double(), exact, rtol=limits.eps / 2 + noise, atol=noise)

    return check


@pytest.fixture
def awkward_views():
    """Tensors equal to a matrix: with padded rows, misaligned, and column-major."""

    def views(x):
        rows, width = x.shape
        padded = x.new_full((rows, width + 8), torch.nan)[:, :width]
        shifted = x.new_empty(x.numel() + 1)[1:].view_as(x)
        return [view.copy_(x) for view in (padded, shifted, x.new_empty(width, rows).t())]

    return views
