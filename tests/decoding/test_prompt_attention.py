import pytest
import torch
import torch.nn.functional as F

from quantkit import compat
from quantkit.decoding import prompt_attention
from quantkit.decoding.prompt_attention import band_width
from tests.causal import VOCABULARY, distance, packed_and_dense


def test_a_mask_is_a_band_only_if_every_entry_says_so():
    rows, columns = torch.arange(1100, 2300)[:, None], torch.arange(2300)
    mask = ((columns <= rows) & (columns > rows - 700)).expand(2, 1, -1, -1).clone()
    assert band_width(mask) == 700
    mask[1, 0, 1050, 1800] = False
    assert band_width(mask) is None


@pytest.fixture
def cudnn_lengths(monkeypatch):
    """Those that cuDNN is asked for. On a CPU, torch's own attention answers for it."""
    lengths, cudnn = [], compat.cudnn_causal_attention

    def attend(q, k, v, scale):
        lengths.append(q.shape[2])
        if q.is_cuda:
            return cudnn(q, k, v, scale)
        return F.scaled_dot_product_attention(q, k, v, None, 0, True, scale=scale, enable_gqa=True)

    monkeypatch.setattr(compat, "cudnn_causal_attention", attend)
    return lengths


@pytest.mark.parametrize("is_causal", [True, False])
def test_only_causal_attention_is_padded(device, is_causal, cudnn_lengths):
    options = dict(is_causal=is_causal, scale=0.2, enable_gqa=True)
    for length in (257, 301, 320):
        q, k, v = (torch.randn(2, heads, length, 65).to(device).half() for heads in (4, 2, 2))
        q, k, v = q[..., 1:], k[..., 1:], v[..., 1:].contiguous()
        if not is_causal:  # torch's own call gives cuDNN misaligned rows, and gets garbage
            q, k = q.contiguous(), k.contiguous()
        with prompt_attention._KernelChoice(pads_for_cudnn=True):
            y = F.scaled_dot_product_attention(q, k, v, **options)
        exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), **options)
        assert distance(y, exact.cpu()) < 1e-3
    assert cudnn_lengths == ([320] * 3 if is_causal else [])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3_text"])
@torch.no_grad()
def test_a_long_prompt_takes_cudnn_unless_the_user_has_turned_it_off(kind, cudnn_lengths):
    model, dense = packed_and_dense(kind, "cuda", torch.float16, max_position_embeddings=4096)
    for shape in ((1, 2048), (2, 2101)):
        ids = torch.randint(VOCABULARY, shape)
        assert distance(model(ids.cuda()).logits.float(), dense(ids).logits) < 0.01
    assert set(cudnn_lengths) == (
        {2048, 2560} if torch.cuda.get_device_capability()[0] == 9 else set()
    )
    cudnn_lengths.clear()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        model(ids.cuda())
    assert not cudnn_lengths


def test_a_mask_as_a_bias_means_the_same_and_has_aligned_rows():
    q, k = torch.randn(2, 4, 5, 8), torch.randn(2, 4, 13, 8)
    for mask in (torch.rand(2, 1, 5, 13) > 0.3, torch.randn(5, 13)):
        bias = prompt_attention.as_bias(mask, q, 13)
        assert bias.shape == (2, 4, 5, 13) and not any(n % 16 for n in bias.stride()[:3])
        found, expected = (F.scaled_dot_product_attention(q, k, k, m) for m in (bias, mask))
        torch.testing.assert_close(found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["causal", "masked", "one token"])
def test_attention_without_cudnn_is_torchs_with_the_switch_off(kind):
    q = torch.randn(2, 4, 1 if kind == "one token" else 37, 64).cuda().half()
    k, v = (torch.randn(2, 4 if kind == "masked" else 2, 37, 64).cuda().half() for _ in range(2))
    mask = torch.rand(2, 1, 37, 37).cuda() > 0.3 if kind == "masked" else None
    options = dict(attn_mask=mask, is_causal=kind == "causal", enable_gqa=mask is None, scale=0.2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y = prompt_attention.without_cudnn(q, k, v, **options)
    assert not any("cudnn" in event.name for event in profile.events())
    exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), **options)
    assert distance(y, exact.cpu()) < 2e-3
