"""`bench`: time kernels against each other."""
