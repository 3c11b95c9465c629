"""Runs the ops' ONNX forms.

Each form is written once, on `Value`s. `traced.py` runs it while the exporter traces a Python
function, and `script.py` when the exporter converts a raw op.
"""
