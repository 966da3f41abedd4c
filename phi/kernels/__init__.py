"""The loops that run any functor, and the ways to register them for an op. Importing this compiles nothing."""
