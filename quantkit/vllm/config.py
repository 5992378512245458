"""What vLLM asks of a quantization method. The rest is imported only for a checkpoint of ours."""

from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

if TYPE_CHECKING:
    from quantkit.checkpoint.manifest import Entry


class QuantkitConfig(QuantizationConfig):
    """`entries` describes the checkpoint's tensors, under the names that vLLM's model uses."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: dict[str, Entry] = {}
        self.tables_built: set[str] = set()

    @classmethod
    def get_name(cls) -> str:
        return "quantkit"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "QuantkitConfig":
        return cls()

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        """Each tensor's scheme stands in its shard's header, not in config.json."""
        from quantkit.checkpoint.reader import load_weights
        from quantkit.checkpoint.sources.hub import locate

        self.entries = load_weights(locate(model_name, revision)).entries

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        """A model within a model brings a mapper too, for names of its own: so keep both."""
        self.entries = self.entries | hf_to_vllm_mapper.apply_dict(self.entries)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        from quantkit.vllm.methods import method_for

        return method_for(self, layer, prefix)

    def get_checkpoint_weight_mapper(self) -> Any:
        """The first call that follows the building of the model."""
        from quantkit.vllm.methods import check_tables_built, companion_mapper

        check_tables_built(self)
        return super().get_checkpoint_weight_mapper() | companion_mapper()
