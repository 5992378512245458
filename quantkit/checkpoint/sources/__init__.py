"""Read a dense model: safetensors, pickles, FP8 and the Hub."""
