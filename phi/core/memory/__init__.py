"""Where a tensor's bytes lie: getting them, viewing them, walking them, and whether two views share any."""
