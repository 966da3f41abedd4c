"""The layers of a transformer. Each is a function under a public decorator, as a user's own would be."""

from phi.ops.layers import cross_entropy, gates, norms, pieces, rope, softmax  # noqa: F401
