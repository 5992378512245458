"""What every op around the matmul promises: compilation, gradients, streams and graphs."""

import pytest
import torch
import torch.nn.functional as F

from quantkit import ops, quantize

pytestmark = pytest.mark.filterwarnings("ignore:quantkit")


def chain(ids, table, weight, live=None):
    x = ops.ragged_embed(ids, table, live_tokens=live)
    x, residual = ops.rms_norm(ops.bias_gelu(x, weight), weight, residual=x)
    q, k = x.view(1, -1, 4, 16).transpose(1, 2).chunk(2, 1)
    ops.rotary(q[:, :], k[:, :], 5)
    y, residual = ops.dropout_add_layer_norm(ops.gated(x, residual), residual, weight)
    return ops.layer_norm(y * residual, None, weight)


@pytest.mark.parametrize("packed", [False, True])
def test_they_compile_as_one_graph_for_any_length(packed, device):
    table, weight = torch.randn(50, 64, device=device), torch.randn(64, device=device)
    table = quantize(table) if packed else table
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(chain, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (3, 11):
        ids = torch.randint(50, (tokens,), device=device)
        torch.testing.assert_close(compiled(ids, table, weight), chain(ids, table, weight))


def test_compiled_dropout_draws_a_new_mask_each_time(device):
    def drop(x):
        return ops.dropout_add_layer_norm(x, x, p=0.5, return_mask=True)

    x = torch.randn(8, 64, device=device)
    compiled = torch.compile(drop, fullgraph=True, backend="aot_eager")
    (_, r, mask), (_, _, other) = compiled(x), compiled(x)
    torch.testing.assert_close(r, x + 2 * x * mask)
    assert not torch.equal(mask, other)


def test_gradients_are_those_of_plain_torch(device):
    ids = torch.randint(50, (6,), device=device)
    table, weight = (torch.randn(s, device=device, requires_grad=True) for s in [(50, 64), 64])
    x = ops.bias_gelu(ops.ragged_embed(ids, table), weight)
    y, _, mask = ops.dropout_add_layer_norm(x, table[:6], weight, p=0.5, return_mask=True)
    x = F.gelu(table[ids] + weight, approximate="tanh")
    plain = F.layer_norm(table[:6] + 2 * x * mask, (64,), weight)
    ours, theirs = (torch.autograd.grad(z.sin().sum(), (table, weight)) for z in (y, plain))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)

    q = table.view(1, 1, 50, 64)  # a rotation keeps lengths, so this gradient is 2q
    (gradient,) = torch.autograd.grad(ops.rotary(q.clone())[0].square().sum(), q)
    torch.testing.assert_close(gradient, 2 * q)


@pytest.mark.gpu
def test_a_padded_graph_replays_with_new_ids_counts_and_masks():
    table, weight = torch.randn(50, 64, device="cuda"), torch.randn(64, device="cuda")
    ids, live = torch.zeros(16, dtype=torch.int64, device="cuda"), torch.tensor(16, device="cuda")
    graph, masks = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        y = chain(ids, table, weight, live)
        mask = ops.dropout_add_layer_norm(y, y, p=0.5, return_mask=True)[2]
    for count in (16, 5):
        ids.random_(50), live.fill_(count)
        graph.replay()
        masks.append(mask.clone())
        torch.testing.assert_close(y[:count], chain(ids[:count], table, weight))
    assert not torch.equal(*masks)
