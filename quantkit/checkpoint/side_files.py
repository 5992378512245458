"""Which files travel with a model's weights: those that it needs, its card and its licence.

A training folder also holds scripts, data and notes, and an output is made to be published. So a
file stays behind unless a library loads it by name, or the model's settings or code refer to it.
"""

import ast
import fnmatch
import json
import posixpath
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from quantkit.checkpoint import files
from quantkit.checkpoint.files import CARD, CONFIG
from quantkit.checkpoint.tensor_file import check_fetched, parse_json, read_json, write_json
from quantkit.display import some_of
from quantkit.errors import QuantkitError

SideFiles = Mapping[str, Path | str]  # by name in the folder: the file to copy, or its text
Fetch = Callable[[Iterable[str]], list[str]]  # puts files on disk, and returns those that exist

# What transformers, sentence-transformers and pyctcdecode load by name.
_LOADED_BY_NAME = """
    generation_config.json custom_generate/generate.py custom_generate/requirements.txt
    tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json
    chat_template.jinja chat_template.json additional_chat_templates/*.jinja
    vocab.json vocab.txt merges.txt dict.txt bpe.codes emoji.json byte_maps.json normalizer.json
    entity_vocab.json target_vocab.json vocab-src.json vocab-tgt.json word_shape.json
    word_pronunciation.json tekken.json tokenizer.model tokenizer.model.v[0-9]* spiece.model
    spm.model spm_char.model sentencepiece.model sentencepiece.bpe.model tiktoken.model
    *.tiktoken source.spm target.spm prophetnet.tokenizer
    preprocessor_config.json processor_config.json video_preprocessor_config.json
    audio_tokenizer_config.json alphabet.json language_model/attrs.json
    language_model/unigrams.txt language_model/*gram*.bin language_model/*.arpa
    modules.json config_sentence_transformers.json sentence_bert_config.json
    sentence_*_config.json open_clip_config.json
""".split()  # noqa: SIM905
# What a module of sentence-transformers keeps in its folder.
_OF_A_MODULE = CONFIG, "*_config.json", "idf.json", files.SINGLE, files.PICKLE
_PROCESSOR_FOLDER = re.compile(r"(\w*(tokenizer|processor|feature_extractor)\w*)/")
_SPARE_COPY = re.compile(r"(^|_)(old|backup|bak|copy|orig|original|tmp)\d*(_|/)")
_DOCUMENT = re.compile(
    r"(?i:readme\.md|(licen[cs]e|notice|copying)(\.txt|\.md)?)"
    r"|(\w+[-_ ])*(LICEN[CS]ES?|NOTICES?|COPYING|COPYRIGHT|USE_POLICY)([-_ ][\w-]+(\.\d+)*)?"
    r"(\.(txt|md|rst|pdf|[A-Z][\w-]*))?"
)
_OF_TOKENIZER = re.compile(
    r"tokenizer.*|vocab.*|merges\.txt|(special_tokens_map|added_tokens)\.json|.*\.(model|spm)"
    r"|chat_template\..*|additional_chat_templates/.*"
)
_SETTINGS = re.compile(r"(config\w*|modules|_path)\.json$")
_OF_TRAINING = re.compile(
    r"(^|_)(train|training|eval|val|valid|validation|test|data|dataset|calib|calibration|log)s?"
    r"([_A-Z-]|$)"
)
_FILE_NAME = re.compile(r"(\w[\w .-]*/)*\w[\w .-]*\.[a-z]\w{0,11}")
_LOCAL_PATH = re.compile(r"(/|~/|\.\.?/|[A-Za-z]:\\).+")


def choose_side_files(folder: Path, names: Collection[str], fetch: Fetch) -> list[str]:
    """`names` are the folder's files as far as they are known, and `fetch` finds any other."""
    wanted = {CONFIG, CARD, "LICENSE", *filter(is_document, names)}
    folders = (match[0] for name in names if (match := _PROCESSOR_FOLDER.match(name)))
    for prefix in {"", *(each for each in folders if not _SPARE_COPY.search(each))}:
        wanted |= _matching(prefix, _LOADED_BY_NAME, names)
    return follow_references(wanted, folder, names, fetch)


