"""Fill a checkpoint's shards from its source, skipping what an earlier run left."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from quantkit.checkpoint.blocks import Block, blocks, read_block
from quantkit.checkpoint.journal import Journal
from quantkit.checkpoint.manifest import Entry, PackedEntry, Piece, is_packed
from quantkit.checkpoint.progress import progress_bar
from quantkit.checkpoint.sources.source import Source
from quantkit.checkpoint.tensor_file import StoredTensor
from quantkit.checkpoint.wide import is_wide, round_in_slabs
from quantkit.checkpoint.workers import in_order
from quantkit.errors import QuantkitError
from quantkit.methods.quantize import round_channels
from quantkit.methods.rounding import CALIBRATED, check_underflow
from quantkit.quantization.plan import DENSE_BY_REQUEST
from quantkit.weight import FLOAT_DTYPES, QuantizedWeight

Calibrated = Mapping[str, tuple[QuantizedWeight, dict[str, float]]]

_MAY_BE_INFINITE = ("bias", "vector", "other")  # masks and clipping limits are


def write_entries(
    journal: Journal,
    entries: Sequence[Entry],
    source: Source,
    calibrated: Calibrated,
    device: torch.device,
    progress: bool,
) -> int:
    """Returns how many of them were already there."""
    remaining = journal.unwritten(entries)
    remaining = [_prepared(e, source.tensors[e.name]) if is_packed(e) else e for e in remaining]

    def jobs(entry: Entry) -> Iterator[Callable[[], QuantizedWeight | Tensor]]:
        tensor = source.tensors[entry.name]
        if not is_packed(entry):
            for start, count in tensor.spans():
                yield partial(_copy, entry, tensor, start, count)
        elif entry.packing.method != CALIBRATED and not is_wide(entry):
            for block in blocks(entry.shape, entry.packing.transposed, device):
                yield partial(_round, entry, tensor, block, device)

    with (
        progress_bar("Quantizing", remaining, progress) as bar,
        in_order((job for entry in remaining for job in jobs(entry)), device) as pieces,
    ):
        for entry in remaining:
            writer = journal.writers[entry.name]
            if entry.packing and entry.packing.method == CALIBRATED:
                weight, record = calibrated[entry.name]
                journal.note(writer.write(entry, [weight], record))
            elif is_packed(entry) and is_wide(entry):
                journal.note(writer.write(entry, _wide(entry, source.tensors[entry.name], device)))
            else:
                journal.note(writer.write(entry, islice(pieces, sum(1 for _ in jobs(entry)))))
            bar.update(entry.source.nbytes)
    return len(entries) - len(remaining)


def round_weight(entry: PackedEntry, channels: Tensor) -> QuantizedWeight:
    """Quantize some or all [channels, K] of an entry."""
    packing = entry.packing
    with _named(entry):
        return round_channels(channels, packing.scheme, packing.method, packing.scale_dtype)


def check_scales(entry: PackedEntry, pieces: Iterable[Tensor]) -> None:
    with _named(entry):
        check_underflow(pieces, entry.packing.scheme, entry.packing.scale_dtype)


def _prepared(entry: PackedEntry, tensor: StoredTensor) -> PackedEntry:
    """Checked, and ready to be rounded a block at a time."""
    check_scales(entry, tensor.pieces())
    if entry.packing.method == CALIBRATED:
        return entry
    scheme = entry.packing.scheme.for_tensor(tensor.pieces())
    return replace(entry, packing=replace(entry.packing, scheme=scheme))


@contextmanager
def _named(entry: Entry) -> Iterator[None]:
    try:
        yield
    except QuantkitError as error:
        raise QuantkitError(f"{entry.name}: cannot quantize the weight: {error}") from None


def _round(
    entry: PackedEntry, tensor: StoredTensor, block: Block, device: torch.device
) -> QuantizedWeight:
    weight = round_weight(entry, read_block(tensor, entry.packing.transposed, block, device))
    return weight if device.type == "cpu" else weight.to("cpu")


def packed_pieces(
    entry: PackedEntry, tensor: StoredTensor, device: torch.device
) -> Iterator[Piece]:
    """One entry by itself, for a caller that does not write a checkpoint."""
    entry = _prepared(entry, tensor)
    if is_wide(entry):
        yield from _wide(entry, tensor, device)
        return
    each = blocks(entry.shape, entry.packing.transposed, device)
    with in_order((partial(_round, entry, tensor, b, device) for b in each), device) as pieces:
        yield from pieces


def _wide(entry: PackedEntry, tensor: StoredTensor, device: torch.device) -> Iterator[Piece]:
    for block in blocks(entry.shape, entry.packing.transposed, device):
        yield from round_in_slabs(entry, tensor, block, device, partial(round_weight, entry))


def _copy(entry: Entry, tensor: StoredTensor, start: int, count: int) -> Tensor:
    piece = tensor.read(start, count)
    is_exempt = entry.role == "unused" or entry.why_dense == DENSE_BY_REQUEST
    if piece.dtype in FLOAT_DTYPES and not is_exempt and not piece.sum().isfinite():
        has_nan = piece.isnan().any()
        if has_nan or (entry.role not in _MAY_BE_INFINITE and piece.isinf().any()):
            raise QuantkitError(
                f"{entry.name} holds {'NaN' if has_nan else 'Inf'}; repair it, "
                f"or copy it as it is with --set '{entry.name}=dense'"
            )
    return piece
