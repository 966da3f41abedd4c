"""One step of any optimizer, and its replay."""
