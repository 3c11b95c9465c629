"""The compressed-tensors back end. Only `writer` can be imported without that package."""
