"""Check a checkpoint: alone, against its source, and on the GPU's kernels."""
