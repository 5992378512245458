"""The arguments of `verify`, checked."""

import math
from dataclasses import KW_ONLY, dataclass

import torch

from quantkit.checkpoint.files import Location, as_path
from quantkit.errors import QuantkitError
from quantkit.ops.linear import fp8


@dataclass(frozen=True)
class Options:
    """`quality` measures and grades the loss, on `text` or `inputs` if given, and a KL from the
    source above `max_kl` is a fault. `report` names an HTML page to write. `adapter`, `revision`
    and `subfolder` are those that `quantize` got; without a source, the last two are the
    checkpoint's. With `compute`, the loss includes that of `load`'s option."""

    checkpoint: Location
    against: Location | None = None
    _: KW_ONLY
    text: Location | None = None
    quality: bool = False
    inputs: Location | None = None
    max_kl: float | None = None
    report: Location | None = None
    adapter: Location | None = None
    revision: str | None = None
    subfolder: str | None = None
    compute: str | None = None
    device: torch.device | str | None = None
    progress: bool = False

    @property
    def measures(self) -> bool:
        return bool(self.quality or self.text or self.inputs)

    def __post_init__(self) -> None:
        fp8.check_compute(self.compute)
        places = self.text, self.inputs, self.report
        text, inputs, page = (as_path(p) if p else None for p in places)
        if self.max_kl is not None and (self.against is None or not self.measures):
            raise QuantkitError(
                "--max-kl compares two models; pass --against and --text or --quality"
            )
        if self.max_kl is not None and not 0 <= self.max_kl < math.inf:
            raise QuantkitError(f"--max-kl must be a number from 0 up, not {self.max_kl}")
        needs = {"quality": self.quality and not text, "inputs": inputs, "adapter": self.adapter}
        if self.against is None and (flag := next(filter(needs.get, needs), None)):
            raise QuantkitError(f"--{flag} needs the original model; name it with --against")
        if self.compute and not self.measures:
            raise QuantkitError("--compute changes only the quality; add --quality or --text")
        if text and inputs:
            raise QuantkitError("pass --text or --inputs, not both")
        if text and not text.is_file():
            raise QuantkitError(f"there is no text file {str(text)!r}; name a file on disk")
        if inputs and not inputs.is_dir():
            raise QuantkitError(f"there is no folder {str(inputs)!r}; name one with the inputs")
        if page and page.suffix.lower() not in (".html", ".htm"):  # a slip must cost no file
            raise QuantkitError(f"the report is a web page; end its name in .html, not {page}")
        if page and (page.is_dir() or not page.parent.is_dir()):
            raise QuantkitError(f"{page} cannot be written; name a file in a folder that exists")
