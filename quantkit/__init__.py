"""int4 and int8 weight quantization with fast CUDA kernels.

Names are imported on first use, so that `quantkit --help` need not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from quantkit import ops
    from quantkit.checkpoint.reader import load_weights
    from quantkit.checkpoint.summary import inspect
    from quantkit.errors import QuantkitError
    from quantkit.generation.generate import generate
    from quantkit.hf.quantizer import register_with_transformers
    from quantkit.methods.quantize import quantize
    from quantkit.pipeline.conversion import convert
    from quantkit.pipeline.in_memory import quantize_model
    from quantkit.pipeline.loading import load
    from quantkit.pipeline.streaming import quantize_checkpoint
    from quantkit.verification.report import verify
    from quantkit.weight import QuantizedWeight

__version__ = "0.1.0"
__all__ = [
    "QuantizedWeight",
    "QuantkitError",
    "convert",
    "generate",
    "inspect",
    "load",
    "load_weights",
    "ops",
    "quantize",
    "quantize_checkpoint",
    "quantize_model",
    "register_with_transformers",
    "verify",
]

_HOMES = {
    "QuantizedWeight": "weight",
    "QuantkitError": "errors",
    "convert": "pipeline.conversion",
    "generate": "generation.generate",
    "inspect": "checkpoint.summary",
    "load": "pipeline.loading",
    "load_weights": "checkpoint.reader",
    "quantize": "methods.quantize",
    "quantize_checkpoint": "pipeline.streaming",
    "quantize_model": "pipeline.in_memory",
    "register_with_transformers": "hf.quantizer",
    "verify": "verification.report",
}


def __getattr__(name: str) -> object:
    if name == "ops":
        return import_module("quantkit.ops")
    if name not in _HOMES:
        raise AttributeError(f"module 'quantkit' has no attribute {name!r}")
    return getattr(import_module(f"quantkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
