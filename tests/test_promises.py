"""What may not change between releases. Add to these lists; never edit or remove a line."""

import dataclasses
import inspect
import itertools
import pkgutil
import re
from operator import attrgetter
from pathlib import Path

import pytest
import torch
import typer
from safetensors.torch import load_file

import quantkit
from quantkit.cli import app
from quantkit.schemes import FORMATS
from tests.support import read_all

DATA = Path(__file__).parent / "data"
CHECKPOINTS = sorted(path.parent for path in DATA.glob("format-*/*/*.index.json"))
SCHEME = "bits=4, group_size=None, method='rtn', zero_point=False"
SIGNATURES = {
    "load": "checkpoint, device=None, dtype=None, *, device_map=None, fuse=True,"
    " trust_remote_code=False, revision=None, subfolder=None, compute=None",
    "save": "module, folder",
    "load_into": "module, folder, device=None",
    "QuantkitConfig": f"{SCHEME}, *, embeddings=None, overrides=None, dtype=None",
    "load_weights": "checkpoint",
    "inspect": "checkpoint",
    "register_with_transformers": "",
    "quantize": f"tensor, {SCHEME}, *, dtype=None",
    "quantize_model": f"module, {SCHEME}, *, embeddings=None, overrides=None, dtype=None",
    "quantize_checkpoint": f"source, output, {SCHEME.replace('rtn', 'auto')}, *,"
    " embeddings=None, overrides=None,"
    " dtype=None, calibration=None, calibration_tokens=None, target_size=None, device=None,"
    " dry_run=False,"
    " overwrite=False, trust_remote_code=False, progress=False, adapter=None, revision=None,"
    " subfolder=None",
    "verify": "checkpoint, against=None, *, text=None, max_kl=None, report=None, device=None,"
    " progress=False, quality=False, inputs=None, adapter=None, revision=None, subfolder=None,"
    " compute=None",
    "compare": "source, checkpoints, *, text=None, inputs=None, report=None, card=False,"
    " adapter=None, revision=None, subfolder=None, device=None, progress=False",
    "convert": "source, output, to='dense', *, converter=None, overwrite=False, progress=False",
    "generate": "checkpoint, prompt, max_new_tokens=256, *, temperature=None, top_k=None,"
    " top_p=None, seed=None, chat=True, tokenizer=None, on_text=None, device=None, dtype=None,"
    " system=None, compute=None, draft=None, adapter=None",
    "QuantizedWeight.to": "self, device",
    "QuantizedWeight.dequantize": "self, dtype=None",
    "QuantizedWeight.to_paddle": "self, arch=80",
    "QuantizedWeight.from_paddle": "qweight, scale, bits=4, group_size=None, arch=80",
    "ops.linear": "x, w, bias=None, activation=None, *, compute=None",
    "ops.moe": "x, gate_up, down, topk_ids, topk_weights, activation='silu', *, gate_up_bias=None,"
    " down_bias=None, interleaved=False, limit=float('inf'), alpha=1.0, up_offset=0.0",
    "ops.dequantize": "w, dtype=None",
    "ops.bias_gelu": "x, bias=None",
    "ops.gated": "gate, up, activation='silu'",
    "ops.layer_norm": "x, weight=None, bias=None, eps=1e-5, *, begin_axis=-1, return_stats=False",
    "ops.rms_norm": "x, weight=None, eps=1e-6, *, residual=None",
    "ops.dropout_add_layer_norm": "x, residual, weight=None, bias=None, p=0.0, eps=1e-5, *,"
    " x_bias=None, training=True, mode='upscale_in_train', generator=None, return_mask=False,"
    " return_stats=False",
    "ops.rotary": "q, k=None, positions=0, *, rotary_dim=None, interleaved=False, base=10000.0,"
    " frequencies=None",
    "ops.ragged_embed": "ids, table, position_table=None, *, sequences=None, starts=None,"
    " seen=None, offset=0, live_tokens=None, dtype=None",
}
COMMANDS = {
    "quantize": "source output --bits --group-size --method --zero-point --embeddings --set --dtype"
    " --calibration-tokens"
    " --calibration --target-size --device --dry-run --overwrite --trust-remote-code --json"
    " --adapter --revision --subfolder",
    "verify": "checkpoint --against --text --max-kl --report --device --json --quality --inputs"
    " --adapter --revision --subfolder --compute",
    "compare": "source checkpoints --text --inputs --report --card --adapter --revision"
    " --subfolder --device --json",
    "serve": "checkpoint engine_options --engine --host --port --revision",
    "inspect": "checkpoint --json",
    "convert": "source output --to --converter --overwrite --json",
    "generate": "checkpoint prompt --max-new-tokens --temperature --top-k --top-p --seed --chat"
    " --no-chat --device --dtype --json --system --compute --draft --adapter",
}
RESULTS = {
    "checkpoint.summary:Summary": "path source_bytes stored_bytes bits_per_weight notes tensors"
    " exports",
    "checkpoint.summary:TensorSummary": "name role shape dtype scheme method why_dense"
    " source_bytes stored_bytes",
    "verification.report:Report": "path ok checks faults tensors quality"
    " grade advice unchecked notes",
    "verification.tensors:TensorError": "name scheme max_error relative_error sqnr_db"
    " within_bound loss_share",
    "quality:Quality": "tokens perplexity original_perplexity kl kl_standard_error"
    " top1 cosine neighbours word_error measured_on",
    "verification.ranking:Comparison": "original checkpoints measured_on speed_unit device prompts"
    " notes",
    "verification.ranking:Candidate": "name stored_bytes bits quality grade speed replies"
    " beaten_by",
    "generation.generate:Generation": "text token_ids prompt_tokens stopped_by tokens_per_second"
    " seconds cuda_graph drafted_tokens accepted_tokens",
}


