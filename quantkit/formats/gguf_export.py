"""Take a checkpoint to llama.cpp: export it dense, run the converter, and put our codes back."""

import os
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from quantkit.checkpoint.files import Location
from quantkit.checkpoint.manifest import Entry, PackedEntry, is_packed
from quantkit.checkpoint.reader import Checkpoint
from quantkit.checkpoint.sources.gguf import gguf_package
from quantkit.checkpoint.sources.source import plain_config
from quantkit.checkpoint.staging import staged, staged_file
from quantkit.checkpoint.summary import Summary, summarize
from quantkit.display import some_of
from quantkit.errors import QuantkitError
from quantkit.formats import gguf
from quantkit.formats.exporting import side_files_of, write_export
from quantkit.models.skeleton import Skeleton

FILE = "model.gguf"  # where the output is a folder
_SCRIPT = "convert_hf_to_gguf.py"
_SOURCE = "git+https://github.com/ggml-org/llama.cpp"
# Its own requirements would replace transformers with an older one.
_INSTALL = f"pip install --no-deps {_SOURCE} '{_SOURCE}#subdirectory=gguf-py'"


def find_converter(converter: Location | None) -> Path:
    """The script, which may be named by the folder that holds it."""
    places = [Path(converter).expanduser()] if converter else _usual_places()
    scripts = [place / _SCRIPT if os.path.isdir(place) else place for place in places]
    if not (script := next(filter(os.path.isfile, scripts), None)):
        raise QuantkitError(
            (f"there is no file {scripts[0]}" if converter else "gguf needs llama.cpp's converter")
            + f"; install it with `{_INSTALL}`, or name {_SCRIPT} with --converter"
        )
    gguf_package()
    return script


def _usual_places() -> list[Path]:
    """pip's module, then PATH, where Homebrew and CMake put it, then a source tree's build/bin."""
    module = find_spec(Path(_SCRIPT).stem)
    places = [Path(module.origin)] if module and module.origin else []
    places += [Path(folder, _SCRIPT) for folder in os.get_exec_path() if os.path.isabs(folder)]
    if program := shutil.which("llama-cli"):
        places += Path(program).resolve().parents[:3]
    return places


def export_gguf(
    checkpoint: Checkpoint, script: Path, output: Path, overwrite: bool, progress: bool
) -> Summary:
    entries, config = list(checkpoint.entries.values()), plain_config(checkpoint.config())
    packed = list(filter(is_packed, entries))
    if why := why_no_gguf(entries, config, skeleton := Skeleton.of(config)):
        raise QuantkitError(f"GGUF cannot hold this model: {why}; convert --to dense instead")
    # One dtype for all, so that the converter rounds none of the rows that are looked up.
    ((dtype, _),) = Counter(entry.source.dtype for entry in packed).most_common(1)
    dense = [
        Entry(e.name, replace(e.source, dtype=dtype) if e.packing else e.source, e.role)
        for e in entries
    ]
    room = 2 * sum(entry.nbytes for entry in [*dense, *packed])
    with _published(output, checkpoint, overwrite, room) as (work, target):
        (folder := work / "model").mkdir()  # the converter puts this name into the metadata
        write_export(checkpoint, dense, config, side_files_of(checkpoint, ())[0], folder, progress)
        _convert(script, folder, converted := work / "dense.gguf", gguf.FLOAT_TYPES[dtype].lower())
        with (work / "rows").open("w+b") as store:
            rows = gguf.Rows(checkpoint, dtype, store)
            gguf.write(converted, rows, dtype, target)
        size = target.stat().st_size
    towers = _towers(entries, skeleton)
    unplaced = {name: why for name, why in rows.unplaced.items() if name not in towers}
    notes = [f"The file holds the text model alone, without {some_of(towers, 3)}."] * bool(towers)
    for why in dict.fromkeys(unplaced.values()):
        names = [name for name, reason in unplaced.items() if reason == why]
        notes.append(f"These stay dense, as {why}: {', '.join(names)}.")
    notes += _widened([entry for entry in packed if entry.name not in rows.unplaced])
    written = [
        replace(e, packing=None, why_dense=unplaced[e.name]) if e.name in unplaced else e
        for e in entries
        if e.name not in towers
    ]
    path = output if _is_file(output) else output / FILE
    return replace(summarize(path, written, notes), stored_bytes=size)


def _widened(packed: Sequence[PackedEntry]) -> list[str]:
    kinds = {(e.packing.scheme, gguf.ggml_type(e.packing.scheme)) for e in packed}
    wider = {f"{s.name} as {kind}" for s, kind in kinds if gguf.TYPES[kind].bits > s.bits}
    listed = ", ".join(sorted(wider))
    return [f"Only wider types hold these exactly: {listed}."] if wider else []


def why_no_gguf(
    entries: Sequence[Entry], config: Mapping[str, Any], skeleton: Skeleton | None
) -> str:
    """What is known without the converter, which may still not know the architecture."""
    takes_text = not skeleton or skeleton.model.main_input_name == "input_ids"
    if not config.get("architectures") or not takes_text:
        return "llama.cpp runs only language models"
    packed = list(filter(is_packed, entries))
    if all(map(gguf.obstacle, packed)):
        return f"it takes none of the packed tensors, as {gguf.obstacle(packed[-1])}"
    return ""


def _towers(entries: Sequence[Entry], skeleton: Skeleton | None) -> list[str]:
    """The tensors of a multimodal model's other parts, which the converter leaves out."""
    if not skeleton or skeleton.model.config.get_text_config() is skeleton.model.config:
        return []
    model: Any = skeleton.model
    parts = filter(None, (model.get_decoder(), model.get_output_embeddings()))
    text = {id(tensor) for part in parts for tensor in part.state_dict(keep_vars=True).values()}
    state, targets = model.state_dict(keep_vars=True), skeleton.targets(e.name for e in entries)
    return [key for key, target in targets.items() if id(state[target]) not in text]


def _is_file(output: Path) -> bool:
    return output.suffix.lower() == ".gguf"


@contextmanager
def _published(
    output: Path, checkpoint: Checkpoint, overwrite: bool, room: int
) -> Iterator[tuple[Path, Path]]:
    """A folder to work in, and the path that becomes the output if all goes well."""
    if not _is_file(output):
        with staged(output, checkpoint.files, overwrite, room) as folder:
            yield folder.parent, folder / FILE
        return
    if output.exists() and not (output.is_file() and gguf.is_ours(output)):
        raise QuantkitError(
            f"{output} exists, and quantkit did not write it; choose another output"
        )
    if output.exists() and not overwrite:
        raise QuantkitError(f"{output} exists; pass --overwrite or choose another output")
    with staged_file(output, room) as file:
        yield file.parents[1], file


def _convert(script: Path, folder: Path, output: Path, dtype: str) -> None:
    command = [sys.executable, script, folder, "--outfile", output, "--outtype", dtype]
    done = subprocess.run(
        list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
    if done.returncode or not output.is_file():
        cause = (done.stderr.strip() or "it wrote no file").splitlines()[-1]
        raise QuantkitError(
            f"{script} failed ({cause}); it needs its own requirements in this environment, and a "
            "llama.cpp that knows this model and its tokenizer"
        )
