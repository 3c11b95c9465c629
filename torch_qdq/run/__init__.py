"""Runs a model on batches: its modes and state, padding, data flow, damage and ranks."""
