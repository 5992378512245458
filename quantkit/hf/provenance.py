"""What a save takes from the folder that a model was loaded from, since the model lacks it."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from transformers import PreTrainedModel

from quantkit.checkpoint.files import CARD, CONFIG
from quantkit.checkpoint.manifest import Entry
from quantkit.checkpoint.ownership import is_checkpoint
from quantkit.checkpoint.reader import load_weights
from quantkit.checkpoint.side_files import follow_references, is_document, is_loaded_by_name
from quantkit.checkpoint.sources.hub import Origin
from quantkit.checkpoint.sources.source import open_source
from quantkit.display import some_of
from quantkit.errors import QuantkitError, warn
from quantkit.hf.unmapping import Value
from quantkit.models.compat import loaded_commit
from quantkit.models.skeleton import Skeleton

LOADED_FROM = "quantkit_loaded_from"  # the attribute in which a model keeps its `Provenance`


@dataclass(frozen=True)
class Provenance:
    """A model's folder, and the entries that it had when the model was loaded."""

    folder: Path
    entries: Mapping[str, Entry]

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Provenance | None":
        """A model that was loaded dense and packed later has only transformers' record."""
        if isinstance(found := vars(model).get(LOADED_FROM), cls):
            return found
        with suppress(QuantkitError, OSError):
            commit = loaded_commit(model)
            folder = Origin(
                model.name_or_path or "", commit, local_files_only=True
            ).folder.resolve()
            tensors = open_source(folder).tensors.items()
            why = f"{type(model).__name__} does not load it"
            return cls(folder, {key: Entry(key, t.spec, "unused", None, why) for key, t in tensors})
        return None

    def unloaded(
        self, skeleton: Skeleton, saved: Collection[str], target: Path
    ) -> dict[str, tuple[Entry, Callable[[], Value]]]:
        """The tensors that the model has no place for, each with a function that reads it.

        Those that another class loads, such as its head, are kept only where they would be lost.
        """
        used, is_in_place = (
            {*saved, *skeleton.targets(self.entries)},
            target.resolve() == self.folder,
        )
        wanted = [e for e in self.entries.values() if e.name not in used]
        wanted = [e for e in wanted if is_in_place or e.role == "unused"]
        found: dict[str, tuple[Entry, Callable[[], Value]]] = {}
        with suppress(QuantkitError, OSError):
            if wanted and is_checkpoint(self.folder):
                now = load_weights(self.folder)
                same = (e for e in wanted if now.entries.get(e.name) == e)
                found = {e.name: (e, partial(now.__getitem__, e.name)) for e in same}
            elif wanted:
                stored = open_source(self.folder).tensors
                same = (e for e in wanted if e.name in stored and stored[e.name].spec == e.source)
                found = {e.name: (e, stored[e.name].whole) for e in same}
        if lost := [entry.name for entry in wanted if entry.name not in found]:
            warn(f"{some_of(lost, 3)} cannot be saved: never loaded, and gone from {self.folder}")
        return found

    def side_files(self) -> dict[str, Path]:
        """The model's code, its licence and what they refer to. A tokenizer saves itself."""
        if not (self.folder / CONFIG).is_file():
            return {}
        origin = Origin(self.folder)
        licences = [name for name in origin.names() if is_document(name) and name != CARD]
        found = follow_references([CONFIG, *licences], self.folder, origin.names(), origin.fetch)
        return {name: self.folder / name for name in found if not is_loaded_by_name(name)}
