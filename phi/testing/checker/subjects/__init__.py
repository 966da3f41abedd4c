"""What is checked: a kernel, a plain function, or the backward pass of either."""
