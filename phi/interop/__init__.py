"""What makes any op a citizen of torch. The registry reaches it through `registry/hooks.py`."""
