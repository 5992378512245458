"""Plan a quantization or a conversion, and run it."""
