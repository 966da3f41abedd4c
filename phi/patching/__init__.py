"""Find the layers of a model that phi can run, prove it, and swap them."""
