"""Turn a function into an op and its kernels."""
