"""Write text with a model: `generate`, its loop, and chat."""
