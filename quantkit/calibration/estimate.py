"""What a calibration will take, from the plan alone."""

import re
import time
from collections import defaultdict
from collections.abc import Sequence

import torch

from quantkit.calibration.driver import is_calibrated
from quantkit.calibration.options import Calibration
from quantkit.checkpoint.manifest import Entry
from quantkit.running.runner import fast_dtype
from quantkit.running.weights import Weights

# All the passes over a token, as operations for each weight at the speed of a large product.
_OPERATIONS_PER_TOKEN = {"cpu": 16, "cuda": 20}
# Reading, rounding and writing a weight, without and with polishing: on one core, and on an H100.
_SECONDS_PER_WEIGHT = {"cpu": (1.5e-7, 4e-7), "cuda": (1.1e-8, 2e-8)}
_COPIES_OF_A_BLOCK, _COPIES_OF_A_HESSIAN, _COPIES_OF_LOGITS = 2, 6, 4
_LOGITS_AT_ONCE = 1024


class Estimate:
    def __init__(self, weights: Weights, entries: Sequence[Entry], options: Calibration) -> None:
        self._options, self._config = options, weights.skeleton.model.config.get_text_config()
        self._chosen = list(filter(is_calibrated, entries))
        self._widest = max(entry.shape[-1] for entry in self._chosen)
        self._tokens = options.tokens or options.effort.tokens(self._widest)
        self._blocks = defaultdict[str, list[Entry]](list)  # "" holds what is outside them
        for entry in entries:
            numbered = re.match(r".*?\.\d+\.", entry.name)
            self._blocks[numbered[0] if numbered else ""].append(entry)

    def memory(self) -> int:
        """The most bytes on the device at once: for a block, or for both models' tables."""
        outer = self._blocks.get("", [])
        inner = [block for prefix, block in self._blocks.items() if prefix]
        largest = max((sum(e.source.numel for e in block) for block in inner), default=0)
        width = getattr(self._config, "hidden_size", self._widest)
        # Each token keeps its input to every layer of the block, beside both residual streams.
        kept = (self._widest + 10 * width) * (self._experts()[0] + 1) // 2
        rounding = _COPIES_OF_A_BLOCK * largest + _COPIES_OF_A_HESSIAN * self._widest**2
        logits = _COPIES_OF_LOGITS * _LOGITS_AT_ONCE * getattr(self._config, "vocab_size", 0)
        scoring = 2 * sum(entry.source.numel for entry in outer) + logits
        tokens = self._tokens // self._options.ranks.size
        return 4 * max(rounding + tokens * kept * 2 // 3, scoring)

    def seconds(self) -> float:
        options, (active, experts) = self._options, self._experts()
        layers = [e for block in self._blocks.values() for e in block if e.packing]
        used = sum(
            e.source.numel * (active / experts if e.role == "experts" else 1) for e in layers
        )
        kind = options.device.type
        running = _OPERATIONS_PER_TOKEN[kind] * used * self._tokens / _speed(options.device)
        per_weight = _SECONDS_PER_WEIGHT[kind][options.effort.search.polishes]
        if kind == "cpu":
            per_weight /= torch.get_num_threads() ** 0.5  # its many small steps spread badly
        rounding = per_weight * sum(entry.source.numel for entry in self._chosen)
        return (running + rounding) / options.ranks.size

    def _experts(self) -> tuple[int, int]:
        """How many a token goes to, and of how many."""
        names = ("num_experts_per_tok",), ("num_local_experts", "num_experts", "n_routed_experts")
        found = ((getattr(self._config, name, None) for name in each) for each in names)
        active, experts = (next((n for n in each if type(n) is int and n > 0), 1) for each in found)
        return active, max(active, experts)


def _speed(device: torch.device) -> float:
    """Operations per second, in the best of a few large products."""
    size, best = 4096 if device.type == "cuda" else 768, float("inf")
    square = torch.ones(size, size, dtype=fast_dtype(device), device=device)
    for _ in range(5):
        start = time.perf_counter()
        (square @ square)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best
