"""Text that a language model writes itself, where its tokenizer cannot read the built-in text."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import GenerationConfig

from quantkit.calibration import text
from quantkit.calibration.options import Calibration
from quantkit.errors import QuantkitError
from quantkit.running.runner import BlockRunner, fast_dtype

_SAMPLED_AT_ONCE = 64
_PLAIN = dict(temperature=1.0, top_k=0, top_p=1.0, repetition_penalty=1.0)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield


@torch.no_grad()
def sample_windows(
    model: BlockRunner, count: int, length: int, options: Calibration, seed: int = 0
) -> Tensor:
    """Text at temperature 1, so with the model's own distribution, from varied first tokens."""
    starts, ranks = _starts(model, count, seed), options.ranks
    new = length - starts.shape[1]
    settings = GenerationConfig(  # type: ignore[no-untyped-call]
        do_sample=True, min_new_tokens=new, max_new_tokens=new, use_cache=True, **_PLAIN
    )
    mine, windows = ranks.mine(list(enumerate(torch.split(starts, _SAMPLED_AT_ONCE), seed))), []
    total = new * sum(len(ids) for _, ids in mine)
    with (
        model.whole(fast_dtype(model.device)),
        tqdm(desc="Writing text", total=total, disable=not options.progress) as bar,
    ):

        def tick(ids: Tensor, scores: Tensor) -> Tensor:
            bar.update(len(ids))
            return scores

        for number, ids in mine:
            mask = torch.ones_like(ids := ids.to(model.device))
            with seeded(number, model.device):
                written = model.model.generate(ids, settings, [tick], attention_mask=mask)
            windows.append(written.cpu())
    return torch.cat(ranks.merge(windows))


def _starts(model: BlockRunner, count: int, seed: int) -> Tensor:
    """What the tokenizer starts a text with, and then a random token."""
    tokens = torch.randint(
        model.vocabulary, (count, 1), generator=torch.Generator().manual_seed(seed)
    )
    before: list[int] = []
    with suppress(QuantkitError):  # a model can write without a tokenizer
        before = text.frame(model.weights.tokenizer)[0]
    begin = model.model.generation_config.bos_token_id
    if not before and isinstance(begin, int) and begin < model.vocabulary:
        tokens[::4] = begin
    return torch.cat([torch.tensor(before, dtype=torch.long).expand(count, -1), tokens], 1)
