"""Writes a frozen model for a runtime. Each format is a folder, with a writer and a check."""
