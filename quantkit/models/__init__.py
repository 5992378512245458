"""Torch layers, tensor roles and loading. The only package that imports transformers."""
