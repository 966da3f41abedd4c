"""The GPU's loops. Triton is imported at the first launch."""
