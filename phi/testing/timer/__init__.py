"""`bench` and `sweep`: time kernels against each other."""
