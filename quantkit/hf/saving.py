"""`save_pretrained` for a model with packed layers: it writes a checkpoint of ours."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from quantkit.checkpoint.files import INDEX, SINGLE
from quantkit.checkpoint.manifest import Entry, Packing
from quantkit.checkpoint.sources.hub import Location
from quantkit.checkpoint.tensor_file import TensorSpec
from quantkit.checkpoint.writer import write_checkpoint
from quantkit.devices import dtype_name
from quantkit.errors import QuantkitError
from quantkit.hf.architecture import build_on_meta
from quantkit.hf.compat import has_adapter
from quantkit.hf.key_mapping import find_routes
from quantkit.hf.roles import roles_in
from quantkit.nn.layers import PackedLayer
from quantkit.weight import QuantizedWeight


def save_pretrained(model: PreTrainedModel, save_directory: Location, **options: Any) -> None:
    """As in transformers, the folder may hold other files, and the tokenizer is saved apart."""
    if has_adapter(model):  # then transformers saves the adapter alone
        type(model).save_pretrained(model, save_directory, **options)
        return
    if options.get("push_to_hub") or options.get("variant"):
        raise QuantkitError("a quantized model saves without push_to_hub and variant")
    if not options.get("is_main_process", True):
        return
    config = json.loads(model.config.to_json_string())
    config.pop("quantization_config", None)
    config |= {"architectures": [type(model).__name__], "dtype": dtype_name(model.dtype)}
    contents = list(_contents(model, config))  # first, as it refuses offloaded weights
    if (given := options.get("state_dict")) is not None and not _is_own_state(model, given):
        raise QuantkitError(
            "a quantized model saves its own weights; pass this state_dict to load_state_dict first"
        )
    values = {entry.name: value for entry, value in contents}
    entries, folder = [entry for entry, _ in contents], Path(save_directory)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as name:
        draft = Path(name)
        if model.can_generate():
            model.generation_config.save_pretrained(draft)
        side_files = {path.name: path for path in draft.iterdir()}
        write_checkpoint(draft, entries, lambda entry: [values[entry.name]], config, side_files)
        stale = {folder / SINGLE, *folder.glob("model-*-of-*.safetensors")}
        # The index goes last, and names each shard's checksum: a mixed folder does not load.
        for path in sorted(draft.iterdir(), key=lambda path: path.name == INDEX):
            stale.discard(path.replace(folder / path.name))
    for path in stale:
        path.unlink(missing_ok=True)


def _is_own_state(model: PreTrainedModel, state: Mapping[str, Tensor]) -> bool:
    own = model.state_dict()
    return own.keys() == state.keys() and all(
        torch.equal(value, state[key].to(value.device)) for key, value in own.items()
    )


def _contents(
    model: PreTrainedModel, config: dict[str, Any]
) -> Iterator[tuple[Entry, QuantizedWeight | Tensor]]:
    """Each tensor of the dense model's state, under that name, and tied ones once."""
    dense = build_on_meta(type(model), config)
    roles, state = roles_in(dense), model.state_dict(keep_vars=True)
    shapes = {key: tuple(value.shape) for key, value in dense.state_dict().items()}
    routes = find_routes(dense, roles, shapes)
    direct = {key for route in routes if not route.converter for key in route.sources}
    direct &= {r.targets[0] for r in routes if r.transposed == roles[r.targets[0]].transposed}
    if indirect := shapes.keys() - direct:
        raise QuantkitError(
            f"transformers would rearrange {min(indirect)} again on loading, so this model cannot "
            "be saved; write its checkpoint with `quantkit quantize`"
        )
    layers = dict(model.named_modules(remove_duplicate=False))
    seen: set[tuple[int, str]] = set()
    for key, shape in shapes.items():
        path = key if key in layers else key.removesuffix(".weight")
        layer, role = layers.get(path), roles[key]
        if isinstance(layer, PackedLayer):
            weight = layer.packed()
            for name in layer._parameters.keys() - {"bias"}:
                state.pop(f"{path}.{name}", None)
            dtype, method, record = layer.origin
            is_ordered = weight.order is not None
            packing = Packing(weight.scheme, method, weight.dtype, role.transposed, is_ordered)
            entry = Entry(key, TensorSpec(dtype, shape), role.name, packing, record=record)
            value: QuantizedWeight | Tensor = weight
            owner = weight.storage
        elif key in state:
            owner = state.pop(key)
            value, spec = owner.detach(), TensorSpec(owner.dtype, shape)
            entry = Entry(key, spec, role.name, why_dense=role.obstacle or "dense in the model")
        else:
            raise _changed(key)
        if value.shape != entry.shape or value.device == torch.device("meta"):
            raise _changed(key)
        if (id(owner), role.tie) not in seen:
            seen.add((id(owner), role.tie))
            yield entry, value
    if state:
        raise _changed(min(state))


def _changed(key: str) -> QuantkitError:
    return QuantkitError(
        f"{key} is offloaded, or is not what the model's config describes, so the model cannot be "
        "saved; with PEFT, call save_pretrained on the PeftModel, which saves the adapter"
    )
