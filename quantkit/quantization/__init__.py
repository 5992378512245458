"""Plan and run the quantization of a checkpoint."""
