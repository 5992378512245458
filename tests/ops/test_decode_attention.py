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


def case(shape, length, device, dtype, extras, chain=0, padding=0):
    """The op's arguments, its result, and the cache before and after. `chain` counts new tokens.

    Whatever lies past the length is NaN. Sequences are padded on the left, and have holes.
    """
    batch, heads, kv_heads, key_size, value_size = shape
    batch, live = (1, chain) if chain else (batch, batch)
    window, cap = (700, 3.0) if extras else (1 << 30, 0.0)
    first, end = max(length + 1 - window, 0), length + max(chain, 1)

    def noise(*shape):
        return torch.randn(shape, device=device, dtype=dtype)

    q, tokens = noise(live, heads, key_size) * 2, torch.arange(CAPACITY + 16, device=device)
    after = [noise(batch, kv_heads, CAPACITY + 16, size) for size in (key_size, value_size)]
    queries = torch.arange(live, device=device)[:, None]
    own, starts = (length + queries, 0) if chain else (length, queries * length // batch)
    mask = (tokens >= starts) & (tokens % 7 != 3) & (tokens < own) | (tokens == own)
    bias = torch.where(mask, noise(*mask.shape) * extras, -torch.inf)
    mask = bias.clamp(min=torch.finfo(dtype).min) if extras else mask
    bias = bias.masked_fill(tokens <= own - window, -torch.inf)[:, :end]
    sinks, scale = noise(heads) + 3 if extras else None, key_size**-0.5
    seen = (t[:, :, :end].expand(live, -1, -1, -1) for t in after)
    expected = exact(q, *seen, bias, sinks, scale, cap)
    new = [t[0, :, length:end].transpose(0, 1) if chain else t[:, :, length] for t in after]
    rows = torch.arange(live + padding, device=device).clamp(max=live - 1)
    q, key, value, mask, expected = (t[rows] for t in (q, *new, mask, expected))
    for cache in after:
        cache[:, :, end:] = torch.nan
    after = [t[:, :, first:].contiguous() for t in after]
    caches = [t.clone() for t in after]
    for cache in caches:
        cache[:, :, length - first :] = torch.nan
    place = [*(t.data_ptr() for t in caches), caches[0].shape[2], first]
    place, counts = (torch.tensor(t, device=device) for t in (place, [length, live]))
    settings = sinks, bool(chain), window, scale, cap
    context = Context(place, counts, mask, first_visible(mask), *settings)
    return (q, key, value, context), expected, caches, after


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
        arguments, expected, caches, after = case(shape, slot, device, dtype, extras)
        assert_close(found := decode_attention(*arguments), expected)
        torch.testing.assert_close(caches, after, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(decode_attention(*arguments), found)


@pytest.mark.parametrize("shape", SHAPES[:4], ids=str)
@pytest.mark.parametrize(("chain", "padding"), [(0, 0), (0, 5), (2, 14), (9, 7), (16, 0)])
def test_fused_with_its_inputs_it_is_one_step(shape, chain, padding, device):
    for length in (0, 40, 2500) if device == "cuda" else (0, 710):
        form = torch.float16 if chain == 9 else torch.bfloat16, chain == 9, chain, padding
        (q, key, value, c), expected, caches, after = case(shape, length, device, *form)
        unfused, tape = [cache.clone() for cache in caches], Tape(q.device)
        with tape:
            y = decode_attention(q * 2 * 0.5, key.neg().neg(), value, c)
        assert_close(y, expected)
        program = Program(tape.nodes, [tape.view(y)], q.device)
        assert len(program.steps) == 1
        for _ in range(2):  # the count of finished blocks must be back at zero
            for cache, before in zip(caches, unfused, strict=True):
                cache.copy_(before)
            assert_close(program.run()[0], expected)
            torch.testing.assert_close(caches, after, rtol=0, atol=0, equal_nan=True)


def test_a_sequence_that_sees_nothing_gives_zeros(device):
    (*rows, context), _, _caches, _ = case(SHAPES[1], 50, device, torch.bfloat16, False)
    context.mask[1] = False
    found = decode_attention(*rows, context._replace(first=first_visible(context.mask)))
    assert found[0].all() and not found[1].any()
