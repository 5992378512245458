"""Replace runs of a loaded model's layers with fused ones."""

from torch import nn


def fuse_model(model: nn.Module) -> None:
    """Fuse what can be fused, in place."""
