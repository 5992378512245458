"""Read sources, and write and read our format. Nothing here knows what a tensor is for."""
