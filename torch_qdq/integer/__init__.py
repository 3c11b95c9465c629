"""A model as integers: frozen to fixed grids, and then lowered to a runtime's kernels.

Pickles of what `convert` returns name these modules.
"""
