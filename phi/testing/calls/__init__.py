"""Arguments that a kernel accepts, and a plan for just that kernel."""
