"""Packed models in memory: loading, saving, and the plug-ins for transformers and PEFT."""
