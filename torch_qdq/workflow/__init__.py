"""Whole models: prepare them, calibrate them, and find their sensitive layers."""
