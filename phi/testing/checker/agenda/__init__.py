"""Which surveys make up the check of an op, or of a plain function."""
