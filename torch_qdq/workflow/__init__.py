"""Whole models: prepare, calibrate, report and export."""
