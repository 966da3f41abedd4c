"""Show what a layer's own code computes, without touching the layer."""
