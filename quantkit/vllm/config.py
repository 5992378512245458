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
        self._built_packed_embedding = False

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

        checkpoint = load_weights(locate(model_name, revision))
        checkpoint.check_whole()  # vLLM reads the shards itself
        self.entries = checkpoint.entries

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        """A model within a model brings a mapper too, for names of its own: so keep both."""
        self.entries = self.entries | hf_to_vllm_mapper.apply_dict(self.entries)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        from quantkit.vllm.methods import TableMethod, method_for

        method = method_for(layer, prefix, self.entries, self.packed_modules_mapping)
        self._built_packed_embedding |= isinstance(method, TableMethod) and not method.is_head
        return method

    def get_checkpoint_weight_mapper(self) -> Any:
        """The first call that follows the building of the model."""
        from quantkit.vllm.methods import companion_mapper, refuse_packed_embeddings

        if not self._built_packed_embedding:
            refuse_packed_embeddings(self.entries)
        return super().get_checkpoint_weight_mapper() | companion_mapper()
