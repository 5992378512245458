"""Images, sound or text as a model takes them, through its own processor."""

import textwrap
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import AutoFeatureExtractor, AutoProcessor

from quantkit.calibration.text import WINDOW, documents
from quantkit.display import some_of
from quantkit.errors import QuantkitError, warn
from quantkit.running.forward import Inputs

_SOUNDS = (".wav", ".flac", ".ogg", ".mp3", ".opus", ".aiff")
_IMAGES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
_TEXTS = (".txt", ".md", ".jsonl")
_LONGEST_SECONDS = 30
_CHARACTERS_READ = 1 << 20


def read_inputs(model_folder: Path, folder: Path, most: int, trusted: bool = False) -> list[Inputs]:
    """The first `most` files, by name, of the kind that the model takes. Text goes by lines."""
    processor = _load_processor(model_folder, trusted)
    found = sorted(path for path in folder.rglob("*") if path.is_file())
    found = [p for p in found if not any(s.startswith(".") for s in p.relative_to(folder).parts)]
    extractor = getattr(processor, "feature_extractor", processor)
    readers: dict[tuple[str, ...], Callable[[Path], list[Inputs]]] = {}
    if hasattr(extractor, "sampling_rate"):
        readers[_SOUNDS] = partial(_read_sound, extractor)
    if hasattr(getattr(processor, "image_processor", processor), "image_mean"):
        readers[_IMAGES] = partial(_read_image, processor)
    if not readers:
        readers[_TEXTS] = lambda path: read_passages(processor, path, most)
    for suffixes, read in readers.items():
        if paths := [path for path in found if path.suffix.lower() in suffixes]:
            if others := sorted({path.name for path in {*found} - {*paths}}):
                warn(f"these files of {folder} are no input of the model: {some_of(others, 3)}")
            each = (inputs for path in paths for inputs in _explained(read, path))
            return list(islice(each, most))
    wanted = ", ".join(suffix for suffixes in readers for suffix in suffixes)
    raise QuantkitError(f"{folder} holds no input of this model; add files that end in {wanted}")


def read_passages(tokenizer: Any, file: Path, most: int) -> list[Inputs]:
    """The first lines of a text, or of the records of JSON Lines."""
    texts = documents(file, tokenizer, _CHARACTERS_READ)
    lines = (line for text in texts for line in text.splitlines() if line.strip())
    try:
        passages = tokenize(tokenizer, islice(lines, most))
    except UnicodeError:
        raise QuantkitError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    if not passages:
        raise QuantkitError(f"{file} holds no text; name a file with some")
    return passages


def tokenize(tokenizer: Any, passages: Iterable[str]) -> list[Inputs]:
    length = min(tokenizer.model_max_length, WINDOW)
    options = {"truncation": True, "max_length": length, "return_tensors": "pt"}
    return [dict(tokenizer(passage, **options)) for passage in passages]


def _load_processor(folder: Path, trusted: bool) -> Any:
    """A speech encoder may come without the tokenizer that its full processor wants."""
    causes = []
    for auto in (AutoProcessor, AutoFeatureExtractor):
        try:
            return auto.from_pretrained(folder, trust_remote_code=trusted)
        except Exception as error:  # each kind of processor fails in its own way
            causes.append(textwrap.shorten(str(error), 200))
    raise QuantkitError(
        f"inputs go through the model's processor, which does not load ({causes[0]}); "
        "add its files, or install what it needs"
    )


def _explained(read: Callable[[Path], list[Inputs]], path: Path) -> list[Inputs]:
    try:
        return read(path)
    except QuantkitError:
        raise
    except Exception as error:  # from the decoder or the processor
        raise QuantkitError(f"{path} cannot be read ({error}); repair or remove it") from None


def _read_sound(extractor: Any, path: Path) -> list[Inputs]:
    import soundfile  # type: ignore[import-untyped]

    with soundfile.SoundFile(path) as file:
        channels = file.read(_LONGEST_SECONDS * file.samplerate, "float32", always_2d=True)
        samples, rate = torch.from_numpy(channels).mean(1), extractor.sampling_rate
        if file.samplerate != rate:  # cutting or padding the spectrum resamples without aliasing
            spectrum = torch.fft.rfft(samples, norm="forward")
            samples = torch.fft.irfft(
                spectrum, len(samples) * rate // file.samplerate, norm="forward"
            )
    return [dict(extractor(samples.numpy(), sampling_rate=rate, return_tensors="pt"))]


def _read_image(processor: Any, path: Path) -> list[Inputs]:
    from PIL import Image, ImageOps

    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file).convert("RGB")
    if not getattr(processor, "chat_template", None):
        return [dict(processor(images=image, return_tensors="pt"))]
    question = [{"type": "image", "image": image}, {"type": "text", "text": "Describe this image."}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    chat = [{"role": "user", "content": question}]
    return [dict(processor.apply_chat_template(chat, return_tensors="pt", **options))]
