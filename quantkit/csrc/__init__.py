"""CUDA sources, shipped as package data and compiled by NVRTC on first use."""
