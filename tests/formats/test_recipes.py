"""The recipes of docs/ecosystem.md for other runtimes, run as they are printed."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import quantkit

PAGE = (Path(__file__).parents[2] / "docs" / "ecosystem.md").read_text(encoding="utf-8")


def run_recipe(heading):
    names = {}
    exec(re.search(rf"## {heading}\n.*?```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    return names


def test_paddle_makes_the_same_tensors():
    paddle = pytest.importorskip("paddle")
    made = run_recipe("Paddle")
    dense = paddle.to_tensor(made["weight"].t().contiguous().numpy())
    theirs = paddle.nn.quant.weight_quantize(dense, "weight_only_int4", 80, 128)
    for ours, expected in zip((made["qweight"], made["scale"]), theirs, strict=True):
        np.testing.assert_array_equal(ours.numpy(), expected.numpy(), strict=True)


def onnx_runtime_packs(weight, bits, group):
    """Its prepacked bytes, and our weight from the same codes in its plain order."""
    packer = pytest.importorskip("onnxruntime.quantization.cuda_quantizer").CudaQuantizer
    plain, scales = packer.matmulnbits_blockwise_quantize(weight, bits, group)
    codes = torch.stack([plain & 15, plain >> 4], -1).flatten(1) if bits == 4 else plain
    scheme = quantkit.quantize(weight, bits, group).scheme
    ours = quantkit.QuantizedWeight.from_codes(codes, scales, None, scheme)
    return packer.matmulnbits_prepacked_blockwise_quantize(weight, bits, group)[0], ours


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group", [32, 64, 128])
def test_our_bytes_are_those_of_onnx_runtimes_packer(bits, group):
    weight = torch.randn(128, 384, dtype=torch.float16)
    theirs, ours = onnx_runtime_packs(weight, bits, group)
    assert torch.equal(ours.qweight.view(torch.uint8).view_as(theirs), theirs)
    assert (ours.dequantize() - weight).float().norm() < 0.15 * weight.float().norm()


def test_the_onnx_node_computes_our_product():
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    made, half = run_recipe("ONNX Runtime"), onnx.TensorProto.FLOAT16
    x, y = (onnx.helper.make_tensor_value_info(name, half, None) for name in "xy")
    graph = onnx.helper.make_graph([made["node"]], "g", [x], [y], made["initializers"])
    versions = [onnx.helper.make_opsetid(*pair) for pair in [("", 21), ("com.microsoft", 1)]]
    model = onnx.helper.make_model(graph, opset_imports=versions, ir_version=10)
    x = torch.randn(3, 512, dtype=torch.float16)
    (y,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.tensor(y), quantkit.ops.linear(x, made["w"]), atol=0.2, rtol=0)
