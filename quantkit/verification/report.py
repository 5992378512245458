"""What `verify` found."""

from dataclasses import dataclass, field

from quantkit.quality import Quality
from quantkit.verification.tensors import TensorError


@dataclass(frozen=True)
class Report:
    """`ok` says that there are no `faults`, and `grade` how much of the model's quality is left.

    `checks` names what was checked, and `unchecked` what was not and why. `tensors`, worst first,
    is empty without a source. `quality` is None unless asked for, and if the model cannot run.
    """

    path: str
    ok: bool
    checks: list[str]
    faults: list[str]
    tensors: list[TensorError]
    quality: Quality | None = None
    grade: str | None = None
    advice: str | None = None
    unchecked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
