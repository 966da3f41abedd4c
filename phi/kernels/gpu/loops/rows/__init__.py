"""The loop over rows."""
