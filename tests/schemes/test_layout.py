import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantkit.schemes import Scheme


@pytest.mark.parametrize("bits", [4, 8])
def test_every_code_sits_where_the_index_map_says(bits, device):
    n_total, k_total, r = 12, 192, 16 // bits
    codes = torch.randint(2**bits, (n_total, k_total), dtype=torch.uint8)
    data = Scheme.of(bits).pack(codes.to(device)).cpu().flatten().view(torch.uint8)
    fields = torch.stack([data & 15, data >> 4], -1).flatten() if bits == 4 else data
    n, k = torch.arange(n_total)[:, None], torch.arange(k_total)
    permuted = k // (8 * r) * 8 * r + k % 8 * r + k % (8 * r) // 8
    index = n // r * r * k_total + k // 64 * 64 * r + n % r * 64 + permuted % 64
    assert torch.equal(fields[index], codes)


@given(st.sampled_from(Scheme.widths()), st.lists(st.integers(1, 70), min_size=2, max_size=3))
def test_unpack_inverts_pack_for_any_shape(bits, shape):
    codes = torch.randint(2**bits, shape, dtype=torch.uint8)
    packed = Scheme.of(bits).pack(codes)
    assert packed.shape == Scheme.of(bits).packed_shape(shape)
    assert torch.equal(Scheme.of(bits).unpack(packed, shape), codes)


def test_misaligned_views_pack_and_unpack():
    codes = torch.randint(16, (1 + 4 * 64,), dtype=torch.uint8)[1:].view(4, 64)
    packed = Scheme.of(4).pack(codes)
    shifted = torch.cat([packed.new_zeros(3), packed.flatten()])[3:].view_as(packed)
    assert torch.equal(Scheme.of(4).unpack(shifted, (4, 64)), codes)
