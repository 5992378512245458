"""What vLLM asks of a quantization method. The rest is imported only for a checkpoint of ours."""

from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

if TYPE_CHECKING:
    from quantkit.vllm.building import Build


class QuantkitConfig(QuantizationConfig):
    def __init__(self) -> None:
        super().__init__()
        self._mappers: list[Any] = []
        self._build: Build | None = None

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
        """The files are opened with the first layer: only then is vLLM's download folder known."""
        self._model = model_name, revision

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self._mappers.append(hf_to_vllm_mapper)

    def _building(self) -> "Build":
        from quantkit.vllm.building import Build

        self._build = self._build or Build(*self._model)
        while self._mappers:
            self._build.rename(self._mappers.pop(0))
        return self._build

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        return self._building().method_for(layer, prefix, self.packed_modules_mapping)

    def get_checkpoint_weight_mapper(self) -> Any:
        """The first call that follows the building of the model."""
        return super().get_checkpoint_weight_mapper() | self._building().finish()
