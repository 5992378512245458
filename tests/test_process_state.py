"""The library leaves process-wide state alone: before, during and after its work."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import quantkit
from quantkit.checkpoint.workers import in_order
from quantkit.decoding import decoder, step
from quantkit.quantization import writing
from quantkit.verification import running
from tests.support import saved_model


def state():
    with ThreadPoolExecutor(1) as pool:
        threads_of_a_new_thread = pool.submit(torch.get_num_threads).result()
    return {
        "hooks": [len(v) for k, v in vars(nn.modules.module).items() if k.endswith("_hooks")],
        "attention": [ALL_ATTENTION_FUNCTIONS.get_interface("sdpa", None)],
        "attention table": list(vars(ALL_ATTENTION_FUNCTIONS)),
        "cudnn": torch.backends.cuda.cudnn_sdp_enabled(),
        "warnings": (id(warnings.filters), warnings.showwarning),
        "threads": threads_of_a_new_thread,
    }


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.filterwarnings("ignore:quantkit")
def test_quantize_load_generate_and_verify(tmp_path, fast, two_threads, monkeypatch):
    source, output, seen = saved_model(tmp_path / "source"), tmp_path / "out", {}

    def watch(module, name):
        own = getattr(module, name)

        def watched(*args, **kwargs):
            seen[module, name] = state()
            return own(*args, **kwargs)

        monkeypatch.setattr(module, name, watched)

    places = (writing, "_round"), (step, "call_module"), (decoder, "call_module")
    for place in places[:2]:
        watch(*place)
    before = state()
    assert not nn.modules.module._global_module_registration_hooks
    quantkit.quantize_checkpoint(source, output, method="rtn", device=fast)
    model = quantkit.load(output, fast)
    quantkit.generate(model, [3, 4, 5], 4)
    watch(*places[2])  # only now, since the fast path steps aside for code that it does not know
    quantkit.generate(model, [3, 4, 5], 1)
    assert seen == dict.fromkeys(places, before)
    assert type(model.config._attn_implementation) is str

    watch(running, "_step_through")
    window = torch.arange(3, 11, device=fast)
    assert not running.decoding_faults(lambda: model, window, lambda ids, _: model(ids).logits)
    assert seen[running, "_step_through"] == before == state()


def test_workers_divide_the_callers_threads(two_threads):
    with in_order([torch.get_num_threads] * 4, torch.device("cpu")) as counts:
        assert list(counts) == [1] * 4
        assert torch.get_num_threads() == 2
