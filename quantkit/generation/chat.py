"""A conversation that keeps its history, and the cache of all that was said."""

import inspect
from itertools import takewhile
from operator import eq
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from quantkit.checkpoint.files import Location
from quantkit.decoding.decoder import context_length
from quantkit.errors import QuantkitError
from quantkit.generation import generate as generation
from quantkit.generation.generate import Generation
from quantkit.generation.opening import find_tokenizer, open_draft, open_model


class Chat:
    def __init__(
        self,
        checkpoint: Location | PreTrainedModel,
        system: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | str | None = None,
        compute: str | None = None,
        draft: Location | PreTrainedModel | None = None,
        adapter: Location | None = None,
    ) -> None:
        self.model = open_model(checkpoint, device, dtype, compute, adapter)
        self.tokenizer = find_tokenizer(self.model, adapter)
        if not (self.tokenizer and self.tokenizer.chat_template):
            raise QuantkitError("the model has no chat template, so it cannot chat; give a prompt")
        self._draft = open_draft(draft, self.model, self.tokenizer)
        self.messages = [] if system is None else [{"role": "system", "content": system}]
        takes = inspect.signature(self.model.forward).parameters
        self._cache_name = next(
            (name for name in ("cache", "past_key_values") if name in takes), ""
        )
        self._cache: Any = None
        self._tokens: list[int] = []  # the cache holds these, or all but the last

    def say(self, text: str, **options: Any) -> Generation:
        """`options` are `generate`'s. After an error, the history is as it was."""
        messages = [*self.messages, {"role": "user", "content": text}]
        ids = generation.encode(messages, self.model, self.tokenizer)
        if (context := context_length(self.model)) and len(ids) >= context:
            raise QuantkitError(
                f"the chat has grown to {len(ids)} tokens, but the model holds only {context}; "
                "start a new one"
            )
        inputs, self._tokens = self._reuse_cache(ids), []
        options = {"draft": self._draft} | options
        result = generation.continue_tokens(self.model, self.tokenizer, ids, inputs, **options)
        self._tokens = ids + result.token_ids
        self.messages = [*messages, {"role": "assistant", "content": result.text}]
        return result

    def _reuse_cache(self, ids: list[int]) -> dict[str, Any]:
        """A template may rewrite earlier turns, so only the tokens that stayed the same count."""
        settings = self.model.generation_config
        has_own_cache = settings.cache_implementation or (settings.num_beams or 1) > 1
        if not self._cache_name or has_own_cache or self.model.config.is_encoder_decoder:
            return {}
        cache, kept = self._cache, len(list(takewhile(bool, map(eq, self._tokens, ids[:-1]))))
        keeps_keys = [hasattr(layer, "keys") for layer in cache.layers] if kept else []
        extra = int(cache.get_seq_length()) - kept if any(keeps_keys) else None
        if extra is not None and extra > 0:  # only plain attention can forget its last tokens
            is_plain = not any(cache.is_sliding) and all(keeps_keys)
            if is_plain and not any(hasattr(layer, "conv_states") for layer in cache.layers):
                cache.crop(-extra)
                extra = 0
        if extra is None or extra > 0:
            self._cache = DynamicCache(config=self.model.config)
        return {self._cache_name: self._cache, "use_cache": True}
