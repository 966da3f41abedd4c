"""The GPU's kernels over rows: their tiles and launches. `loops/rows/` prints their code."""
