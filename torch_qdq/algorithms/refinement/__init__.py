"""`refine`, which wins accuracy back without training. Each method has a file."""
