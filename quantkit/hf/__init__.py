"""transformers and PEFT: model classes, tensor roles, key mapping, the plug-in and saving."""
