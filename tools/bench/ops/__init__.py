"""The suites that time single ops and layers."""
