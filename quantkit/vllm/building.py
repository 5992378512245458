"""Give each layer of the model that vLLM builds its method, from the shards' headers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import get_pp_group, get_world_group
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader import weight_utils
from vllm.model_executor.models.utils import WeightsMapper

from quantkit.checkpoint.manifest import SCALE, TENSOR_SCALE, ZERO, is_packed
from quantkit.checkpoint.reader import load_weights
from quantkit.vllm import sharding
from quantkit.vllm.experts import ExpertsMethod
from quantkit.vllm.linear import LinearMethod, TableMethod

# vLLM renames these stacks of experts by a suffix, which their scales do not share.
_COMPANIONS = {
    f"moe.{old}.weight{part}": f"moe.experts.{new}{part}"
    for old, new in (("input_linear", "gate_up_proj"), ("output_linear", "down_proj"))
    for part in (SCALE, ZERO, TENSOR_SCALE)
}


class Build:
    """`entries` describes the checkpoint's tensors, under the names that vLLM's model uses."""

    def __init__(self, model: str, revision: str | None) -> None:
        config = get_current_vllm_config()
        checkpoint = load_weights(_fetch(model, revision, config.load_config.download_dir))
        if get_world_group().local_rank == 0:  # vLLM reads the shards itself
            checkpoint.check_whole()
        self.entries = checkpoint.entries
        self._has_packed_embedding = False
        self._last: tuple[Any, LinearMethod] | None = None
        self._experts: list[tuple[Any, ExpertsMethod]] = []
        # Schemes are constants of the compiled graph, and config.json does not list them.
        config.additional_config[f"quantkit schemes of {model}"] = sharding.digest(self.entries)

    def rename(self, mapper: Any) -> None:
        """A model within a model brings a mapper too, for names of its own: so keep both."""
        self.entries = self.entries | mapper.apply_dict(self.entries)

    def method_for(self, layer: Any, prefix: str, joined: Mapping[str, Sequence[str]]) -> Any:
        if self._last:  # the module that holds it has now finished with it
            self._last[1].follow_the_models_loader(self._last[0])
            self._last = None
        if isinstance(layer, RoutedExperts):
            if pair := sharding.find_experts(self.entries, prefix):
                self._experts.append((layer, ExpertsMethod(layer.moe_config, *pair)))
                return self._experts[-1][1]
        elif isinstance(layer, LinearBase):
            if not (entry := sharding.find_linear(self.entries, prefix, joined)):
                return UnquantizedLinearMethod()
            self._last = layer, LinearMethod(entry, prefix)
            return self._last[1]
        elif isinstance(layer, VocabParallelEmbedding):
            shape = layer.org_vocab_size, layer.embedding_dim
            is_head = isinstance(layer, ParallelLMHead)
            if entry := sharding.find_table(self.entries, prefix, shape, is_head):
                self._has_packed_embedding |= not is_head
                return TableMethod(entry, prefix)
        return None

    def finish(self) -> Any:
        """Check the built model, and say how the checkpoint's tensors get to it."""
        for entry in filter(is_packed, () if self._has_packed_embedding else self.entries.values()):
            if entry.role == "embedding" and get_pp_group().is_first_rank:
                sharding.refuse_table(entry)
        return WeightsMapper([self._load_transposed], orig_to_new_suffix=_COMPANIONS)

    def _load_transposed(
        self, tensors: Iterable[tuple[str, Tensor]]
    ) -> Iterator[tuple[str, Tensor]]:
        """Take out of the stream the experts that vLLM's loader would transpose once more."""
        loaders = {
            name: load
            for layer, method in self._experts
            for name, load in method.transposed_loaders(layer).items()
        }
        for name, tensor in tensors:
            if name in loaders:
                loaders[name](tensor)
            else:
                yield name, tensor


def _fetch(model: str, revision: str | None, cache: str | None) -> Path:
    """Through vLLM's own downloads, so that these are the very files that it loads."""
    folder = weight_utils.maybe_download_from_modelscope(model, revision) or model
    if not Path(folder).is_dir():
        for pattern in ("*.json", "*.safetensors"):
            folder = weight_utils.download_weights_from_hf(model, cache, [pattern], revision)
    return Path(folder)
