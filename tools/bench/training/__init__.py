"""A whole training step of transformers' models: eager, compiled, with Liger and with phi."""
