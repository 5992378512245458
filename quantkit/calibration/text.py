"""Windows of tokens: from a user's file, or written by the model itself."""

import json
import re
import textwrap
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import psutil  # type: ignore[import-untyped]
import torch
from torch import Tensor
from tqdm import tqdm
from transformers import AutoTokenizer, GenerationConfig

from quantkit.calibration.blockwise import BlockModel, fast_dtype
from quantkit.checkpoint.sources.hub import Location
from quantkit.errors import QuantkitError, warn_once

WINDOW = 512
_FEWEST_TO_CALIBRATE = 512
_CHARACTERS_PER_TOKEN = 32  # far above any tokenizer's mean, so the rest of a file is not needed
_SAMPLED_AT_ONCE = 32


def window_length(model: BlockModel) -> int:
    limit = getattr(model.model.config.get_text_config(), "max_position_embeddings", None)
    return min(WINDOW, limit) if limit and limit > 0 else WINDOW


def windows_from(
    model: BlockModel, folder: Path, file: Location | None, count: int, progress: bool
) -> Tensor:
    if file is not None:
        return calibration_windows(model, folder, file, count)
    model.probe()  # a model that cannot be calibrated is refused before it writes
    return sample_windows(model, count, progress)


def calibration_windows(model: BlockModel, folder: Path, file: Location, count: int) -> Tensor:
    windows = read_windows(model, folder, file, count)
    if windows.numel() < _FEWEST_TO_CALIBRATE:
        raise QuantkitError(
            f"{file} has under {_FEWEST_TO_CALIBRATE} tokens, too few to calibrate on; "
            "add text, or leave --calibration out and the model writes its own"
        )
    if len(windows) < count:
        warn_once(
            f"{file} fills {len(windows)} of {count} windows of {windows.shape[1]} tokens; "
            "more text would give a more accurate result"
        )
    return windows


def read_windows(model: BlockModel, folder: Path, file: Location, count: int) -> Tensor:
    """The first `count` windows of a file, or as many as it fills, or one short window."""
    tokenizer, length = load_tokenizer(folder, model.purpose), window_length(model)
    ids: list[int] = []
    try:
        for document in documents(Path(file), tokenizer, count * length * _CHARACTERS_PER_TOKEN):
            ids += tokenizer(document, add_special_tokens=False, verbose=False)["input_ids"]
            if len(ids) >= count * length:
                break
    except UnicodeError:
        raise QuantkitError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    if len(ids) < 2:
        raise QuantkitError(f"{file} holds no text to speak of; name a file with more")
    if max(ids) >= model.vocabulary:
        raise QuantkitError(
            f"the tokenizer in {folder} gives token {max(ids)}, but the model has only "
            f"{model.vocabulary}; use the tokenizer that belongs to these weights"
        )
    length = min(length, len(ids))
    return torch.tensor(ids[: min(count, len(ids) // length) * length]).view(-1, length)


def load_tokenizer(folder: Path, purpose: str) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each kind of tokenizer fails in its own way
        cause = textwrap.shorten(str(error), 200)
    else:
        # Without its files, a tokenizer may load all the same, and know only special tokens.
        if len(tokenizer) > len(set(tokenizer.all_special_ids)) + 1:
            return tokenizer
        cause = "it has no vocabulary"
    raise QuantkitError(
        f"{purpose} needs the tokenizer in {folder}, which does not load ({cause}); add its files"
    )


def documents(path: Path, tokenizer: Any, most_characters: int) -> Iterator[str]:
    with path.open(encoding="utf-8-sig") as file:
        head = file.read(most_characters)
        if "\0" in head:
            raise QuantkitError(f"{path} holds NUL bytes, so it is not UTF-8 text; save it as such")
        if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'\s*\{ *"', head):
            lines = chain((head + file.readline()).split("\n"), file)
            yield from _records(path, lines, tokenizer)
        else:
            yield head


def _records(path: Path, lines: Iterable[str], tokenizer: Any) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        where = f"line {number} of {path}"
        try:
            record = json.loads(line.lstrip("\ufeff"))  # joined files keep their marks
        except (ValueError, RecursionError):
            raise QuantkitError(f"{where} is not JSON; write one whole object per line") from None
        match record:
            case {"messages": [_, *_] as messages}:
                document = _chat(messages, tokenizer, where)
            case {"text": str(words)} if words.strip():
                document = words + (tokenizer.eos_token or "\n\n")
            case {"text": str() | None}:
                continue
            case _:
                raise QuantkitError(
                    f'{where} needs to be an object with a string "text" or a list of "messages"'
                )
        yield document.encode(errors="replace").decode()  # JSON can spell half a character


def _chat(messages: list[Any], tokenizer: Any, where: str) -> str:
    if not all(isinstance(m, dict) and "role" in m for m in messages) or not any(
        m.get("content") for m in messages
    ):
        raise QuantkitError(f'each message in {where} needs a "role" and its "content"')
    if not tokenizer.chat_template:
        raise QuantkitError(f'{where} is a chat, but the model has no chat template; use "text"')
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False))
    except Exception as error:  # a template may raise anything
        raise QuantkitError(f"the model's chat template rejects {where} ({error})") from None


@torch.no_grad()
def sample_windows(
    model: BlockModel, count: int, progress: bool, seed: int = 0, length: int | None = None
) -> Tensor:
    """Text at temperature 1, so with the model's own distribution, from varied first tokens."""
    device, dtype, length = model.device, fast_dtype(model.device), length or window_length(model)
    resident = _blocks_that_fit(model, dtype)
    if resident < len(model.blocks):
        warn_once(
            f"only {resident} of {len(model.blocks)} blocks fit in memory, so writing calibration "
            "text reads the others again for each token; --calibration FILE is much faster"
        )
    held = chain(model.outer_keys, *(model.keys(index) for index in range(resident)))
    settings = GenerationConfig(  # type: ignore[no-untyped-call]
        do_sample=True,
        top_k=0,
        min_new_tokens=length - 1,
        max_new_tokens=length - 1,
        use_cache=True,
    )
    windows = []
    with (
        model.holding(held, dtype),
        model.streaming(range(resident, len(model.blocks)), dtype),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        tqdm(desc="Writing text", total=count * (length - 1), disable=not progress) as bar,
    ):
        torch.manual_seed(seed)

        def tick(ids: Tensor, scores: Tensor) -> Tensor:
            bar.update(len(ids))
            return scores

        starts = torch.randint(model.vocabulary, (count, 1))
        begin = model.model.generation_config.bos_token_id
        if isinstance(begin, int) and begin < model.vocabulary:
            starts[::4] = begin
        for ids in torch.split(starts.to(device), _SAMPLED_AT_ONCE):
            mask = torch.ones_like(ids)
            windows.append(model.model.generate(ids, settings, [tick], attention_mask=mask).cpu())
    return torch.cat(windows)


def _blocks_that_fit(model: BlockModel, dtype: torch.dtype) -> int:
    """In two thirds of the free memory. The rest is for the cache of keys and values."""
    on_gpu = model.device.type == "cuda"
    free = torch.cuda.mem_get_info(model.device)[0] if on_gpu else psutil.virtual_memory().available
    total = sum(parameter.numel() for parameter in model.model.parameters())
    sizes = [sum(parameter.numel() for parameter in block.parameters()) for block in model.blocks]
    room = free * 2 // 3 // dtype.itemsize - (total - sum(sizes))
    return int(min(max(room // max(sizes), 0), len(sizes)))
