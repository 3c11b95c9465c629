"""A model as integers and fixed grids, for no runtime in particular."""
