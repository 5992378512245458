"""The fast path of a decode step: its trace, its cache and its CUDA graph."""
