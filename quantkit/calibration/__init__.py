"""Run a model block by block on text, for gptq and the size budget."""
