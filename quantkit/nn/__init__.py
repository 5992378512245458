"""Packed layers, and the dense view of their weights. This needs only torch."""
