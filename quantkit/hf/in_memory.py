"""Quantize a model that is already in memory."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from quantkit.checkpoint.manifest import PackedEntry, is_packed
from quantkit.checkpoint.sources.hub import Origin, is_local
from quantkit.checkpoint.tensor_file import TensorSpec
from quantkit.decoding import fast_path
from quantkit.errors import QuantkitError
from quantkit.hf.packing import adapt_to_packed_layers, pack_parameter
from quantkit.models.compat import loaded_commit
from quantkit.models.roles import roles_in
from quantkit.models.skeleton import Skeleton
from quantkit.nn.layers import PackedLayer, as_parameters
from quantkit.quantization.calibrating import calibrate_in_memory
from quantkit.quantization.options import Recipe
from quantkit.quantization.plan import Specs, plan
from quantkit.quantization.writing import check_scales, round_weight
from quantkit.running.weights import Weights
from quantkit.schemes import DEFAULT_BITS
from quantkit.weight import QuantizedWeight

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    module: Model,
    bits: int = DEFAULT_BITS,
    group_size: int | None = None,
    method: str = "rtn",
    zero_point: bool = False,
    *,
    scheme: str | None = None,
    embeddings: int | str | None = None,
    overrides: Mapping[str, str] | None = None,
    dtype: torch.dtype | str | None = None,
) -> Model:
    """Pack a module's layers in place, as `quantize_checkpoint` would, and return it.

    If any weight cannot be quantized, the module is left as it was.
    """
    recipe = Recipe(
        bits,
        group_size,
        method,
        zero_point,
        scheme=scheme,
        embeddings=embeddings,
        overrides=overrides,
        dtype=dtype,
    )
    if any(isinstance(layer, PackedLayer) for layer in module.modules()):
        raise QuantkitError("the model is already quantized; start from the dense one")
    state = {key: value for key, value in module.state_dict().items() if isinstance(value, Tensor)}
    specs = {key: TensorSpec(tensor.dtype, tuple(tensor.shape)) for key, tensor in state.items()}
    roles = roles_in(module)
    by_tie: dict[str, QuantizedWeight] = {}
    packed: list[tuple[PackedEntry, QuantizedWeight]] = []
    entries = plan(specs, roles, recipe)
    for entry in filter(is_packed, entries):
        if (dense := state[entry.name]).is_meta:
            raise QuantkitError(f"{entry.name} is on the meta device; load its weights first")
        check_scales(entry, [dense])
    opened = partial(weights_of, module, lambda key: state[key].clone(), specs)
    entries, calibrated = calibrate_in_memory(entries, recipe, opened, dense.device)
    for entry in filter(is_packed, entries):
        dense, tie = state[entry.name], roles[entry.name].tie
        if entry.name in calibrated:
            by_tie.setdefault(tie, as_parameters(calibrated.pop(entry.name).to(dense.device)))
        elif tie not in by_tie:
            weight = round_weight(entry, dense.mT if entry.packing.transposed else dense)
            by_tie[tie] = as_parameters(weight)
        packed.append((entry, by_tie[tie]))
    for entry, weight in packed:
        pack_parameter(module, entry.name, roles[entry.name], weight, entry)
    adapt_to_packed_layers(module)
    fast_path.install(module)
    return module


def weights_of(
    model: nn.Module, read: Callable[[str], Tensor], specs: Specs, purpose: str
) -> Weights:
    """For calibration, with the tokenizer of the place that the model was loaded from."""
    if not isinstance(model, PreTrainedModel) or not (name := model.name_or_path):
        raise QuantkitError(f"{purpose} needs a transformers model that from_pretrained loaded")
    origin = Origin(name, None if is_local(name) else loaded_commit(model))
    shapes = {key: spec.shape for key, spec in specs.items()}
    return Weights(origin.folder, Skeleton(model), shapes, read, purpose, origin.side_files())
