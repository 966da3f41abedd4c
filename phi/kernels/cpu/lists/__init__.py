"""Calls with lists, and the rows of a sparse grad, on the CPU."""
