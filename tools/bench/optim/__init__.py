"""The suites that time optimizers."""
