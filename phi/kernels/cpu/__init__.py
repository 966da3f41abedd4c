"""The CPU's loops. llvmlite is imported when a call is first planned."""
