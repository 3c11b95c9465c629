"""Quantizes the weights that a module puts into products by itself, and not by calling a layer."""
