"""What is no rule, but is used by some."""
