"""The decode loop, its cache and its CUDA graph."""
