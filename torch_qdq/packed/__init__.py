"""The modules of a model from `prepare` once `convert` has packed its weights."""
