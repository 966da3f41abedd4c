"""The calls that a check makes."""
