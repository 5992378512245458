import pytest
import torch

from quantkit.fusion.program import Program
from quantkit.fusion.tape import Tape
from quantkit.ops.decode_attention import Context, decode_attention, first_visible

# batch, heads, KV heads, key size, value size
SHAPES = [
    (1, 32, 8, 128, 128),
    (3, 4, 4, 64, 64),
    (2, 8, 1, 256, 256),
    (2, 18, 2, 80, 80),
    (1, 7, 1, 192, 128),
    (40, 8, 4, 96, 96),
]
CAPACITY = 2600


def exact(q, keys, values, bias, sinks, scale, cap):
    """One head at a time, in float64."""
    out = []
    for head in range(q.shape[1]):
        k, v = (t[:, head * t.shape[1] // q.shape[1]].double() for t in (keys, values))
        scores = torch.einsum("bd,btd->bt", q[:, head].double(), k) * scale
        scores = (cap * (scores / cap).tanh() if cap else scores) + bias
        sink = torch.full_like(scores[:, :1], -torch.inf if sinks is None else float(sinks[head]))
        chances = torch.cat([scores, sink], 1).softmax(1)[:, :-1]
        out.append(torch.einsum("bt,btd->bd", chances, v))
    return torch.stack(out, 1)


def case(shape, slot, device, dtype, extras):
    """Whatever lies past the slot is NaN. Sequences are padded on the left, and have holes."""
    batch, heads, kv_heads, key_size, value_size = shape
    q = torch.randn(batch, heads, key_size, device=device, dtype=dtype) * 2
    keys, values = (
        torch.randn(batch, kv_heads, CAPACITY, size, device=device, dtype=dtype)
        for size in (key_size, value_size)
    )
    keys[:, :, slot + 1 :] = values[:, :, slot + 1 :] = torch.nan
    tokens = torch.arange(CAPACITY, device=device)
    starts = torch.arange(batch, device=device)[:, None] * slot // batch
    mask = (tokens >= starts) & (tokens % 7 != 3) | (tokens == slot)
    bias = torch.where(
        mask, torch.randn(mask.shape, device=device, dtype=dtype) * extras, -torch.inf
    )
    mask = bias.clamp(min=torch.finfo(dtype).min) if extras else mask
    window, cap = (700, 3.0) if extras else (1 << 30, 0.0)
    sinks = torch.randn(heads, device=device, dtype=dtype) + 3 if extras else None
    live, scale = slice(max(slot + 1 - window, 0), slot + 1), key_size**-0.5
    expected = exact(q, keys[:, :, live], values[:, :, live], bias[:, live], sinks, scale, cap)
    slots = torch.tensor([slot], device=device)
    context = Context(keys, values, slots, mask, first_visible(mask), sinks, window, scale, cap)
    return q, context, expected


def assert_close(found, expected):
    errors = (found.double() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < torch.finfo(found.dtype).eps


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("dtype", "extras"), [(torch.bfloat16, False), (torch.float16, True)], ids=str
)
def test_it_matches_float64_at_any_length(shape, dtype, extras, device):
    for slot in (
        (0, 1, 16, 17, 300, 1025, CAPACITY - 1)
        if device == "cuda"
        else (17, 900)[: 1 + (shape[0] < 3)]
    ):
        q, context, expected = case(shape, slot, device, dtype, extras)
        found = decode_attention(q, context)
        assert_close(found, expected)
        assert torch.equal(decode_attention(q, context), found)


@pytest.mark.parametrize("shape", SHAPES[:4], ids=str)
@pytest.mark.parametrize("slot", [0, 40, 2500])
def test_fused_with_the_cache_write_it_is_one_kernel(shape, slot, device):
    q, c, expected = case(shape, slot, device, torch.bfloat16, False)
    caches = c.keys, c.values
    new, tape = [cache[:, :, slot, None].clone() for cache in caches], Tape(q.device, caches)
    with tape:
        for cache, row in zip(caches, new, strict=True):
            cache.index_copy_(2, c.slot, row)
        y = decode_attention(q * 2 * 0.5, c)
    program = Program(tape.nodes, [tape.view(y)], q.device)
    assert len(program.steps) == 1
    for _ in range(2):  # the count of finished blocks must be back at zero
        c.keys[:, :, slot] = c.values[:, :, slot] = torch.nan
        assert_close(program.run()[0], expected)
        torch.testing.assert_close([t[:, :, slot, None] for t in caches], new, rtol=0, atol=0)


def test_a_sequence_that_sees_nothing_gives_zeros(device):
    q, context, _ = case(SHAPES[1], 50, device, torch.bfloat16, False)
    context.mask[1] = False
    found = decode_attention(q, context._replace(first=first_visible(context.mask)))
    assert found[0].all() and not found[1].any()
