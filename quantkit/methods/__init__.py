"""Floats to codes and scales. Nothing here knows of bytes or files."""