def test_every_public_name_is_pinned():
    public = {*quantkit.__all__, *(f"ops.{name}" for name in quantkit.ops.__all__)}
    pinned = {name.partition(".")[0] if name[0].isupper() else name for name in SIGNATURES}
    assert public == pinned | {"ops", "QuantkitError"} | {
        name.partition(":")[2] for name in RESULTS
    }
    assert issubclass(quantkit.QuantkitError, ValueError)
    w = quantkit.quantize(torch.ones(4, 64))
    assert all(hasattr(w, name) for name in ("qweight", "scales", "zeros", "order", "shape"))


@pytest.mark.parametrize("name", SIGNATURES)
def test_calls_keep_their_meaning(name):
    promised = inspect.signature(eval(f"lambda {SIGNATURES[name]}: 0")).parameters
    actual = inspect.signature(attrgetter(name)(quantkit)).parameters
    for place, (key, parameter) in enumerate(promised.items()):
        assert actual[key].default == parameter.default
        if parameter.kind != parameter.KEYWORD_ONLY:
            assert (list(actual)[place], actual[key].kind) == (key, parameter.kind)
    added = [actual[key] for key in actual - promised.keys()]
    assert all(p.default is not p.empty or p.kind == p.VAR_KEYWORD for p in added)


@pytest.mark.parametrize("name", COMMANDS)
def test_commands_keep_their_arguments(name):
    parameters = typer.main.get_command(app).commands[name].params
    offered = [word for p in parameters for word in (*p.opts, *p.secondary_opts)]
    promised = COMMANDS[name].split()
    assert set(promised) <= set(offered)
    assert [w for w in offered if w[0] != "-"] == [w for w in promised if w[0] != "-"]


@pytest.mark.parametrize("name", RESULTS)
def test_results_keep_their_fields(name):
    fields = dataclasses.fields(pkgutil.resolve_name(f"quantkit.{name}"))
    assert dataclasses.fields(getattr(quantkit, name.partition(":")[2])) == fields
    assert set(RESULTS[name].split()) <= {field.name for field in fields}


def test_the_kept_checkpoints_hold_every_scheme():
    schemes = {t.scheme for folder in CHECKPOINTS for t in quantkit.inspect(folder).tensors}
    groups = "g32", "g64", "g128", "pc"
    assert schemes >= {f"int{b}-{g}{z}" for b in (4, 8) for g in groups for z in ("", "-zp")}
    assert {name.partition("-")[0] for name in filter(None, schemes)} >= set(FORMATS)


@pytest.mark.filterwarnings("ignore:quantkit")
@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_checkpoints_of_every_release_open_whole(folder, tmp_path, device):
    expected = load_file(folder.with_suffix(".expected.safetensors"))
    assert quantkit.verify(folder, device=device).faults == []
    if (logits := expected.pop("logits", None)) is not None:
        model = quantkit.load(folder, device, torch.float32)
        actual = model(torch.tensor([[3, 7, 1, 20]], device=device)).logits.cpu()
        assert (actual - logits).norm() < 0.01 * logits.norm()  # theirs had 16-bit weights
    quantkit.convert(folder, tmp_path / "dense", "dense")
    torch.testing.assert_close(read_all(tmp_path / "dense"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("version", [1, 2])
def test_the_format_page_is_enough_to_write_a_reader(version):
    page = (DATA.parents[1] / "docs" / "format.md").read_text(encoding="utf-8")
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names := {})
    stored = read_all(folder := DATA / f"format-{version}" / "schemes")
    for key, values in load_file(folder.with_suffix(".expected.safetensors")).items():
        if not (match := re.match(r"(int|nl|mxfp|nvfp)(\d)(?:-g(\d+))?", key)):
            continue
        (n, k), bits, scheme = values.shape, int(match[2]), match[0]
        size, scales = (
            int(match[3] or {"mxfp": 32, "nvfp": 16}.get(match[1], k)),
            stored[f"{key}_scale"],
        )
        zeros = stored.get(f"{key}_zero", torch.full_like(scales, 2 ** (bits - 1))).int().tolist()
        wholes = stored.get(f"{key}_tensor_scale", torch.ones(n)).flatten().tolist()
        data, scales, read = stored[key].view(torch.uint8).numpy(), scales.tolist(), []
        for i, j in itertools.product(range(n), range(k)):
            level = names["level"](scheme, names["code"](data, bits, i, j), zeros[i][j // size])
            read.append((level, names["scale"](scheme, scales[i][j // size], wholes[i])))
        assert torch.equal(torch.tensor(read).prod(1).view(n, k).to(values.dtype), values)
