"""`ops.linear`: its checks, its CPU path, and its kernels with their tiles."""
