"""Measures what quantizing each layer does to a model's output."""
