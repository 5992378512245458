"""Images, sound or text as a model takes them, through its own processor."""

import textwrap
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps

from quantkit.calibration.corpus import Corpus
from quantkit.calibration.records import SUFFIXES, files_in, suffix_of
from quantkit.calibration.text import WINDOW, spread
from quantkit.display import some_of
from quantkit.errors import QuantkitError, warn_once
from quantkit.models.tokenizer import readable_copy
from quantkit.running.forward import Inputs
from quantkit.running.weights import Weights

_SOUNDS = (".wav", ".flac", ".ogg", ".mp3", ".opus", ".aiff")
_IMAGES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
_SECONDS = 0.025, 30  # the least of a recording that a model can take, and the most that is read
_CHARACTERS_READ = 1 << 20


def is_media(weights: Weights, path: Path) -> bool:
    """Whether the model is to get a folder's pictures or sound, and not its text."""
    suffixes = [suffix_of(file) for file in files_in(path)] if path.is_dir() else []
    media, texts = (sum(s in kind for s in suffixes) for kind in (_SOUNDS + _IMAGES, SUFFIXES))
    if not texts or weights.skeleton.model.main_input_name != "input_ids":
        return media > 0
    takes_media = any(name.endswith("processor_config.json") for name in weights.side_files)
    return takes_media and media >= max(texts, 2)  # each picture may have a caption beside it


def read_inputs(weights: Weights, folder: Path, most: int) -> list[Inputs]:
    """Up to `most` files of the kind that the model takes, from all over. Text goes by lines."""
    processor, found = _load_processor(weights), files_in(folder)
    extractor = getattr(processor, "feature_extractor", processor)
    readers: dict[tuple[str, ...], Callable[[Path], Inputs | None]] = {}
    if hasattr(extractor, "sampling_rate"):
        readers[_SOUNDS] = partial(_read_sound, extractor)
    if hasattr(getattr(processor, "image_processor", processor), "image_mean"):
        readers[_IMAGES] = partial(_read_image, processor)
    if not readers:
        return read_passages(Corpus(folder, processor), processor, most)
    for suffixes, read in readers.items():
        paths = [path for path in found if path.suffix.lower() in suffixes]
        chosen = [paths[n] for n in spread(len(paths), most).tolist()]
        each = (_explained(read, path) for path in dict.fromkeys([*chosen, *paths]))
        if inputs := list(islice(filter(None, each), most)):
            if others := sorted({path.name for path in {*found} - {*paths}}):
                warn_once(
                    f"these files of {folder} are no input of the model: {some_of(others, 3)}"
                )
            return inputs
    wanted = ", ".join(suffix for suffixes in readers for suffix in suffixes)
    raise QuantkitError(f"{folder} holds no input of this model; add files that end in {wanted}")


def read_passages(corpus: Corpus, tokenizer: Any, most: int) -> list[Inputs]:
    """The first lines of a text, or of its records."""
    text = "".join(corpus.start(_CHARACTERS_READ))
    if tokenizer.eos_token:  # it ends each record, and the tokenizer adds its own
        text = text.replace(tokenizer.eos_token, "\n")
    if passages := tokenize(tokenizer, islice(filter(str.strip, text.splitlines()), most)):
        return passages
    raise QuantkitError(f"{corpus.path} holds no text; name a file with some")


def tokenize(tokenizer: Any, passages: Iterable[str]) -> list[Inputs]:
    length = min(tokenizer.model_max_length, WINDOW)
    options = {"truncation": True, "max_length": length, "return_tensors": "pt"}
    return [dict(tokenizer(passage, **options)) for passage in passages]


def _load_processor(weights: Weights) -> Any:
    """A speech encoder may come without the tokenizer that its full processor wants."""
    causes = []
    with readable_copy(weights.folder, weights.side_files) as folder:
        for auto in (transformers.AutoProcessor, transformers.AutoFeatureExtractor):
            try:
                return auto.from_pretrained(folder, trust_remote_code=weights.trusted)
            except Exception as error:  # each kind of processor fails in its own way
                causes.append(textwrap.shorten(str(error), 200))
    raise QuantkitError(
        f"inputs go through the model's processor, which does not load ({causes[0]}); "
        "add its files, or install what it needs"
    )


def _explained(read: Callable[[Path], Inputs | None], path: Path) -> Inputs | None:
    try:
        return read(path)
    except QuantkitError:
        raise
    except Exception as error:  # from the decoder or the processor
        raise QuantkitError(f"{path} cannot be read ({error}); repair or remove it") from None


def _read_sound(extractor: Any, path: Path) -> Inputs | None:
    import soundfile  # type: ignore[import-untyped]

    with soundfile.SoundFile(path) as file:
        channels = file.read(_SECONDS[1] * file.samplerate, "float32", always_2d=True)
        if len(channels) < _SECONDS[0] * file.samplerate:
            warn_once(f"{path} holds under {_SECONDS[0]} s of sound, and was left out")
            return None
        samples, rate = torch.from_numpy(channels).mean(1), extractor.sampling_rate
        if file.samplerate != rate:  # cutting or padding the spectrum resamples without aliasing
            spectrum = torch.fft.rfft(samples, norm="forward")
            samples = torch.fft.irfft(
                spectrum, len(samples) * rate // file.samplerate, norm="forward"
            )
    return dict(extractor(samples.numpy(), sampling_rate=rate, return_tensors="pt"))


def _read_image(processor: Any, path: Path) -> Inputs:
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith(("I", "F")):  # converting would cut each value off at 255
        values = np.asarray(image, np.float32)
        top = next((top for top in (1, 255) if values.max() <= top and image.mode == "F"), 65535)
        image = Image.fromarray((values * (255 / top)).round().clip(0, 255).astype(np.uint8))
    image = image.convert("RGB")
    if not getattr(processor, "chat_template", None):
        return dict(processor(images=image, return_tensors="pt"))
    question = [{"type": "image", "image": image}, {"type": "text", "text": "Describe this image."}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    chat = [{"role": "user", "content": question}]
    return dict(processor.apply_chat_template(chat, return_tensors="pt", **options))
