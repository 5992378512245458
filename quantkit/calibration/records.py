"""Read the records of a data set as people keep it: text, JSON, CSV, Parquet or Arrow."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from quantkit.calibration.documents import FIELDS, is_message
from quantkit.checkpoint.files import visible
from quantkit.checkpoint.side_files import is_document
from quantkit.checkpoint.tensor_file import MAX_JSON_BYTES
from quantkit.errors import QuantkitError

_JSON, _TABLES, _COLUMNS = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), (".parquet", ".arrow")
SUFFIXES = (".txt", ".md", *_JSON, *_TABLES, *_COLUMNS)
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_ABOUT_A_DATA_SET = re.compile(r"(dataset_infos?|dataset_dict|state)\.json")
_BLOCK_CHARACTERS = 1 << 14  # of plain text, which has no records of its own
_LONGEST_LINE = 1 << 25
_HEADER_WITHIN = 10  # lines: a spreadsheet may put a title first


class Record(NamedTuple):
    """`value` is a run of plain text, a line of JSON that is not parsed yet, or a parsed value."""

    kind: str  # "text", "line" or "value"
    value: Any
    size: int
    where: str

    def parsed(self) -> list[Any]:
        """The records that it holds, which may be several."""
        if self.kind == "value":
            return [self.value]
        try:
            return list(_unnested(json.loads(self.value)))
        except (ValueError, RecursionError):
            raise QuantkitError(f"{self.where} is not JSON; repair or remove it") from None


def files_in(folder: Path) -> list[Path]:
    """All but hidden ones, and those that only describe the data."""
    names = visible(path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")))
    paths = (folder / name for name in names)
    data = (p for p in paths if not is_document(p.name) and not _ABOUT_A_DATA_SET.fullmatch(p.name))
    return [path for path in data if path.is_file()]


def suffix_of(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in _OPENERS else path).suffix.lower()


def records(path: Path) -> Iterator[Record]:
    if (suffix := suffix_of(path)) in _COLUMNS:
        yield from _columns(path)
        return
    with _opened(path) as file:
        head = file.read(4096)
        if "\0" in head:
            raise UnicodeError
        file.seek(0)
        if suffix in _TABLES:
            yield from _rows(file, path)
        elif suffix in _JSON or re.match(r'\s*(\[\s*)?\{\s*"', head):
            yield from _json(file, path)
        else:
            blocks = iter(partial(file.read, _BLOCK_CHARACTERS), "")
            yield from (Record("text", block, len(block), str(path)) for block in blocks)


@contextmanager
def _opened(path: Path) -> Iterator[IO[str]]:
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as data:
            encoding = json.detect_encoding(data.peek(4)[:4])
            yield io.TextIOWrapper(data, encoding)
    except UnicodeError:
        raise QuantkitError(
            f"{path} is not UTF-8 text; save it as UTF-8, or as one of {', '.join(SUFFIXES)}"
        ) from None
    except (gzip.BadGzipFile, lzma.LZMAError, EOFError) as error:
        raise QuantkitError(f"{path} is damaged ({error}); fetch it again") from None


def _json(file: IO[str], path: Path) -> Iterator[Record]:
    """One value on each line, or else any number of values in any layout."""
    lines = enumerate(iter(partial(file.readline, _LONGEST_LINE), ""), 1)
    filled = ((number, line.lstrip("\ufeff")) for number, line in lines if line.strip())
    start = list(islice(filled, 2))
    if len(start) == 2 and start[0][1].rstrip().endswith(("}", "]", '"')):
        for number, line in chain(start, filled):
            if len(line) == _LONGEST_LINE:
                raise QuantkitError(f"line {number} of {path} is over the limit of {len(line):,}")
            yield Record("line", line, len(line), f"line {number} of {path}")
        return
    file.seek(0)
    if len(text := file.read(MAX_JSON_BYTES)) == MAX_JSON_BYTES:
        raise QuantkitError(f"{path} is over the limit of {len(text):,} bytes; use JSON Lines")
    values, end = list[Any](), 0
    while start_of_next := re.compile(r"[^\s\ufeff]").search(text, end):
        try:
            value, end = json.JSONDecoder().raw_decode(text, start_of_next.start())
        except (ValueError, RecursionError) as error:
            raise QuantkitError(f"{path} is not JSON ({error}); repair it") from None
        values += _unnested(value)
    for number, value in enumerate(values, 1):
        yield Record("value", value, len(text) // len(values), f"record {number} of {path}")


def _unnested(value: Any) -> Iterator[Any]:
    """The records in a list, or in an object such as {"data": [...]} that only holds lists."""
    if isinstance(value, dict) and FIELDS.isdisjoint(key.strip().lower() for key in value):
        lists = [item for item in value.values() if isinstance(item, list)]
        value = lists[0] if len(lists) == 1 else value
    elif isinstance(value, dict) and _is_by_column(value):
        rows = next(iter(value.values()))
        value = [{name: column.get(row) for name, column in value.items()} for row in rows]
    if isinstance(value, list) and not (value and is_message(value[0])):
        yield from value
    else:
        yield value


def _is_by_column(table: dict[str, Any]) -> bool:
    """pandas writes {"text": {"0": ..., "1": ...}} by default."""
    return all(isinstance(c, dict) and c and all(map(str.isdigit, c)) for c in table.values())


def _rows(file: IO[str], path: Path) -> Iterator[Record]:
    """The header is the first line that, split at some delimiter, names a known field."""
    splits = (
        (number, next(csv.reader([line], delimiter=mark, skipinitialspace=True), []), mark)
        for number, line in enumerate(iter(partial(file.readline, 1 << 16), ""), 1)
        for mark in ",;\t|"
    )
    early = islice(splits, 4 * _HEADER_WITHIN)
    header = next((s for s in early if FIELDS & {cell.strip().lower() for cell in s[1]}), None)
    if header is None:
        raise QuantkitError(
            f"{path} is a CSV table, but no header names a column of text; "
            f"call one {', '.join(sorted(FIELDS))}"
        )
    skipped, names, delimiter = header
    limit = csv.field_size_limit(_LONGEST_LINE)
    reader = csv.reader(file, delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        for cells in reader:
            where = f"line {skipped + reader.line_num} of {path}"
            if any(cell.strip() for cell in cells[len(names) :]):
                raise QuantkitError(f"{where} has more cells than the header; quote its text")
            if cells != names:  # joined files repeat it
                row = dict(zip(names, chain(cells, [""] * len(names)), strict=False))
                yield Record("value", row, sum(map(len, cells)), where)
    except csv.Error as error:
        raise QuantkitError(
            f"line {skipped + reader.line_num} of {path} is not CSV ({error}); repair its quotes"
        ) from None
    finally:
        csv.field_size_limit(limit)


def _columns(path: Path) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise QuantkitError(f"reading {path} needs pyarrow; run `pip install pyarrow`") from None
    try:
        with path.open("rb") as file:
            is_feather = file.read(6) == b"ARROW1"  # as opposed to the stream that datasets writes
        if suffix_of(path) == ".parquet":
            batches = pyarrow.parquet.ParquetFile(path).iter_batches(256)
        elif is_feather:
            table = pyarrow.ipc.open_file(path)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(path)
        number = 0
        for batch in batches:
            size = batch.nbytes // max(batch.num_rows, 1)
            for row in batch.to_pylist():
                yield Record("value", row, size, f"row {(number := number + 1)} of {path}")
    except pyarrow.ArrowException as error:
        raise QuantkitError(f"{path} is damaged ({error}); fetch it again") from None
