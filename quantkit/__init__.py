"""int4 and int8 weight quantization with fast CUDA kernels.

Names are imported on first use, so that `quantkit --help` need not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from quantkit import ops as ops
    from quantkit.checkpoint.reader import load_weights as load_weights
    from quantkit.checkpoint.summary import Summary as Summary
    from quantkit.checkpoint.summary import TensorSummary as TensorSummary
    from quantkit.checkpoint.summary import inspect as inspect
    from quantkit.errors import QuantkitError as QuantkitError
    from quantkit.formats.conversion import convert as convert
    from quantkit.generation.generate import Generation as Generation
    from quantkit.generation.generate import generate as generate
    from quantkit.hf.in_memory import quantize_model as quantize_model
    from quantkit.hf.loading import load as load
    from quantkit.hf.modules import load_into as load_into
    from quantkit.hf.modules import save as save
    from quantkit.hf.plugin import QuantkitConfig as QuantkitConfig
    from quantkit.hf.plugin import register_with_transformers as register_with_transformers
    from quantkit.methods.quantize import quantize as quantize
    from quantkit.quality import Quality as Quality
    from quantkit.quantization.streaming import quantize_checkpoint as quantize_checkpoint
    from quantkit.verification.compare import compare as compare
    from quantkit.verification.ranking import Candidate as Candidate
    from quantkit.verification.ranking import Comparison as Comparison
    from quantkit.verification.report import Report as Report
    from quantkit.verification.tensors import TensorError as TensorError
    from quantkit.verification.verify import verify as verify
    from quantkit.weight import QuantizedWeight as QuantizedWeight

__version__ = "0.1.0"

_NAMES = {
    "checkpoint.reader": ["load_weights"],
    "checkpoint.summary": ["Summary", "TensorSummary", "inspect"],
    "errors": ["QuantkitError"],
    "generation.generate": ["Generation", "generate"],
    "methods.quantize": ["quantize"],
    "formats.conversion": ["convert"],
    "hf.in_memory": ["quantize_model"],
    "hf.loading": ["load"],
    "hf.modules": ["load_into", "save"],
    "hf.plugin": ["QuantkitConfig", "register_with_transformers"],
    "quantization.streaming": ["quantize_checkpoint"],
    "verification.compare": ["compare"],
    "verification.ranking": ["Candidate", "Comparison"],
    "verification.tensors": ["TensorError"],
    "quality": ["Quality"],
    "verification.report": ["Report"],
    "verification.verify": ["verify"],
    "weight": ["QuantizedWeight"],
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names}
if not TYPE_CHECKING:  # a type checker takes the imports above, and cannot evaluate this
    __all__ = sorted([*_HOMES, "ops"])


def __getattr__(name: str) -> object:
    if name == "ops":
        return import_module("quantkit.ops")
    if name not in _HOMES:
        raise AttributeError(f"module 'quantkit' has no attribute {name!r}")
    return getattr(import_module(f"quantkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*_HOMES, "ops"])
