"""What a model is made of: its class, its keys, and the role of each tensor."""
