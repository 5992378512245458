"""Compile, cache and launch CUDA kernels. Nothing here knows any op."""
