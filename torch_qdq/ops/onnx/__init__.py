"""The ops as standard ONNX, with the same bits.

Each translation is written once, on `Value`s. `symbolic.py` runs it while the exporter traces a
Python function, and `script.py` when the exporter converts a raw op.
"""
