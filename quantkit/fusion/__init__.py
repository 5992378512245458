"""Find work that our ops can do in a model, and put them in."""
