"""Write text with a model: `generate`, drafts and chat."""
