"""Finds the ranges of a model's activations from data."""
