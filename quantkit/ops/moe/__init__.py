"""`ops.moe`: its checks and torch reference, and the launches of its kernels."""
