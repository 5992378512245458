"""vLLM's compiled CPU operators in plain torch: enough for greedy decoding, without speculation.

compressed-tensors' layers load through vLLM's own code, and are then expanded to dense ones.
"""

from itertools import pairwise
from types import SimpleNamespace

import torch
import torch.nn.functional as F


def spans(requests, starts):
    return zip(requests.tolist(), pairwise(starts.tolist()), strict=False)


def gather_block_table_cpu(table, out, requests, counts, rows):
    out[: len(requests)] = table[requests]


def compute_slot_mapping_cpu(table, slots, requests, starts, positions, size, enabled, padding):
    slots.fill_(padding)
    for request, (a, b) in spans(requests, starts):
        slots[a:b] = table[request, positions[a:b] // size] * size + positions[a:b] % size


def prepare_prefill_inputs_cpu(ids, _, requests, starts, tokens, prompt_lengths, computed):
    for request, (a, b) in spans(requests, starts):
        if computed[request] < prompt_lengths[request]:
            ids[a:b] = tokens[request, computed[request] :][: b - a]


def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for row, (request, (a, b)) in enumerate(spans(requests, starts)):
        positions[a:b] = computed[request] + torch.arange(b - a)
        lengths[row] = computed[request] + b - a


def combine_sampled_and_draft_tokens_cpu(ids, requests, last, starts, lengths, prompt_lengths, *_):
    for row, (request, (_, b)) in enumerate(spans(requests, starts)):
        if lengths[row] > prompt_lengths[request]:
            ids[b - 1] = last[request]
    return starts[1 : len(requests) + 1].long() - 1


def post_update_cpu(requests, computed, last, _, sampled, counts, rejected, starts, tokens, totals):
    for row, request in enumerate(requests.tolist()):
        if request >= 0 and counts[row]:
            tokens[request, totals[request]] = last[request] = sampled[row, 0]
            totals[request] += 1
        if request >= 0 and starts is not None:
            computed[request] += starts[row + 1] - starts[row]


def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


def cpu_attn_get_scheduler_metadata(**_):
    return None


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    size, kept = key_cache.shape[2], (slots >= 0).nonzero()[:, 0]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots[kept] // size, :, slots[kept] % size] = new[kept]


def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, **call):
    assert not call["softcap"] and call["alibi_slopes"] is None
    starts, window = pairwise(call["query_start_loc"].tolist()), call["sliding_window"]
    for blocks, length, (a, b) in zip(call["block_table"], call["seq_lens"], starts, strict=False):
        k, v = (
            c[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for c in (key_cache, value_cache)
        )
        k, v = (t.repeat_interleave(query.shape[1] // len(t), 0) for t in (k, v))
        behind = torch.arange(length - (b - a), length)[:, None] - torch.arange(length)
        hidden = (behind < 0) | (behind >= (window if window > 0 else length))
        scores = (query[a:b].transpose(0, 1) @ k.mT * call["scale"]).masked_fill(hidden, -torch.inf)
        scores = F.pad(scores, (0, 1), value=-torch.inf)
        if call["s_aux"] is not None:
            scores[..., -1] = call["s_aux"][:, None]
        output[a:b] = (scores.softmax(-1)[..., :-1] @ v).transpose(0, 1)


def adapt_experts(x, a, b, slots, ids):
    """x is [M, T, K]. Adapters are [slot, expert, ...], and a token in slot -1 has none."""
    pairs = slots[:, None], ids
    change = (b[pairs] @ (a[pairs] @ x[..., None]))[..., 0]
    return change * ((slots[:, None] >= 0) & (ids >= 0))[..., None]


def add_lora_w13(punica, y, x, a, b, ids, weights, expert_map, *_, **__):
    ids = ids if expert_map is None else expert_map[ids]
    slots = punica.token_lora_indices
    y += torch.cat(
        [adapt_experts(x[:, None], *ab, slots, ids) for ab in zip(a, b, strict=True)], -1
    )
    return None, ids, None, slots


def add_lora_w2(punica, y, x, a, b, weights, _, ids, __, slots, *___, **____):
    y += adapt_experts(x.unflatten(0, ids.shape), a[0], b[0], slots, ids) * weights[..., None]


def expand(layer, name, bits):
    """Values from the format's definition: fields of 32-bit words, lowest first."""

    def fields(words):
        return (words[..., None] >> torch.arange(0, 32, bits) & (1 << bits) - 1).flatten(-2)

    codes, scales = (
        fields(getattr(layer, f"{name}_packed").data),
        getattr(layer, f"{name}_scale").data,
    )
    zeros = getattr(layer, f"{name}_zero_point", None)
    zeros = torch.tensor(1 << bits - 1) if zeros is None else fields(zeros.data.mT).mT
    groups = codes.unflatten(-1, (scales.shape[-1], -1))
    return ((groups - zeros[..., None]) * scales[..., None]).flatten(-2)


class DenseKernel:
    def __init__(self, config, **_):
        self.bits = config.weight_type.size_bits

    def process_weights_after_loading(self, layer):
        self.weight = expand(layer, "weight", self.bits)

    def apply_weights(self, layer, x, bias):
        return F.linear(x, self.weight, bias)


def expand_experts(method, layer):
    method.dense = [expand(layer, f"{name}_weight", method.num_bits) for name in ("w13", "w2")]


def run_experts(method, layer, x, topk_weights, topk_ids, **_):
    gate, up = torch.einsum("mtnk,mk->mtn", method.dense[0][topk_ids], x).chunk(2, -1)
    rows = torch.einsum("mtnk,mtk->mtn", method.dense[1][topk_ids], F.silu(gate) * up)
    return (rows * topk_weights[..., None]).sum(1)


def look_up(method, layer, ids):
    return expand(layer, "weight", method.num_bits)[ids]


def install():
    from vllm import _cpu_ops
    from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
    from vllm.model_executor.layers.quantization.compressed_tensors import (
        compressed_tensors_embedding as embedding,
    )
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        compressed_tensors_moe_wna16 as experts,
    )
    from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
        compressed_tensors_wNa16 as linear,
    )

    vars(_cpu_ops).update({name: f for name, f in globals().items() if "cpu" in name})
    PunicaWrapperCPU.add_lora_w13, PunicaWrapperCPU.add_lora_w2 = add_lora_w13, add_lora_w2
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    linear.choose_mp_linear_kernel = lambda config: DenseKernel
    embedding.CompressedTensorsEmbeddingWNA16Int.embedding = look_up
    experts.select_wna16_moe_backend = lambda **_: (None, SimpleNamespace(is_monolithic=bool))
    method = experts.CompressedTensorsWNA16MoEMethod
    method.process_weights_after_loading, method.apply = expand_experts, run_experts
    method.get_fused_moe_quant_config = lambda *_: None