def follow_references(
    first: Iterable[str], folder: Path, names: Collection[str], fetch: Fetch
) -> list[str]:
    """Those of the first files that exist, and all that they refer to, but for the config."""
    wanted, tried, found = set(first), set[str](), set[str]()
    while new := sorted(wanted - tried):
        tried |= wanted
        for name in fetch(new):
            found.add(name)
            words = set(_words_in(folder / name))
            wanted |= _referred(words, posixpath.dirname(name), names)
            if name == "modules.json":
                inner = {posixpath.dirname(n) for n in names if n.partition("/")[0] in words}
                for module in (inner | {word for word in words if "." not in word}) - {""}:
                    wanted |= _matching(f"{module}/", [*_LOADED_BY_NAME, *_OF_A_MODULE], names)
    return sorted(found - {CONFIG})


def is_loaded_by_name(name: str) -> bool:
    return name in _matching("", _LOADED_BY_NAME, [name])


def _matching(prefix: str, patterns: Iterable[str], names: Collection[str]) -> set[str]:
    """The names that fit a glob, and each pattern that is a name itself."""
    globs = [prefix + pattern for pattern in patterns]
    fitting = ((name, glob) for glob in globs for name in fnmatch.filter(names, glob))
    exact = {glob for glob in globs if "*" not in glob}
    return exact | {name for name, glob in fitting if name.count("/") == glob.count("/")}


def _referred(words: set[str], place: str, names: Collection[str]) -> set[str]:
    """The files that words name, whole or as the parts of a path that code joins."""
    parts = {part for word in words for part in word.split("/")}
    spelled = {posixpath.normpath(posixpath.join(place, word.lstrip("/"))) for word in words}
    found = {name for name in names if parts.issuperset(name.split("/"))} | spelled
    return {n for n in found if _FILE_NAME.fullmatch(n) and not files.is_about_the_weights(n)}


def _words_in(path: Path) -> Iterator[str]:
    """The strings by which a file may name others."""
    check_fetched(path)
    if path.suffix == ".py":
        yield from _words_in_code(path)
    elif path.name == "modules.json":
        for module in parse_json(path.read_bytes(), path, list):
            if isinstance(module, dict):
                yield str(module.get("path", ""))
                yield _file_of_class(str(module.get("type")))
    elif _SETTINGS.search(path.name):
        settings = read_json(path)
        yield from _words_in_settings(settings)
        yield from _words_in_transformers(str(settings.get("model_type", "")))


def _words_in_settings(value: object, is_code: bool = False) -> Iterator[str]:
    if isinstance(value, str):
        yield _file_of_class(value) if is_code else value
    elif isinstance(value, list):
        for item in value:
            yield from _words_in_settings(item, is_code)
    elif isinstance(value, dict):
        for key, item in value.items():
            if not _OF_TRAINING.search(key) and not key.endswith(("name_or_path", "label")):
                yield from _words_in_settings(item, is_code or key in ("auto_map", "impl"))


def _file_of_class(reference: str) -> str:
    """Of `module.Class`, or of `repository--module.Class` if the folder has a copy."""
    return reference.rpartition("--")[2].rpartition(".")[0].replace(".", "/") + ".py"


def _words_in_code(path: Path) -> Iterator[str]:
    """Its relative imports and its string constants. It is only parsed, as it is not trusted."""
    nodes: list[ast.AST] = []
    with suppress(SyntaxError, ValueError):  # whoever imports it reports that
        nodes.append(ast.parse(path.read_bytes()))
    while nodes:
        match node := nodes.pop():
            case ast.If(test=ast.Compare(left=ast.Name(id="__name__"))):
                continue  # a script's part, which no import runs
            case ast.Constant(value=str(word)) if len(word) < 256 and not word.endswith(".py"):
                yield word
            case ast.ImportFrom(module=module, names=aliases, level=level) if level:
                base = "../" * (level - 1) + (module or ".").replace(".", "/").lstrip("/")
                for stem in (base, *(posixpath.join(base, alias.name) for alias in aliases)):
                    yield from (f"{stem}.py", posixpath.join(stem, "__init__.py"))
        nodes += ast.iter_child_nodes(node)


