"""For each kind of layer: how it is recognised, and what then runs in its place."""
