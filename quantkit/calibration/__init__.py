"""What data tells of a model: Hessians, gradients, and where bytes help most."""