@cache
def _words_in_transformers(model_type: str) -> list[str]:
    """The files that a model's code loads by itself, such as the voices of one that speaks."""
    spec, package = find_spec("transformers"), model_type.replace("-", "_")
    if not package.isidentifier() or not spec or not spec.origin:
        return []
    sources = Path(spec.origin).with_name("models").glob(f"{package}/*.py")
    used = (path for path in sources if not path.name.startswith(("modular_", "convert_")))
    words = (word for path in used for word in _words_in_code(path))
    return [word for word in words if _FILE_NAME.fullmatch(word) and not word.endswith(".py")]


def included(patterns: Iterable[str], names: Collection[str], fetch: Fetch) -> list[str]:
    """The files that the user asks for, by name, glob or folder."""
    found = []
    for pattern in patterns:
        glob = posixpath.normpath(pattern)
        matches = fnmatch.filter(names, glob) + fnmatch.filter(names, f"{glob}/*")
        fetched = fetch(n for n in matches or [glob] if not files.is_about_the_weights(n))
        if not fetched:
            raise QuantkitError(
                f"--include {pattern!r} matches no file of the source but its weights and their "
                "config; name one by its path within the folder"
            )
        found += fetched
    return found


def left_behind(names: Collection[str], taken: Collection[str]) -> list[str]:
    """A note on the other files. A subfolder of which nothing is taken counts as one."""
    entered = {name.partition("/")[0] for name in taken}
    rest = {*names} - {*taken, *files.OF_THE_OLD_WEIGHTS}
    places = ((name, *name.partition("/")[:2]) for name in rest)
    left = sorted({name if top in entered else top + slash for name, top, slash in places})
    note = (
        f"Left behind, as the model does not need them (--include brings one): {some_of(left, 40)}."
    )
    return [note] if left else []


def is_of_tokenizer(name: str) -> bool:
    return bool(_OF_TOKENIZER.fullmatch(name))


def is_document(name: str) -> bool:
    """Whether it is for people alone, so that editing it changes nothing that loads."""
    return bool(_DOCUMENT.fullmatch(name))


def without_local_paths(settings: Mapping[str, Any], is_top: bool = True) -> dict[str, Any]:
    """Without the paths that libraries note on saving. Only a model's own code reads any again."""

    def is_noted(key: str, value: object) -> bool:
        is_local = isinstance(value, str) and bool(_LOCAL_PATH.fullmatch(value))
        if key.lstrip("_") == "name_or_path":
            return is_top or is_local or not has_code
        return (
            is_local
            and not has_code
            and bool(re.search(r"_(file|path|dir|folder|checkpoint)$", key))
        )

    has_code = "auto_map" in settings or not is_top
    cleaned = {key: value for key, value in settings.items() if not is_noted(key, value)}
    return {
        key: without_local_paths(value, not has_code) if isinstance(value, dict) else value
        for key, value in cleaned.items()
    }


def write_side_files(folder: Path, config: Mapping[str, Any], side_files: SideFiles) -> None:
    for name, origin in side_files.items():
        (target := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(origin, str):
            target.write_text(origin, encoding="utf-8")
        elif target.suffix == ".json":
            _copy_json(origin, target)
        else:
            shutil.copyfile(origin, target)
    if config:
        write_json(folder / CONFIG, without_local_paths(config))


def _copy_json(origin: Path, target: Path) -> None:
    """As plain UTF-8, which is all that transformers reads, and not what Windows editors write."""
    if origin.name.endswith("config.json"):
        settings = read_json(origin)
        if (cleaned := without_local_paths(settings)) != settings:
            write_json(target, cleaned)
            return
    with origin.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with (
        origin.open(encoding=encoding, errors="surrogateescape", newline="") as text,
        target.open("w", encoding="utf-8", errors="surrogateescape", newline="") as copy,
    ):
        shutil.copyfileobj(text, copy)
