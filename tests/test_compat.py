import re
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

import quantkit
from quantkit import compat

SOURCE = Path(quantkit.__file__).parent


def test_the_names_that_only_a_call_reaches_exist(device):
    x = torch.ones(2, device=device)
    assert compat.schema_of(torch.ops.aten.add_.Tensor).is_mutable
    with FlopCounterMode(display=False):
        assert compat.is_tracer_active()
    assert not compat.is_tracer_active()
    if x.is_cuda:
        assert compat.raw_stream_getter()(0) == torch.cuda.current_stream(0).cuda_stream


def test_no_other_module_names_a_private_part_of_torch():
    private = re.compile(r"\b(?:torch|Tensor)(?:\.\w+)*\._[a-zA-Z]\w*|\._(?:version|schema)\b")
    paths = [path for path in SOURCE.rglob("*.py") if path != SOURCE / "compat.py"]
    assert {
        path.name: found for path in paths if (found := private.findall(path.read_text()))
    } == {}


def test_torchs_choice_of_attention_can_be_asked():
    q = torch.ones(1, 2, 3, 8)
    assert not compat.takes_cudnn(q, q, q, attn_mask=None, is_causal=True, enable_gqa=False)
