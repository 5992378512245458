"""Measure what a quantization lost, on the data that calibration held back."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.calibration.data import Data
from quantkit.errors import QuantkitError
from quantkit.quality import Quality, divergence

_PREDICTIONS_AT_ONCE = 32  # so that a CPU works within its cache


@torch.no_grad()
def measure(data: Data, read_quantized: Callable[[str], Tensor]) -> Quality:
    """The KL of a model that predicts, and else the cosine of each input's mean hidden state."""
    kls, cosines, calls = list[Tensor](), list[Tensor](), data.held_back
    models = data.model, data.model.twin(read_quantized)
    for call, theirs, ours in zip(calls, *(m.outputs(calls) for m in models), strict=True):
        if theirs.logits is not None and ours.logits is not None:
            pieces = (torch.split(x, _PREDICTIONS_AT_ONCE) for x in (theirs.logits, ours.logits))
            kls += map(divergence, *pieces)
        else:
            assert theirs.states is not None and ours.states is not None
            shape = len(next(iter(call.values()))), -1, theirs.states.shape[-1]
            means = (states.view(shape).mean(1) for states in (theirs.states, ours.states))
            cosines.append(F.cosine_similarity(*means))
    values = torch.cat(kls or cosines)
    if not math.isfinite(mean := values.double().mean().item()):
        raise QuantkitError("the quantized model computes NaN or Inf; check the source's weights")
    if kls:
        on = f"{len(values):,} held-back predictions"
        return Quality(len(values), None, kl=mean, measured_on=on)
    return Quality(0, None, cosine=mean, measured_on=f"{len(values):,} held-back inputs")
