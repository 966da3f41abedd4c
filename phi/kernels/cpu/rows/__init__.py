"""The CPU's kernels over rows. `jit/rows.py` generates their code."""
