"""Which tensors of an unfinished checkpoint are already written.

A line is only a claim: it counts once the bytes on disk match its checksums. So nothing is synced
before the end, and a torn line or a lost page costs no more than one tensor's work.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from quantkit.checkpoint.manifest import Entry, text_checksum
from quantkit.checkpoint.writer import Shard, ShardWriter


class Journal:
    """The shard writers of one checkpoint, with a log for each process that uses them."""

    def __init__(self, folder: Path, shards: Sequence[Shard], rank: int) -> None:
        self._log = folder.with_name(f"journal-{rank}")
        self._shard_writers = [ShardWriter(folder, shard) for shard in shards]
        self.writers = {
            entry.name: writer
            for shard, writer in zip(shards, self._shard_writers, strict=True)
            for entry in shard.entries
        }

    def note(self, written: Entry) -> None:
        text = json.dumps([written.name, written.checksums, written.record])
        with self._log.open("a") as log:
            log.write(f"\n{text_checksum(text)} {text}")

    def unwritten(self, entries: Iterable[Entry]) -> list[Entry]:
        """Those that remain, once the writers have adopted what any process wrote soundly."""
        claims = {}
        for log in self._log.parent.glob("journal-*"):
            for line in log.read_text(errors="replace").splitlines():
                checksum, _, text = line.partition(" ")
                if checksum == text_checksum(text):
                    name, checksums, record = json.loads(text)
                    claims[name] = {"checksums": checksums, "record": record}
        return [
            entry
            for entry in entries
            if entry.name not in claims
            or not self.writers[entry.name].adopt(replace(entry, **claims[entry.name]))
        ]

    def finish(self) -> None:
        for writer in self._shard_writers:
            writer.finish()
