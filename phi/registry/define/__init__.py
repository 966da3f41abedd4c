"""What exists: ops, kernels, plugins, and the table that holds them."""
