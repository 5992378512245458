"""Read AWQ's `gemm` checkpoints: `qweight` is [K, N / 8], packed along N in an order of its own."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from quantkit.formats import foreign
from quantkit.formats.foreign import ForeignWeight, Modules, Tensors, part


def read(tensors: Tensors, config: Mapping[str, Any], _: Modules) -> Iterator[ForeignWeight]:
    group_size = config.get("group_size", config.get("q_group_size", 128))
    for module in foreign.modules_with(tensors, "qweight"):
        yield _read_layer(tensors, module, group_size, not config.get("zero_point", True))


def _read_layer(tensors: Tensors, module: str, group_size: Any, symmetric: bool) -> ForeignWeight:
    foreign.check_scheme(module, 4, group_size, [4])
    codes = part(tensors, f"{module}.qweight", (None, None), (torch.int32,))
    k, words = codes.spec.shape
    groups = foreign.count_groups(k, group_size)
    scales = part(tensors, f"{module}.scales", (groups, 8 * words))
    zeros = part(tensors, f"{module}.qzeros", (groups, words), (torch.int32,))
    return ForeignWeight(
        f"{module}.weight",
        (8 * words, k),
        "int4",
        group_size,
        symmetric,
        scales.spec.dtype,
        foreign.keys_of(module, "qweight", "qzeros", "scales"),
        lambda start, stop: _channels(codes.read(start // 8, (stop - start) // 8, k, words)),
        lambda: scales.whole().t(),
        lambda: _channels(zeros.whole()),
    )


def _channels(words: Tensor) -> Tensor:
    """[rows, N / 8] words as [N, rows] codes. A word holds the channels 0 2 4 6 1 3 5 7."""
    return foreign.unpack_words(words, 4).view(len(words), -1, 2, 4).mT.flatten(1).t()
