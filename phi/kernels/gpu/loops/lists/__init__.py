"""The loops over many tensors, and over the rows of a sparse grad. `gpu/lists/spec.py` has their table."""
