"""Fused norms, MLPs and residual connections."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import activations

from quantkit import ops
from quantkit.fusion.fused_base import Fused, Projecting, are_linear, step_aside
from quantkit.nn.layers import PackedLinear
from quantkit.ops.linear.op import gated_linear

_ACTIVATIONS: dict[type, str] = {
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.SiLUActivation: "silu",
    nn.ReLU: "relu",
    nn.SiLU: "silu",
}


def _activation_name(x: Tensor, activation: object) -> str | None:
    name = _ACTIVATIONS.get(type(activation))
    if name is None:
        step_aside(x, f"no kernel has the activation {type(activation).__name__}")
    return name


class Norm(Fused):
    """Its result may already lie on its input, left there by the addition that made the input."""

    weight: Tensor

    def normalize(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def add_and_normalize(self, x: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def takes(self, x: Tensor) -> bool:
        return self.weight.dtype == x.dtype and self.weight.device == x.device

    def forward(self, x: Tensor) -> Any:
        if not (self.may_fuse(x) and self.takes(x)):
            return super().forward(x)
        owner, version, y = vars(x).pop("_quantkit_normed", (None, None, None))
        return y if owner == id(self) and version == x._version else self.normalize(x)


def add_before(norm: nn.Module | None, x: Tensor, residual: Tensor) -> Tensor:
    """x + residual, whose `norm` is worked out in the same kernel.

    The norm is still called as ever, so its hooks run. It works the result out again if anything
    has replaced or changed the sum by then.
    """
    if not (isinstance(norm, Norm) and norm.takes(x) and residual.dtype == x.dtype):
        return x + residual
    with torch.inference_mode(False), torch.no_grad():  # inference tensors count no changes
        normed, total = norm.add_and_normalize(x, residual)
    vars(total)["_quantkit_normed"] = id(norm), total._version, normed
    return total


class RMSNorm(Norm):
    variance_epsilon: float

    def normalize(self, x: Tensor) -> Tensor:
        y: Tensor = ops.rms_norm(x, self.weight, self.variance_epsilon)
        return y

    def add_and_normalize(self, x: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
        return tuple(ops.rms_norm(x, self.weight, self.variance_epsilon, residual=residual))


class LayerNorm(Norm):
    bias: Tensor | None
    eps: float

    def normalize(self, x: Tensor) -> Tensor:
        y: Tensor = ops.layer_norm(x, self.weight, self.bias, self.eps)
        return y

    def add_and_normalize(self, x: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
        return ops.dropout_add_layer_norm(x, residual, self.weight, self.bias, eps=self.eps)


class LlamaBlock(Fused):
    """Norm, attention and addition; then norm, MLP and addition."""

    names: ClassVar = "input_layernorm", "self_attn", "post_attention_layernorm"
    following: tuple[nn.Module | None] = (None,)  # the next norm, in a tuple so that it is no child

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (self.passes_on(args, kwargs) and self.may_fuse(hidden_states)):
            return super().forward(hidden_states, *args, **kwargs)
        first_norm, attention, second_norm = (self._modules[name] for name in self.names)
        attended, _ = self.attend(attention, first_norm(hidden_states), args, kwargs)
        total = add_before(second_norm, attended, hidden_states)
        return add_before(self.following[0], self.mlp(second_norm(total)), total)

    def passes_on(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the attention takes the block's arguments as they are."""
        return not args and "attention_mask" in kwargs

    def attend(self, attention: nn.Module, x: Tensor, args: Any, kwargs: Any) -> Any:
        return attention(hidden_states=x, **kwargs)


class GPT2Block(LlamaBlock):
    names: ClassVar = "ln_1", "attn", "ln_2"

    def passes_on(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        crosses = (args[2] if len(args) > 2 else kwargs.get("encoder_hidden_states")) is not None
        return len(args) <= 3 and not crosses

    def attend(self, attention: nn.Module, x: Tensor, args: Any, kwargs: Any) -> Any:
        return attention(x, *args, **kwargs)


class GatedMLP(Projecting):
    projection_names = "gate_proj", "up_proj"

    def forward(self: Any, x: Tensor) -> Any:
        layers, name = self.projections(), _activation_name(x, self.act_fn)
        if not (name and self.may_fuse(x, self.act_fn, *layers) and are_linear(x, layers)):
            return super().forward(x)
        if joint := self.joint():
            return self.down_proj(gated_linear(x, joint.weight, joint.bias, name))
        return self.down_proj(ops.gated(layers[0](x), layers[1](x), name))


class ActivatedLinear(Fused):
    """A module that starts with a linear layer and an activation."""

    def activated(self, x: Tensor, layer: nn.Module, activation: nn.Module) -> Tensor | None:
        name = _activation_name(x, activation)
        if not (name and self.may_fuse(x, layer, activation)):
            return None
        if type(layer) is not PackedLinear:
            step_aside(x, "a layer before an activation is dense, or wrapped as by LoRA")
            return None
        return ops.linear(x, layer.packed(), layer.bias, name)


class GPT2MLP(ActivatedLinear):
    def forward(self: Any, hidden_states: Tensor) -> Any:
        y = self.activated(hidden_states, self.c_fc, self.act)
        return super().forward(hidden_states) if y is None else self.dropout(self.c_proj(y))


class BertIntermediate(ActivatedLinear):
    def forward(self: Any, hidden_states: Tensor) -> Any:
        y = self.activated(hidden_states, self.dense, self.intermediate_act_fn)
        return super().forward(hidden_states) if y is None else y


class BertOutput(Fused):
    def forward(self: Any, hidden_states: Tensor, input_tensor: Tensor) -> Any:
        norm = self.LayerNorm
        if not (self.may_fuse(hidden_states, norm) and type(norm) is nn.LayerNorm):
            return super().forward(hidden_states, input_tensor)
        x = self.dropout(self.dense(hidden_states))
        return ops.dropout_add_layer_norm(x, input_tensor, norm.weight, norm.bias, eps=norm.eps)[0]
