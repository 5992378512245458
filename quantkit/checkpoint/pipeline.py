"""A diffusers pipeline: a list of components, each a model or a few settings in a subfolder."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from quantkit.checkpoint import files
from quantkit.checkpoint.files import CONFIG, PIPELINE, Location
from quantkit.checkpoint.ownership import is_checkpoint
from quantkit.checkpoint.side_files import left_behind, without_local_paths, write_side_files
from quantkit.checkpoint.sources.hub import Origin
from quantkit.checkpoint.tensor_file import check_fetched, read_json, write_json
from quantkit.errors import QuantkitError

_VARIANT = re.compile(r"\.(fp16|bf16)(?=\.\w+$)")
_WITHOUT_WEIGHTS = re.compile(r"tokenizer|processor|feature_extractor|scheduler|guider")


class Pipeline:
    """Making one fetches only the list of components."""

    def __init__(self, origin: Origin) -> None:
        self.origin, self.folder = origin, origin.folder
        self.settings = read_json(self.folder / PIPELINE)
        self.components = [
            name
            for name, value in self.settings.items()
            if name.isidentifier() and isinstance(value, list) and len(value) == 2
            if all(isinstance(part, str) for part in value)
        ]

    @classmethod
    def at(cls, location: Location, revision: str | None = None) -> "Pipeline | None":
        origin = Origin(location, revision)
        is_one = origin.path.is_dir() and not origin.fetch([CONFIG]) and origin.fetch([PIPELINE])
        return cls(origin) if is_one else None

    def packed(self) -> list[str]:
        """The components on disk that are checkpoints of ours. There is at least one."""
        if found := [name for name in self.components if is_checkpoint(self.folder / name)]:
            return found
        raise QuantkitError(
            f"{self.folder} has no packed component; make one with `quantkit quantize`"
        )

    def files_but(self, skipped: Collection[str], include: Iterable[str] = ()) -> dict[str, Path]:
        """Those that the other components load, by their place in a copy. They are fetched."""
        found = self.origin.side_files(include)
        for name in self.components:
            if name not in skipped:
                part = self.origin.within(name)
                taken = [*part.side_files(), *part.fetch([CONFIG, "scheduler_config.json"])]
                try:
                    part.fetch_weights(weights := part.weights())
                    taken += [weights, *files.weight_files(part.folder, weights)]
                except files.NoWeightsError:
                    if CONFIG in taken and not _WITHOUT_WEIGHTS.search(name):
                        raise QuantkitError(
                            f"{part.folder} has a config but no weights; fetch them"
                        ) from None
                for file in taken:
                    check_fetched(part.folder / file)
                found |= {f"{name}/{_VARIANT.sub('', n)}": part.folder / n for n in taken}
        return found

    def left_behind(self, taken: Iterable[str]) -> list[str]:
        """A note on the files outside the components."""
        names = [n for n in self.origin.names() if n.partition("/")[0] not in self.components]
        return left_behind(names, {PIPELINE, *taken})

    def write(self, folder: Path, others: dict[str, Path | str]) -> None:
        write_side_files(folder, {}, others)
        write_json(folder / PIPELINE, without_local_paths(self.settings))
