"""A user's file or folder as the text that a model would be given."""

import heapq
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from quantkit.calibration.documents import document
from quantkit.calibration.records import SUFFIXES, Record, files_in, records, suffix_of
from quantkit.display import some_of
from quantkit.errors import QuantkitError, warn_once


class Corpus:
    """A fault in the data is an error until `enough` characters are in hand. Later ones only cost
    their record, or the rest of their file, as when a download was cut short."""

    def __init__(self, path: Path, tokenizer: Any, enough: int = 1 << 62) -> None:
        self.path, self._tokenizer, self._enough = path, tokenizer, enough
        found = files_in(path) if path.is_dir() else [path]
        self._files = [file for file in found if file == path or suffix_of(file) in SUFFIXES]
        self._others = [file.name for file in found if file not in {*self._files}]
        self._records = self._chats = 0
        if not self._files:
            raise QuantkitError(
                f"{path} holds no text; add files that end in {', '.join(SUFFIXES)}"
            )

    def start(self, most: int) -> Iterator[str]:
        """The first `most` characters, a document or a run of plain text at a time."""
        for text in self._documents(self._all()):
            yield text[:most]
            if (most := most - len(text)) <= 0:
                return

    def sample(self, most: int) -> Iterator[str]:
        """About `most` characters from all over, in their order. Only those records are parsed."""
        draw, kept, size = random.Random(0).random, list[tuple[float, int, Record]](), 0
        for number, record in enumerate(self._all()):
            heapq.heappush(kept, (draw(), number, record))
            size += record.size + 1
            while size - kept[0][2].size - 1 >= most:
                size -= heapq.heappop(kept)[2].size + 1
        in_order = (record for _, _, record in sorted(kept, key=lambda item: item[1]))
        return (text[:most] for text in self._documents(in_order))

    def describe(self, tokens: int) -> str:
        """One line on what was read."""
        what = f"{self._records:,} records" if self._records else "plain text"
        template = (
            f"the model's chat template for {self._chats:,}" if self._chats else "no template"
        )
        left = f" Not read: {some_of(self._others, 3)}." if self._others else ""
        return f"Read {self.path}: {what}, with {template}; {tokens:,} tokens used.{left}"

    def _all(self) -> Iterator[Record]:
        size = 0
        for file in self._files:
            try:
                for record in records(file):
                    size += record.size
                    yield record
            except QuantkitError as error:
                self._pass_over(error, size)
            if file != self.path:
                yield Record("text", "\n\n", 2, str(file))

    def _documents(self, chosen: Iterable[Record]) -> Iterator[str]:
        size = 0
        for record in chosen:
            try:
                texts = [record.value] if record.kind == "text" else list(self._texts_of(record))
            except QuantkitError as error:
                self._pass_over(error, size)
                continue
            size += sum(map(len, texts))
            yield from texts

    def _texts_of(self, record: Record) -> Iterator[str]:
        for value in record.parsed():
            text, is_chat = document(value, self._tokenizer, record.where)
            self._records, self._chats = self._records + bool(text), self._chats + is_chat
            yield text.encode(errors="replace").decode()  # JSON can spell half a character

    def _pass_over(self, error: QuantkitError, size: int) -> None:
        if size < self._enough:
            raise error
        warn_once(f"{error}. There is enough text without it")
        self._enough = 1 << 62  # a second fault means that the data is not what it seems
